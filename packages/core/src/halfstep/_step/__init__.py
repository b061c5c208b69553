"""The engine: it is told every fact about a step, and infers none. Start with `engine.py`."""
