"""`halfstep demo`"""

import argparse
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tqdm import tqdm

from halfstep._cli.options import add_backend_flags, make_backend, positive
from halfstep._demo.model import BATCH_SIZE, CONTEXT
from halfstep._demo.text import read_text
from halfstep._demo.training import Training
from halfstep._text import printable, table

_SAVE_EVERY = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_flags(parser)
    parser.add_argument("--precision", help="bf16, fp16, fp32 or fp8 (default: the backend's)")
    parser.add_argument("--weights", default="fp32", help="fp32, bf16 or keep (default: fp32)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--steps", type=positive, default=200, metavar="N", help="default: 200")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="resume from here; save here, on Ctrl-C too"
    )


def run(args: argparse.Namespace) -> int:
    text = read_text(args.text)
    backend = make_backend(args.backend, args.option, args.precision)
    training = Training(backend, text, args.steps, weights=args.weights)
    rt = training.rt
    size = sum(parameter.numel() for parameter in training.model.parameters())
    weights = "" if args.weights == "fp32" else f" with weights={args.weights}"
    rt.print(
        f"Training {size:,} parameters on {len(text):,} bytes: {backend.name}, "
        f"{backend.precision}{weights}, {rt.world_size} rank{'s' * (rt.world_size > 1)}."
    )
    if args.out and rt.load(args.out, missing_ok=True) is not None:
        rt.print(f"Resumed at step {training.done} from {printable(args.out)}.")
    if training.done >= args.steps:
        rt.print(f"Nothing is left to do. Give --steps more than {training.done} to go on.")
        return 0

    before, first = training.measure_loss(), training.done
    start = time.perf_counter()
    stop_signal = _train(training, args.out)
    tokens = (training.done - first) * BATCH_SIZE * CONTEXT * rt.world_size
    speed = tokens / (time.perf_counter() - start)
    figures = {
        "loss before": f"{before:.3f}",
        "loss after": f"{training.measure_loss():.3f}",
        "tokens per second": f"{speed:,.0f}",
        "skipped steps": training.skipped,
    }
    rt.print(table(figures.items()))
    if args.out:
        rt.print(f"Saved step {training.done} in {printable(args.out)}. Run again to resume.")
    return 128 + stop_signal if stop_signal else 0


def _train(training: Training, out: Path | None) -> int:
    """Returns the number of the signal that stopped it, or 0."""
    rt = training.rt
    bar = tqdm(total=training.steps, initial=training.done, unit="step", disable=not rt.is_main)
    with bar, _deferred_signals() if out else nullcontext([0]) as received:
        for loss in training.run():
            bar.update()
            if training.done % 10 == 0:
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if out:
                stop_signal = int(rt.reduce(received[-1], "max"))
                if stop_signal or training.done % _SAVE_EVERY == 0 or training.done == bar.total:
                    rt.save(out, keep=2)
                if stop_signal:
                    return stop_signal
    rt.backend.flush(wait=True)
    return 0


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the loop can stop between two steps."""
    received = [0]
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
