"""Finds the fastest and the leanest settings of one backend for one model."""
