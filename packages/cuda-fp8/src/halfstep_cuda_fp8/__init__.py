"""halfstep's fp8 backend, on torchao or Transformer Engine."""
