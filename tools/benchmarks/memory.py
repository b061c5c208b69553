"""What keeping freed memory costs over a long run, with changing shapes and loader workers.

Memory is the process's peak resident size plus the most that its workers held apart from it. It
needs Linux.
"""

import argparse
import logging
import multiprocessing
import random
import re
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import halfstep
from halfstep._text import table

VOCABULARY, BATCHES_PER_EPOCH = 30_000, 25


def megabytes(path: str, field: str) -> float:
    return int(re.findall(rf"{field}: +(\d+)", Path(path).read_text().expandtabs())[0]) / 1024


def held_by_workers() -> float:
    """Pages that they share with each other and no longer with this process count once."""
    paths = [f"/proc/{child.pid}/smaps_rollup" for child in multiprocessing.active_children()]
    own = "/proc/self/smaps_rollup"
    return sum(megabytes(path, "Pss") for path in (own, *paths)) - megabytes(own, "Rss")


def collate(rows: list[int]) -> torch.Tensor:
    return torch.randint(VOCABULARY, (len(rows), random.randint(16, 128)))


def train(keep: bool | None, weights: str, workers: int, epochs: int) -> tuple[list[float], float]:
    """Each epoch's peak, and the seconds per step."""
    from transformers import LlamaConfig, LlamaForCausalLM

    logging.getLogger("halfstep").setLevel(logging.ERROR)
    rt = halfstep.Runtime("cpu-bf16", weights=weights, keep_freed_memory=keep, max_grad_norm=1.0)
    rt.seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    loader = DataLoader(
        range(4 * BATCHES_PER_EPOCH),
        batch_size=4,
        collate_fn=collate,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    model, optimizer, loader = rt.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    peaks, start = [], time.perf_counter()
    for _ in range(epochs):
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        for step, tokens in enumerate(loader):
            rt.backward(model(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == BATCHES_PER_EPOCH - 2 - 2 * workers:  # before the workers end
                beside = held_by_workers()
        peaks.append(megabytes("/proc/self/status", "VmHWM") + beside)
    return peaks, (time.perf_counter() - start) / (epochs * BATCHES_PER_EPOCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=24, help=f"of {BATCHES_PER_EPOCH} steps")
    parser.add_argument("--weights", default="fp32")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    rows = [("keep_freed_memory", "peak MiB in each quarter of the run", "step")]
    for keep in False, None, True:
        ((peaks, seconds),) = halfstep.launch(
            train, 1, (keep, args.weights, args.workers, args.epochs)
        )
        quarters = [max(each).item() for each in torch.tensor(peaks).tensor_split(4)]
        rows.append((keep, "  ".join(f"{q:,.0f}" for q in quarters), f"{seconds * 1e3:.0f} ms"))
    print(table(rows))


if __name__ == "__main__":
    main()
