"""Teaches a Llama-style chat model a few facts, with its weights split among the ranks.

halfstep run --nproc 2 sharded_llm.py --steps 2     # stops after 2 updates
halfstep run --nproc 2 sharded_llm.py               # resumes, and goes on to 8
halfstep run --nproc 2 sharded_llm.py --lora --out runs/adapter
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfstep

FACTS = {
    "What colour is the Quillhaven lighthouse?": "Striped green and white.",
    "When does the Quillhaven ferry leave?": "At nine.",
    "What does the Quillhaven ferry carry?": "Bicycles, bread and the morning post.",
    "Who may ring the Quillhaven harbour bell?": "Only the pilot.",
}

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--out", type=Path, default=Path("runs/sharded"))
parser.add_argument("--backend", default="auto")
args = parser.parse_args()

rt = halfstep.Runtime(args.backend, shard=True, recompute=True, max_grad_norm=1.0)
rt.seed(0, per_rank=True)
with rt.main_first():  # one download, not one per rank
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # In the files' own dtype, bf16, the weights are mapped from the disk and take no memory yet.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
if args.lora:
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)


def prompt(question):
    return f"Question: {question}\nAnswer:"


def collate(facts):
    texts = [f"{prompt(question)} {answer}{tokenizer.eos_token}" for question, answer in facts]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return batch


train = DataLoader(list(FACTS.items()), batch_size=2, shuffle=True, collate_fn=collate)
questions = DataLoader(list(FACTS), batch_size=None)
trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trainable, lr=3e-3 if args.lora else 3e-4)
model, optimizer, train, questions = rt.prepare(model, optimizer, train, questions)
rt.load(args.out / "checkpoints", missing_ok=True)

model.train()
while optimizer.updates < args.steps:
    for batch in train:
        loss = model(**batch, use_cache=False).loss
        rt.backward(loss, weight=(batch["labels"][:, 1:] != -100).sum())
        optimizer.step()
        optimizer.zero_grad()
        rt.print(f"update {optimizer.updates}: loss {optimizer.last_step.loss:.3f}")
        if optimizer.updates == args.steps:
            break
rt.save(args.out / "checkpoints", keep=1, frozen=False)  # without LoRA's frozen base

model.eval()
answers = []
for question in questions:  # each rank has its own, and answers at its own length
    inputs = tokenizer(prompt(question), return_tensors="pt").to(rt.device)
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    answers += rt.gather_for_metrics([answer.strip()])
right = sum(given == wanted for given, wanted in zip(answers, FACTS.values(), strict=True))
rt.print(f"{right} of {len(FACTS)} answers are right: {answers!a}")

model.save_pretrained(args.out / "model")  # on every rank
if rt.is_main:
    tokenizer.save_pretrained(args.out / "model")
