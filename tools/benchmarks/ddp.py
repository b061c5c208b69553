"""A 2-rank step with a window of 4, over hand-written DDP with `no_sync`."""

import argparse
import contextlib
import logging

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep._bench.timing import Ratio, interleave
from halfstep._demo.model import workload
from tools.benchmarks.contenders import steps_between_waits

WINDOW = 4


def compare(backend: str, precision: str, rounds: int) -> dict[str, Ratio]:
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    rt = halfstep.Runtime(backend, precision=precision, accumulate=WINDOW, max_grad_norm=1.0)
    (plain, run), (ours, _) = workload(), workload()
    plain = DistributedDataParallel(plain.to(rt.device))
    plain_optimizer = torch.optim.AdamW(plain.parameters(), fused=True)
    ours, optimizer = rt.prepare(ours, torch.optim.AdamW(ours.parameters(), fused=True))

    def by_hand() -> None:
        for index in range(WINDOW):
            with plain.no_sync() if index < WINDOW - 1 else contextlib.nullcontext():
                with rt.autocast():  # the same kernels, so that only the step differs
                    loss = run(plain)
                (loss / WINDOW).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        plain_optimizer.step()
        plain_optimizer.zero_grad()

    def with_halfstep() -> None:
        for _ in range(WINDOW):
            rt.backward(run(ours), weight=1024)
            optimizer.step()
            optimizer.zero_grad()

    def wait() -> None:
        rt.backend.flush(wait=True)
        rt.barrier()

    steps = {"by hand": by_hand, "halfstep": with_halfstep}
    return interleave(steps, rounds=rounds, calls=steps_between_waits(rt.backend), wait=wait)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu-bf16")
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    for precision in ("bf16", "fp32"):
        ratio = halfstep.launch(compare, 2, (args.backend, precision, args.rounds))[0]["halfstep"]
        print(f"{precision}: {ratio} of the hand-written step, at {ratio.seconds * 1e3:.0f} ms")
