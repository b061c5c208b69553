"""Time and memory of rt.save and rt.load with AdamW, against torch.save plus fsync."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import halfstep
from halfstep._bench.timing import interleave
from halfstep._text import table


def extra_memory(action: Callable[[], object]) -> int:
    """How far the process's peak of resident bytes rises during `action`. Needs Linux."""

    def read(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def measure(millions: int, rounds: int, folder: Path) -> list[object]:
    rt = halfstep.Runtime("cpu-bf16", precision="fp32")
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(millions)))
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    rt.backward(model(torch.ones(1000)).sum())
    optimizer.step()
    optimizer.zero_grad()
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    run = folder / "run"

    def torch_save() -> None:
        # Like keep=1, this gives up the previous file on every call.
        with (folder / "state.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    save_memory = extra_memory(lambda: rt.save(run, keep=1))
    load_memory = extra_memory(lambda: rt.load(run))
    steps = {"torch": torch_save, "save": lambda: rt.save(run, keep=1)}
    ratios = interleave(steps, rounds=rounds, warmup=1)
    blocked, loads = [], []
    for _ in range(3):
        start = time.perf_counter()
        rt.save(run, keep=1, background=True)
        blocked.append(time.perf_counter() - start)
        rt.close()
        start = time.perf_counter()
        rt.load(run)
        loads.append(time.perf_counter() - start)
    seconds = [ratios["torch"].seconds, ratios["save"].seconds]
    seconds += map(statistics.median, (blocked, loads))
    return [
        f"{millions}M",
        f"{size / 1e6:.0f} MB",
        ratios["save"],
        *(f"{each:.2f} s" for each in seconds),
        *(f"{memory / size:.1%}" for memory in (save_memory, load_memory)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    titles = ["parameters", "state", "save / torch", "torch", "save", "background blocks", "load"]
    rows: list[list[object]] = [[*titles, "save memory", "load memory"]]
    for millions in args.millions:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            # A process each, or memory that one size freed would hide what the next one needs.
            rows += halfstep.launch(measure, 1, (millions, args.rounds, Path(folder)))
    print(table(rows))


if __name__ == "__main__":
    main()
