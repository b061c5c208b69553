"""A user's script, for mypy. Each `type: ignore` marks a mistake that it must find."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset
from typing_extensions import assert_type

import halfstep
from halfstep import PreparedLoader, PreparedOptimizer, PreparedScheduler, StepResult


class Net(nn.Linear):
    def describe(self) -> str:
        return "a net"


class OwnOptimizer(torch.optim.SGD):
    pass


rt = halfstep.Runtime("cpu-bf16", accumulate=2)
data = TensorDataset(torch.randn(8, 4))

# The usual script, which assigns to the same names.
model = Net(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = CosineAnnealingLR(optimizer, 10)
loader = DataLoader(data, batch_size=2)
model, optimizer, loader, scheduler = rt.prepare(model, optimizer, loader, scheduler)
for _ in range(loader.epoch, 2):
    for (batch,) in loader:
        rt.backward(model(batch).mean(), weight=len(batch))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert_type(optimizer.last_step, StepResult)
        assert_type(optimizer.last_step.loss, float | None)
        rt.print(optimizer.updates, scheduler.get_last_lr(), loader.is_last, loader.batch_size)
assert_type(rt.unwrap(model).describe(), str)


def mistakes(optimizer: PreparedOptimizer, ticks: PreparedScheduler, data: PreparedLoader) -> None:
    print(optimizer.last_stpe)  # type: ignore[attr-defined]
    print(optimizer.last_step.los)  # type: ignore[attr-defined]
    print(ticks.get_last_rl())  # type: ignore[attr-defined]
    print(data.is_lats)  # type: ignore[attr-defined]
    print(rt.world_sise)  # type: ignore[attr-defined]
    print(rt.is_main_process)  # type: ignore[attr-defined]
    print(halfstep.Runtme, halfstep.__version__)  # type: ignore[attr-defined]
    rt.acumulate = 2  # type: ignore[attr-defined]
    rt.prepare(data, splt=False)  # type: ignore[call-overload]
    rt.reduce(1.0, "average")  # type: ignore[call-overload]


def another_librarys_optimizer() -> None:
    optimizer: torch.optim.Optimizer = OwnOptimizer(model.parameters())
    _, optimizer = rt.prepare(model, optimizer)
    assert_type(optimizer.updates, int)


def orders(m: Net, o: torch.optim.SGD, s: StepLR, d: DataLoader[int], p: ReduceLROnPlateau) -> None:
    assert_type(rt.prepare(m), Net)
    assert_type(rt.prepare(o), PreparedOptimizer)
    assert_type(rt.prepare(rt.prepare(o)), PreparedOptimizer)
    assert_type(rt.prepare(p), PreparedScheduler)
    assert_type(rt.prepare(d, split=False, close_window=False), PreparedLoader)
    five = rt.prepare(m, nn.ReLU(), o, o, d)
    assert_type(five, tuple[Net, nn.ReLU, PreparedOptimizer, PreparedOptimizer, PreparedLoader])
    _, optimizer, ticks, loader = rt.prepare(m, o, p, d)
    ticks.step(0.5)
    mistakes(optimizer, ticks, loader)
    assert_type(rt.prepare(d, s, o, m), Any)


def untyped_data(m: Net, o: torch.optim.SGD, d: DataLoader[Any], e: DataLoader[list[Any]]) -> None:
    s = StepLR(o, 1)
    m, o, d, e, s = rt.prepare(m, o, d, e, s)
    assert_type((m, o, d), tuple[Net, PreparedOptimizer, PreparedLoader])
    assert_type((e, s), tuple[PreparedLoader, PreparedScheduler])


def untyped(anything: Any, several: list[nn.Module], scheduler: StepLR | None) -> None:
    first, second, third = rt.prepare(anything, optimizer, None)
    first, second = rt.prepare(anything, optimizer)
    first, second, third = rt.prepare(*several)
    net, maybe = rt.prepare(model, scheduler)
    print(first.x, second.updates, third.x, net.describe(), maybe)


def collectives(x: Tensor) -> None:
    assert_type(rt.gather(x, grad=True), Tensor)
    assert_type(rt.gather(1.5), Tensor)
    assert_type(rt.gather({"x": x}, pad=0), dict[str, Tensor])
    assert_type(rt.gather_for_metrics((x, x)), tuple[Tensor, Tensor])
    assert_type(rt.gather_for_metrics((x, ["name"])), Any)
    assert_type(rt.reduce(x), Tensor)
    assert_type(rt.reduce(3), float)
    assert_type(rt.reduce(3, "sum"), int)
    assert_type(rt.gather_objects("name"), list[str])
    assert_type(rt.broadcast(x if rt.is_main else None), Tensor)
