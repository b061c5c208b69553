"""The demo model's loss over 300 steps, in each precision and with several fp32 seeds.

A run trains what its environment can and keeps the rest from FOLDER/curves.json, so run it once
with `--backend xla` and then without. It draws FOLDER/curves.png where matplotlib is installed.
"""

import argparse
import json
import logging
from importlib import util
from pathlib import Path

from halfstep._cli.options import make_backend
from halfstep._demo.text import read_text
from halfstep._demo.training import Training
from halfstep._text import table

STEPS = 300
RUNS = {
    "fp32": ("cpu-bf16", "fp32", 0, []),
    "fp32, seed 1": ("cpu-bf16", "fp32", 1, []),
    "fp32, seed 2": ("cpu-bf16", "fp32", 2, []),
    "bf16": ("cpu-bf16", "bf16", 0, []),
    "fp16": ("cpu-bf16", "fp16", 0, []),
    "fp8, emulated": ("cuda-fp8", "fp8", 0, [("emulate", True)]),
    "bf16 on XLA": ("xla", "bf16", 0, []),
}


def train(name: str, precision: str, seed: int, options: list) -> dict:
    training = Training(make_backend(name, options, precision), read_text(None), STEPS, seed)
    losses = [loss.item() for loss in training.run()]
    return {"losses": losses, "final": training.measure_loss()}


def draw(curves: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    whole, gaps = figure.subplots(1, 2)

    def smooth(values: list[float]) -> list[float]:
        return [sum(values[i : i + 10]) / 10 for i in range(0, STEPS, 10)]

    steps, exact = range(10, STEPS + 1, 10), smooth(curves["fp32"]["losses"])
    for label in filter(curves.get, RUNS):
        style = {"color": "0.75", "zorder": 1} if "seed" in label else {}
        losses = smooth(curves[label]["losses"])
        whole.plot(steps, losses, label=label, linewidth=1.2, **style)
        gaps.plot(steps, [100 * (a / b - 1) for a, b in zip(losses, exact, strict=True)], **style)
    whole.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    gaps.set(xlabel="step", ylabel="difference from fp32, %")
    whole.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs"))
    parser.add_argument("--backend", choices=["xla"])
    args = parser.parse_args()
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    args.folder.mkdir(parents=True, exist_ok=True)
    record = args.folder / "curves.json"
    new = {k: train(*run) for k, run in RUNS.items() if (run[0] == "xla") == bool(args.backend)}
    curves = (json.loads(record.read_text()) if record.exists() else {}) | new
    record.write_text(json.dumps(curves))
    exact = curves.get("fp32", {}).get("final")
    print(
        table(
            (label, f"{run['final']:.4f}", f"{run['final'] / exact - 1:+.2%}" if exact else "")
            for label, run in curves.items()
        )
    )
    if exact and util.find_spec("matplotlib"):
        draw(curves, args.folder / "curves.png")


if __name__ == "__main__":
    main()
