"""Checks and measures a backend on this machine's hardware, and writes one Markdown report."""
