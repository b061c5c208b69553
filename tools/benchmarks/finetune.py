"""distilgpt2 fine-tuned for 300 steps at a rate of 2e-5, under each `weights=`.

It trains on Python's language reference, and draws FOLDER/bf16-weights.png.
"""

import argparse
import logging
from pathlib import Path

import torch

import halfstep
from halfstep._demo.text import read_text
from halfstep._text import table

NAME, STEPS, RATE, ROWS, TOKENS, MEASURE_EVERY = "distilbert/distilgpt2", 300, 2e-5, 2, 64, 25
RUNS = {
    "fp32 weights": ("fp32", torch.float32),
    'weights="bf16"': ("bf16", torch.bfloat16),
    "plain bf16, rounded to nearest": ("keep", torch.bfloat16),
}


def train(weights: str, dtype: torch.dtype, batches: torch.Tensor) -> list[float]:
    """The loss on the last batches, which it never trains on, at every 25th step."""
    from transformers import AutoModelForCausalLM

    rt = halfstep.Runtime("cpu-bf16", weights=weights, max_grad_norm=1.0)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, use_cache=False)
    model.loss_type = "ForCausalLM"
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), RATE))
    rt.seed(0)
    losses = []
    for step in range(STEPS + 1):
        if step % MEASURE_EVERY == 0:
            with torch.no_grad():
                each = [model.eval()(rows, labels=rows).loss for rows in batches[STEPS:]]
            losses.append(torch.stack(each).mean().item())
        if step < STEPS:
            rt.backward(model.train()(batches[step], labels=batches[step]).loss)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def draw(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for (label, losses), style in zip(curves.items(), ("-", "--", "-"), strict=True):
        axes.plot(range(0, STEPS + 1, MEASURE_EVERY), losses, style, label=label)
    axes.set(xlabel="step", ylabel="loss on held-out text")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs"))
    folder = parser.parse_args().folder
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    ids = torch.tensor(AutoTokenizer.from_pretrained(NAME)(read_text(None).decode()).input_ids)
    rows = ids.unfold(0, TOKENS, TOKENS)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    batches = rows[order[: (STEPS + 12) * ROWS]].unflatten(0, (-1, ROWS))
    curves = {label: train(*run, batches) for label, run in RUNS.items()}
    exact = curves["fp32 weights"][-1]
    print(table((k, f"{v[-1]:.4f}", f"{v[-1] / exact - 1:+.2%}") for k, v in curves.items()))
    folder.mkdir(parents=True, exist_ok=True)
    draw(curves, folder / "bf16-weights.png")


if __name__ == "__main__":
    main()
