"""Whole training steps of a real model, with AdamW and a clip. Each runs in a process of its own,
so that one's allocator, page cache and peak memory are not another's."""

import contextlib
import functools
import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import halfstep
from halfstep._precision import AUTOCAST_DTYPES
from halfstep.testing._workload import has_fused_optimizers
from tools.benchmarks.real_models import HEADLINE, HELD_OUT
from tools.benchmarks.sft_loop import with_sft

Step = Callable[[], Tensor]
"""Returns its loss."""
RATE, CLIP = 1e-5, 1.0


def steps_between_waits(backend: halfstep.Backend) -> int:
    """A queue that is drained around each step hides what a wait inside the step costs."""
    return 1 if backend.device.type == "cpu" else 20


def take_turn(step: Step, backend: halfstep.Backend, steps: int) -> Tensor:
    for _ in range(steps):
        loss = step()
    backend.flush(wait=True)
    return loss


def is_emulated(backend: str, precision: str = "bf16") -> bool:
    """Then stock autocast is many times slower than fp32, and nobody would write it by hand."""
    return backend == "cpu-bf16" and halfstep.get_backend(backend, precision=precision).fast_path


def by_hand(
    model: nn.Module,
    batch: dict,
    backend: str,
    precision: str = "bf16",
    compile: dict | None = None,
) -> Step:
    made, device = halfstep.get_backend(backend, precision=precision), batch["labels"].device
    # On a lazy device `to` unties weights, and torch's autocast and scaler cannot train a Llama.
    model = made.place(model) if made.lazy else model.to(device)
    fused = not made.lazy and has_fused_optimizers(made)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=fused or None)
    forward = model if compile is None else torch.compile(model, **compile)
    narrow = not is_emulated(backend, precision)
    autocast = functools.partial(torch.autocast, device.type, AUTOCAST_DTYPES[precision], narrow)
    scaler = torch.amp.GradScaler(
        device.type, enabled=precision == "fp16" and narrow and not made.lazy
    )
    if made.lazy:
        autocast, scaler = made.autocast, made.make_scaler()

    def step() -> Tensor:
        with autocast():
            loss = forward(**batch).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        made.flush()
        return loss.detach()

    return step


def with_accelerate(model: nn.Module, batch: dict, backend: str, precision: str = "bf16") -> Step:
    from accelerate import Accelerator

    precision = "no" if is_emulated(backend, precision) else precision
    accelerator = Accelerator(mixed_precision=precision, cpu=batch["labels"].is_cpu)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))

    def step() -> Tensor:
        accelerator.backward(loss := model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_fabric(model: nn.Module, batch: dict, backend: str, precision: str = "bf16") -> Step:
    from lightning_fabric import Fabric

    mixed = "32-true" if is_emulated(backend, precision) else f"{precision}-mixed"
    fabric = Fabric(accelerator=batch["labels"].device.type, devices=1, precision=mixed)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), RATE))

    def step() -> Tensor:
        fabric.backward(loss := model(**batch).loss)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_halfstep(model: nn.Module, batch: dict, backend: str, **options: Any) -> Step:
    rt = halfstep.Runtime(backend, max_grad_norm=CLIP, **options)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), RATE))

    def step() -> Tensor:
        rt.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


LOOPS: dict[str, Callable[..., Step]] = {
    "by hand": by_hand,
    "Accelerate": with_accelerate,
    "Fabric": with_fabric,
    "SFTTrainer": functools.partial(with_sft, stock=True),
    "halfstep's SFTTrainer": with_sft,
    "halfstep": with_halfstep,
}
CONTENDERS: dict[str, Callable[..., Step]] = {
    "by hand": by_hand,
    "Accelerate": with_accelerate,
    "halfstep": with_halfstep,
    "halfstep, bf16 weights": functools.partial(with_halfstep, weights="bf16"),
}
ON_THE_CPU: dict[str, Callable[..., Step]] = {
    "halfstep, all memory kept": functools.partial(with_halfstep, keep_freed_memory=True),
    "halfstep, memory not kept": functools.partial(with_halfstep, keep_freed_memory=False),
}


@contextlib.contextmanager
def in_a_process(
    loop: Callable[..., Step], make: Callable[[], tuple], backend: str = "cpu-bf16"
) -> Iterator[Callable[[], int]]:
    """Yields a function that has it take a turn, and returns its peak memory in bytes."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, loop, make, backend))
    process.start()
    theirs.close()

    def step() -> int:
        ours.send(None)
        return ours.recv()

    try:
        yield step
    finally:
        process.kill()
        process.join()


def real_model(name: str) -> tuple:
    import transformers

    return (HEADLINE | HELD_OUT)[name].make(transformers)


def _serve(
    pipe: Any, loop: Callable[..., Step], make: Callable[[], tuple], backend_name: str
) -> None:
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    torch.manual_seed(0)
    backend = halfstep.get_backend(backend_name)
    model, batch = make()
    batch = {key: tensor.to(backend.device) for key, tensor in batch.items()}
    step = loop(model.train(), batch, backend_name)
    while True:
        pipe.recv()
        take_turn(step, backend, steps_between_waits(backend))
        pipe.send(peak_bytes(backend.device) or 0)


def peak_bytes(device: torch.device) -> int | None:
    """Of the device's tensors, or on the CPU of the whole process. None if nothing tells."""
    if device.type != "cpu":
        module = getattr(torch, device.type, None)
        if not hasattr(module, "max_memory_allocated"):
            return None
        # What CUDA graphs work in is theirs for good, but counts as allocated only on record.
        segments = getattr(module, "memory_snapshot", list)()
        pooled = [each for each in segments if any(each["segment_pool_id"])]
        idle = sum(each["total_size"] - each["allocated_size"] for each in pooled)
        return module.max_memory_allocated() + idle
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
