"""Whole training steps of a real model, with AdamW and a clip. Each runs in a process of its own,
so that one's allocator, page cache and peak memory are not another's."""

import contextlib
import functools
import logging
import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import halfstep
from tools.benchmarks.real_models import HEADLINE, HELD_OUT

Step = Callable[[], None]
RATE, CLIP = 1e-5, 1.0


def is_emulated(backend: str) -> bool:
    """Then stock autocast is many times slower than fp32, and nobody would write it by hand."""
    return backend == "cpu-bf16" and halfstep.get_backend(backend).fast_path


def by_hand(model: nn.Module, batch: dict, backend: str, keep_freed_memory: bool = False) -> Step:
    device = batch["labels"].device
    optimizer = torch.optim.AdamW(model.to(device).parameters(), RATE, fused=True)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=not is_emulated(backend))
    if keep_freed_memory:
        halfstep.get_backend(backend).place(model)

    def step() -> None:
        with autocast:
            loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_accelerate(model: nn.Module, batch: dict, backend: str) -> Step:
    from accelerate import Accelerator

    precision = "no" if is_emulated(backend) else "bf16"
    accelerator = Accelerator(mixed_precision=precision, cpu=batch["labels"].is_cpu)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))

    def step() -> None:
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_halfstep(model: nn.Module, batch: dict, backend: str, **options: Any) -> Step:
    rt = halfstep.Runtime(backend, max_grad_norm=CLIP, **options)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), RATE))

    def step() -> None:
        rt.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()

    return step


CONTENDERS: dict[str, Callable[..., Step]] = {
    "by hand": by_hand,
    "Accelerate": with_accelerate,
    "halfstep": with_halfstep,
    "halfstep, bf16 weights": functools.partial(with_halfstep, weights="bf16"),
}
ON_THE_CPU: dict[str, Callable[..., Step]] = {
    "by hand, memory kept": functools.partial(by_hand, keep_freed_memory=True),
    "halfstep, memory not kept": functools.partial(with_halfstep, keep_freed_memory=False),
}


@contextlib.contextmanager
def in_a_process(contender: str, model: str, backend: str) -> Iterator[Callable[[], int]]:
    """Yields a function that has it take one step, and returns its peak memory in bytes."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, contender, model, backend))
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


def _serve(pipe: Any, contender: str, name: str, backend_name: str) -> None:
    import transformers

    logging.getLogger("halfstep").setLevel(logging.ERROR)
    torch.manual_seed(0)
    backend = halfstep.get_backend(backend_name)
    model, batch = (HEADLINE | HELD_OUT)[name].make(transformers)
    batch = {key: tensor.to(backend.device) for key, tensor in batch.items()}
    step = (CONTENDERS | ON_THE_CPU)[contender](model.train(), batch, backend_name)
    while True:
        pipe.recv()
        step()
        backend.flush(wait=True)
        pipe.send(_peak_bytes(backend.device))


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
