"""Trains a LoRA adapter over a 4-bit base with TRL: first on answers, and then on preferences.

python trl_qlora.py chats.jsonl --out runs/trl

Each line of the file has a "prompt", its "answer", and a "worse" answer.
"""

import argparse

import datasets
import peft
import torch
import transformers
import trl

from halfstep.integrations.transformers import Trainer


class SFTTrainer(Trainer, trl.SFTTrainer):
    pass


class DPOTrainer(Trainer, trl.DPOTrainer):
    pass


parser = argparse.ArgumentParser()
parser.add_argument("chats")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/trl")
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()

runtime = {"backend": "auto", "weights": "bf16"}
settings = {
    "use_cpu": not torch.cuda.is_available(),
    "num_train_epochs": args.epochs,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
}
chats = datasets.Dataset.from_json(args.chats)


def as_messages(**columns):
    """For each of TRL's columns, the file's column that fills it."""

    def convert(row):
        answers = {
            new: [{"role": "assistant", "content": row[old]}] for new, old in columns.items()
        }
        return {"prompt": [{"role": "user", "content": row["prompt"]}], **answers}

    return chats.map(convert, remove_columns=chats.column_names)


nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
base = transformers.AutoModelForCausalLM.from_pretrained(args.model, quantization_config=nf4)

sft = SFTTrainer(
    base,
    trl.SFTConfig(f"{args.out}/sft", learning_rate=5e-4, **settings),
    train_dataset=as_messages(completion="answer"),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    runtime=runtime,
)
sft.train()

# The adapter as it now stands is DPO's reference, and goes on training.
dpo = DPOTrainer(
    sft.model,
    args=trl.DPOConfig(f"{args.out}/dpo", learning_rate=1e-4, **settings),
    train_dataset=as_messages(chosen="answer", rejected="worse"),
    processing_class=tokenizer,
    runtime=runtime,
)
dpo.train()
dpo.save_model(f"{args.out}/adapter")
