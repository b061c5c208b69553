"""Public pretrained models with one batch of text each, as factories of (model, run)."""

import torch
import transformers

SENTENCES = [
    "The river rose in the night, and by morning the lower fields lay under a foot of water.",
    "A compiler turns a program into instructions that one kind of processor can carry out.",
    "She packed bread, two apples and a map, and left before the first train had passed.",
    "Most of the heat that a house loses in winter escapes through its roof and its windows.",
]
SUMMARIES = ["The fields flooded.", "What a compiler does.", "She left early.", "Heat escapes."]


def distilgpt2(rows=2, length=64):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(SENTENCES)).input_ids
    ids = torch.tensor(tokens).repeat(rows * length // len(tokens) + 1)[: rows * length]
    ids = ids.view(rows, length)
    torch.manual_seed(0)
    return model, lambda model: model(input_ids=ids, labels=ids).loss


def flan_t5(size="small"):
    name = f"google/flan-t5-{size}"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"summarize: {sentence}" for sentence in SENTENCES]
    batch = tokenizer(prompts, text_target=SUMMARIES, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    torch.manual_seed(0)
    return model, lambda model: model(**batch).loss


def flan_t5_base():
    return flan_t5("base")
