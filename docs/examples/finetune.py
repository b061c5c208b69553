"""Fine-tunes distilgpt2 on a text file, one paragraph per sample. Run it again to resume.

python finetune.py book.txt --out runs/book
halfstep run --nproc 2 finetune.py book.txt --out runs/book
"""

import argparse
import math
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfstep

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--out", default="runs/finetune")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--backend", default="auto")
parser.add_argument("--fast", action="store_true", help="with the options for speed and memory")
args = parser.parse_args()

fast = {"weights": "bf16", "compile": "blocks", "fuse_loss": True} if args.fast else {}
rt = halfstep.Runtime(args.backend, accumulate=2, max_grad_norm=1.0, **fast)
rt.seed(0, per_rank=True)
with rt.main_first():  # one download, not one per rank
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return batch


def predicted_tokens(batch):
    """For each sample. The first token is given, not predicted."""
    return (batch["labels"][:, 1:] != -100).sum(dim=1)


paragraphs = [part.strip() for part in args.text.read_text("utf-8").split("\n\n") if part.strip()]
if len(paragraphs) < 2:
    parser.error(f"{args.text} needs at least two paragraphs, with a blank line between them")
held_out = max(1, len(paragraphs) // 10)
train = DataLoader(paragraphs[held_out:], batch_size=2, shuffle=True, collate_fn=collate)
evaluation = DataLoader(paragraphs[:held_out], batch_size=2, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, total_iters=10)
model, optimizer, scheduler, train, evaluation = rt.prepare(
    model, optimizer, scheduler, train, evaluation
)


@torch.no_grad()
def perplexity():
    model.eval()
    total = count = 0
    for batch in evaluation:
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        losses = torch.nn.functional.cross_entropy(
            logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none"
        )
        sums, counts = rt.gather_for_metrics((losses.sum(dim=1), predicted_tokens(batch)))
        total, count = total + sums.sum().item(), count + counts.sum().item()
    return math.exp(total / count)


rt.load(args.out, missing_ok=True)
rt.print(f"epoch {train.epoch}: perplexity {perplexity():.2f}")
for epoch in range(train.epoch, args.epochs):
    model.train()
    for batch in train:
        rt.backward(model(**batch).loss, weight=predicted_tokens(batch).sum())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    rt.save(args.out, keep=1)
    rt.print(f"epoch {epoch + 1}: perplexity {perplexity():.2f}")

prompt = tokenizer(paragraphs[0][:20], return_tensors="pt").to(rt.device)
tokens = model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
rt.print("sample:", ascii(tokenizer.decode(tokens[0])))
