"""The options for speed and memory on the CPU, over the hand-written loop."""

import argparse
import contextlib
import functools

from halfstep._bench.timing import interleave
from halfstep._text import table
from tools.benchmarks.contenders import by_hand, in_a_process, with_halfstep
from tools.benchmarks.race_models import build

BF16 = {"weights": "bf16"}
FUSED = BF16 | {"fuse_loss": True}
RUNS = {
    "smollm2": (
        (4, 512),
        [BF16, FUSED, FUSED | {"compile": "blocks"}, FUSED | {"recompute": True}],
    ),
    "resnet": ((16, 224), [{}, {"channels_last": True}]),
}


def compare(model: str, rounds: int, extra: dict[str, bool]) -> None:
    batch, settings = RUNS[model]
    loops = {"by hand": by_hand}
    loops |= {str(each): functools.partial(with_halfstep, **each, **extra) for each in settings}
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
            f"{peaks[name] / peaks['by hand']:.2f}",
        )
        for name, ratio in ratios.items()
    ]
    header = f"{model}, {batch[0]} x {batch[1]}", "step", "over by hand", "peak", "over by hand"
    print(table([header, *rows]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--return-memory", action="store_true", help="keep_freed_memory=False")
    args = parser.parse_args()
    for each in args.models:
        compare(each, args.rounds, {"keep_freed_memory": False} if args.return_memory else {})
