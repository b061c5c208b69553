"""`graphs=True`: a model's forward and backward, recorded once and then replayed."""
