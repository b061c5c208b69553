"""A CPU stand-in for Transformer Engine, which has no mode without a GPU.

It rounds through real float8 and enforces the library's rules on cards, shapes, dtypes, contexts
and checkpoints. tools/check_transformer_engine.py checks its public names and parameters against
the published source. Whatever the real library lacks starts with an underscore.
"""
