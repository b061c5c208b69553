"""Plug-ins for other libraries' Trainers. Each module imports its library, and this one none."""
