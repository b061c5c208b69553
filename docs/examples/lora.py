"""LoRA through peft: a frozen bf16 distilgpt2 learns one sentence through fp32 adapters."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfstep

rt = halfstep.Runtime("auto", max_grad_norm=1.0)
rt.seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
model, optimizer = rt.prepare(model, optimizer)

batch = tokenizer("Half the bits, all of the update.", return_tensors="pt").to(rt.device)
for step in range(8):
    loss = model(**batch, labels=batch.input_ids).loss
    rt.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    rt.print(f"step {step}: loss {loss.item():.3f}")

if rt.is_main:
    model.save_pretrained("runs/lora")
