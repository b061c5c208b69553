"""The small model that the checks train, and its update in plain fp32 PyTorch."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._protocols import Backend
from halfstep._runtime.runtime import Runtime

Make = Callable[[], Backend]
Batch = tuple[Tensor, Tensor]
MakeOptimizer = Callable[[Iterable[Tensor]], Optimizer]

WIDTH = 128
ROWS = 32
INIT_SCALE = 1024.0
TOLERANCE = {"fp32": 0.003, "fp16": 0.01, "bf16": 0.05, "fp8": 0.25}
"""The relative error allowed in an update. fp32's leaves room for TF32."""


class NotApplicable(Exception):
    """The check has nothing to test on this backend."""


def expect(condition: object, failure: str) -> None:
    """Like `assert`, but it also holds under `python -O`."""
    if not condition:
        raise AssertionError(failure)


def new_model(dropout: float = 0.0, tied: bool = False, seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    first, second, third, last = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
    if tied:
        last.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Dropout(dropout), third, nn.Tanh(), last)


def new_optimizer(parameters: Iterable[Tensor], fused: bool = False) -> Optimizer:
    """Unlike Adam's, its update shows a gradient of the wrong size."""
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5, fused=fused or None)


def new_batch(index: int, rank: int) -> Batch:
    generator = torch.Generator().manual_seed(1000 * rank + index)
    inputs, noise = torch.randn(2, ROWS, WIDTH, generator=generator)
    return inputs, noise + torch.randn(WIDTH, generator=generator)


def weight_of(index: int, rank: int) -> int:
    return 100_000 * (1 + (7 * index + 5 * rank) % 11) + index


def weight_on(backend: Backend, times: int = 1) -> Callable[[int, int], Tensor]:
    return lambda index, rank: backend.transfer(torch.tensor(times * weight_of(index, rank)))


def has_fused_optimizers(backend: Backend) -> bool:
    layer = backend.transfer(torch.ones(1)).requires_grad_()
    layer.grad = torch.ones_like(layer)
    try:
        torch.optim.SGD([layer], fused=True).step()
    except RuntimeError:
        return False
    return True


def loss_of(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    return (model(batch[0]).float() - batch[1]).square().mean()


def on_device(backend: Backend, index: int) -> Batch:
    inputs, targets = new_batch(index, backend.collectives.rank)
    return backend.transfer(inputs), backend.transfer(targets)


class Loop:
    """A Runtime with a model, an optimizer and a scheduler, all made before `prepare`."""

    def __init__(
        self,
        backend: Backend,
        start: nn.Module,
        optimizer: MakeOptimizer = new_optimizer,
        **options: Any,
    ) -> None:
        self.rt = Runtime(backend, scaler={"init_scale": INIT_SCALE}, **options)
        model: Any = copy.deepcopy(start)
        stepper = optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.93)
        self.model, self.optimizer, self.scheduler = self.rt.prepare(model, stepper, scheduler)

    def run(
        self,
        indices: Iterable[int],
        spoiler: float | None = None,
        weigh: Callable[[int, int], Any] = weight_of,
        overflows: bool = False,
    ) -> None:
        for index in indices:
            loss = loss_of(self.model, on_device(self.rt.backend, index))
            loss = loss if spoiler is None else loss * spoiler
            if overflows:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            self.rt.backward(loss, weight=weigh(index, self.rt.rank))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()


def plain_updates(
    start: nn.Module,
    windows: Iterable[Iterable[int]],
    world_size: int,
    max_norm: float | None = None,
    weigh: Callable[[int, int], int] = weight_of,
    optimizer: MakeOptimizer = new_optimizer,
) -> nn.Module:
    model = copy.deepcopy(start)
    stepper = optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.93)
    for window in windows:
        parts = [(index, rank) for index in window for rank in range(world_size)]
        total = sum(weigh(*part) for part in parts)
        stepper.zero_grad()
        losses = [loss_of(model, new_batch(*part)) * (weigh(*part) / total) for part in parts]
        torch.stack(losses).sum().backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        stepper.step()
        scheduler.step()
    return model


@contextmanager
def shared_folder(rt: Runtime) -> Iterator[str]:
    folder = rt.gather_objects(tempfile.mkdtemp() if rt.is_main else "")[0]
    try:
        yield folder
        rt.barrier()
    finally:
        if rt.is_main:
            shutil.rmtree(folder)


def values(model: nn.Module) -> Tensor:
    parameters: list[Any] = [p for _, p in sorted(model.named_parameters())]
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in parameters]
    return torch.cat([tensor.detach().cpu().flatten() for tensor in whole])


def expect_update(start: nn.Module, model: nn.Module, plain: nn.Module, precision: str) -> str:
    wanted = values(plain) - values(start)
    error = ((values(model) - values(start) - wanted).norm() / wanted.norm()).item()
    expect(
        error <= TOLERANCE[precision],
        f"the update is {error:.1%} off plain fp32's; {TOLERANCE[precision]:.1%} is allowed",
    )
    return f"{error:.2%} off fp32"
