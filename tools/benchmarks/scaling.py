"""How halfstep's own cost grows with the number of tensors, and its memory with the steps."""

import gc
import logging
import resource
import tracemalloc
from collections.abc import Callable

import torch
from torch import nn

import halfstep
from halfstep._bench.timing import interleave
from halfstep._text import table


class Idle(torch.optim.Optimizer):
    """It does nothing, which leaves halfstep's own work to be timed."""

    def step(self, closure: None = None) -> None:
        pass


def steps_over(count: int) -> dict[str, Callable[[], None]]:
    model = nn.ParameterList(torch.ones(4) for _ in range(count))
    parameters = list(model)
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", accumulate=2, max_grad_norm=1e-3)
    _, optimizer = rt.prepare(model, Idle(parameters, {}))

    def bare() -> None:
        for _ in range(2):
            torch.cat(parameters).mean().backward()
        for parameter in parameters:
            parameter.grad = None

    def ours() -> None:
        for _ in range(2):
            rt.backward(torch.cat(parameters).mean(), weight=3)
            optimizer.step()
            optimizer.zero_grad()

    return {"bare": bare, "ours": ours}


def cost_per_tensor() -> None:
    rows = [("tensors", "our cost per update", "per tensor")]
    for count in (100, 1_000, 10_000):
        ratios = interleave(steps_over(count), calls=10_000 // count)
        own = ratios["bare"].seconds * (ratios["ours"].median - 1)
        rows.append((f"{count:,}", f"{own * 1e3:.2f} ms", f"{own / count * 1e6:.1f} us"))
    print(table(rows))


def memory_over_steps() -> None:
    rt = halfstep.Runtime("cpu-bf16", precision="fp16", accumulate=2, max_grad_norm=1.0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    loader = torch.utils.data.DataLoader(torch.randn(400, 16), batch_size=4, shuffle=True)
    model, optimizer, scheduler, loader = rt.prepare(model, optimizer, scheduler, loader)
    rows = [("step", "Python heap", "peak resident")]
    tracemalloc.start()
    for epoch in range(1, 101):
        for batch in loader:
            rt.backward(model(batch).square().mean(), weight=len(batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if epoch in (10, 50, 100):
            gc.collect()
            heap = tracemalloc.get_traced_memory()[0] / 1024
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            rows.append((f"{epoch * len(loader):,}", f"{heap:.0f} KiB", f"{resident:.1f} MiB"))
    print(table(rows))


if __name__ == "__main__":
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    memory_over_steps()
    cost_per_tensor()
