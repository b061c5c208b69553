"""A language model's loss, computed without ever holding all its logits."""
