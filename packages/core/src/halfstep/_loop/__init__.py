"""Reads a plain training loop, and tells the engine what it did. Start with `adapter.py`."""
