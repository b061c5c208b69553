"""halfstep's backend for TPUs and other devices of PyTorch/XLA."""

from halfstep_xla._backend import XlaBackend

__all__ = ["XlaBackend"]
