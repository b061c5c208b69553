"""The options for speed and memory, each a short pass over a model that is being prepared."""
