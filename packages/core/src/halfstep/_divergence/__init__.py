"""Finds where non-finite values begin, once skipped updates persist."""
