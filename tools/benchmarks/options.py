"""The options for speed and memory on the CPU, over a hand-written loop or TRL's own Trainer."""

import argparse
import contextlib
import functools

from halfstep._bench.timing import interleave
from halfstep._text import table
from tools.benchmarks.contenders import LOOPS, in_a_process
from tools.benchmarks.race_models import build

BF16 = {"weights": "bf16"}
FUSED = BF16 | {"fuse_loss": True}
BLOCKS = {"compile": "blocks"}
PLAIN, TRL = ("by hand", "halfstep"), ("SFTTrainer", "halfstep's SFTTrainer")
RUNS = {
    "smollm2": (
        "smollm2",
        (4, 512),
        PLAIN,
        [BF16, FUSED, FUSED | BLOCKS, FUSED | {"recompute": True}],
    ),
    "resnet": ("resnet", (16, 224), PLAIN, [{}, {"channels_last": True}]),
    "sft": ("smollm2", (4, 512), TRL, [BF16, FUSED]),
}


def compare(run: str, rounds: int, extra: dict[str, bool]) -> None:
    model, batch, (baseline, ours), settings = RUNS[run]
    loops = {baseline: LOOPS[baseline]}
    loops |= {str(each): functools.partial(LOOPS[ours], **each, **extra) for each in settings}
    peaks: dict[str, int] = {}
    with contextlib.ExitStack() as stack:
        steps = {}
        for name, loop in loops.items():
            turn = stack.enter_context(in_a_process(loop, functools.partial(build, model, batch)))
            steps[name] = lambda name=name, turn=turn: peaks.update({name: turn()})
        ratios = interleave(steps, rounds=rounds, warmup=2)
    rows = [
        (
            name,
            f"{ratio.seconds:.2f} s",
            ratio,
            f"{peaks[name] / 2**20:,.0f} MiB",
            f"{peaks[name] / peaks[baseline]:.2f}",
        )
        for name, ratio in ratios.items()
    ]
    header = f"{model}, {batch[0]} x {batch[1]}", "step", "ratio", "peak", "ratio"
    print(table([header, *rows]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--return-memory", action="store_true", help="keep_freed_memory=False")
    args = parser.parse_args()
    for each in args.models:
        compare(each, args.rounds, {"keep_freed_memory": False} if args.return_memory else {})
