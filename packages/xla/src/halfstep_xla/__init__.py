"""halfstep's backend for TPUs and other devices of PyTorch/XLA."""
