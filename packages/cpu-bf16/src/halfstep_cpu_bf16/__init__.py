"""halfstep's CPU backend: bf16 and fp16 near fp32 speed, even without native instructions."""
