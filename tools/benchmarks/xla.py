"""A bf16 step with a window of 2, clipping and a scheduler, over a hand-written torch-xla loop."""

import logging
from collections.abc import Callable

import torch
import torch_xla
from torch import nn

import halfstep
from halfstep._bench.timing import interleave
from halfstep._demo.model import BATCH_SIZE, CONTEXT, ByteTransformer

WINDOW = 2


def parts(device: torch.device) -> tuple:
    model = ByteTransformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def main() -> None:
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    rt = halfstep.Runtime("xla", accumulate=WINDOW, max_grad_norm=1.0)
    rows = torch.randint(256, (BATCH_SIZE, CONTEXT + 1)).to(rt.device)
    plain, plain_optimizer, plain_scheduler = parts(rt.device)

    def by_hand() -> None:
        for index in range(WINDOW):
            with torch.autocast("xla", dtype=torch.bfloat16):
                loss = plain(rows)
            (loss / WINDOW).backward()
            if index == WINDOW - 1:
                nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
                plain_optimizer.step()
                plain_scheduler.step()
                plain_optimizer.zero_grad()
            torch_xla.sync()

    def with_halfstep(rt: halfstep.Runtime) -> Callable[[], None]:
        model, optimizer, scheduler = rt.prepare(*parts(rt.device))

        def step() -> None:
            for _ in range(WINDOW):
                rt.backward(model(rows), weight=BATCH_SIZE * CONTEXT)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

        return step

    bare = halfstep.Runtime("xla", accumulate=WINDOW, max_grad_norm=1.0, skip_nonfinite=False)
    steps = {"by hand": by_hand, "halfstep": with_halfstep(rt), "no guard": with_halfstep(bare)}
    ratios = interleave(steps, rounds=21, calls=2, wait=lambda: rt.backend.flush(wait=True))
    for name, ratio in ratios.items():
        print(f"{name}: {ratio} of the hand-written step, at {ratio.seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
