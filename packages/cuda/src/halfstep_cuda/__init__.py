"""halfstep's backend for NVIDIA GPUs in bf16, fp16 and fp32."""
