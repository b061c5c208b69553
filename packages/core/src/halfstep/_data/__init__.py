"""Prepared loaders: sharding, metrics and exact resume."""
