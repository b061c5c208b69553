"""Fine-tunes a chat model on its answers alone, and logs to TensorBoard. Run it again to resume.

python chat.py chats.jsonl --out runs/chat

Each line of the file is like {"prompt": "What is a tide?", "answer": "The sea's rise and fall."}.
"""

import argparse
import json
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfstep

parser = argparse.ArgumentParser()
parser.add_argument("chats", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", type=Path, default="runs/chat")
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()

rt = halfstep.Runtime("auto", weights="bf16", fuse_loss=True, accumulate=2, max_grad_norm=1.0)
rt.seed(0, per_rank=True)
with rt.main_first():  # one download, not one per rank
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)


def encode(chat):
    """The prompt's tokens get the label -100, so that only the answer trains."""
    question = [{"role": "user", "content": chat["prompt"]}]
    answer = [{"role": "assistant", "content": chat["answer"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(question + answer)["input_ids"]
    return torch.tensor(whole), torch.tensor([-100] * len(prompt) + whole[len(prompt) :])


def collate(rows):
    """Padding comes last, where a causal model needs no mask for it."""
    tokens, labels = zip(*rows, strict=True)
    return {
        "input_ids": pad_sequence(tokens, batch_first=True, padding_value=tokenizer.eos_token_id),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


lines = args.chats.read_text("utf-8-sig").split("\n")
rows = [encode(json.loads(line)) for line in lines if line.strip()]
loader = DataLoader(rows, batch_size=2, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer, loader = rt.prepare(model.train(), optimizer, loader)
rt.load(args.out / "checkpoints", missing_ok=True)
tracker = SummaryWriter(args.out / "logs", purge_step=optimizer.updates + 1) if rt.is_main else None

for _ in range(loader.epoch, args.epochs):
    for batch in loader:
        rt.backward(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())
        optimizer.step()
        optimizer.zero_grad()
        if tracker and optimizer.last_step.status == "applied":
            tracker.add_scalar("loss", optimizer.last_step.loss, optimizer.updates)
            print(f"update {optimizer.updates}: loss {optimizer.last_step.loss:.3f}")
    rt.save(args.out / "checkpoints", keep=1)

if tracker:
    tracker.close()
    model.save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")
