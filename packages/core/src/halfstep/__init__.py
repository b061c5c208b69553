"""One plain PyTorch training loop, right and fast in bf16, fp16 or fp8 on any accelerator."""
