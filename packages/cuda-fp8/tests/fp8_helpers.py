"""Backends, models and measures that the fp8 tests share."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
from cuda_helpers import pretend_gpus
from torch import nn

import halfstep
from halfstep_cuda import _hardware
from halfstep_cuda_fp8 import CudaFp8Backend

EVERY_LAYER = {"min_features": 0, "keep_first_last": False}
TORCHAO_RECIPES = ["tensorwise", "rowwise"]
RECIPES = [*TORCHAO_RECIPES, "current", "delayed", "block", "mxfp8"]
"""Those in 8 bits. "nvfp4" rounds too coarsely, and at random, for the tests that they share."""


def pretend_card(monkeypatch, name="B200"):
    """Let the backend see this card, and compute on the CPU in its place."""
    pretend_gpus(monkeypatch, name)
    monkeypatch.setattr(_hardware, "choose_gpu", lambda requested: torch.device("cpu"))
    monkeypatch.setattr(CudaFp8Backend, "process_group", "gloo")


@contextlib.contextmanager
def transformer_engine_from(folder):
    """Import Transformer Engine afresh from this folder. With None, it is not installed."""

    def take_modules():
        ours = "transformer_engine", "halfstep_cuda_fp8._transformer_engine"
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(ours)}

    before = take_modules()
    with pytest.MonkeyPatch.context() as patch:
        if folder is None:
            sys.modules["transformer_engine"] = None
        else:
            patch.syspath_prepend(folder)
        try:
            yield
        finally:
            take_modules()
            sys.modules.update(before)


@contextlib.contextmanager
def stand_in(card="B200"):
    """A machine with this card and the stand-in for Transformer Engine."""
    folder = Path(__file__).parent / "stand_in"
    with transformer_engine_from(folder), pytest.MonkeyPatch.context() as patch:
        pretend_card(patch, card)
        yield


@contextlib.contextmanager
def backends_for(recipe):
    """Gives a function that makes CPU backends: torchao's emulated, the others on the stand-in."""
    emulate = recipe in TORCHAO_RECIPES
    with no_gpu() if emulate else stand_in():
        yield lambda **options: CudaFp8Backend(
            recipe=recipe, emulate=emulate, **(EVERY_LAYER | options)
        )


@contextlib.contextmanager
def no_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


def mlp(width=128, depth=2, bias=True, seed=0):
    torch.manual_seed(seed)
    layers = [part for _ in range(depth) for part in (nn.Linear(width, width, bias), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def run(model, inputs, context=contextlib.nullcontext):
    """The output and all gradients of one pass, in fp32 on the CPU."""
    model.zero_grad()
    inputs = inputs.clone().requires_grad_()
    with context():
        output = model(inputs)
    output.float().square().sum().backward()
    gradients = [inputs.grad, *(p.grad for p in model.parameters() if p.requires_grad)]
    return [tensor.detach().float().cpu() for tensor in (output, *gradients)]


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_fp8_close(actual, expected):
    """Near fp32, but too far for bf16 (0.005), which shows that fp8 took effect."""
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert errors[0] > 0.015 and all(each < 0.15 for each in errors), errors


def check_nvfp4(backend):
    """Coarser than fp8, and its gradients' rounding is random, so their mean is nearer to fp32."""
    plain, inputs = mlp(depth=1), torch.randn(17, 128)
    model, expected = backend.place(mlp(depth=1)), run(plain, inputs)
    passes = [run(model, inputs.to(backend.device), backend.autocast) for _ in range(8)]
    errors = [error(*pair) for pair in zip(passes[0], expected, strict=True)]
    assert errors[0] > 0.08 and max(errors) < 0.35, errors
    assert error(sum(each[2] for each in passes) / 8, expected[2]) < errors[2]
    plain.load_state_dict(model.state_dict(), strict=True)


def check_second_backward(backend):
    rt, inputs = halfstep.Runtime(backend), torch.randn(4, 128, device=backend.device)
    model = rt.prepare(mlp())
    loss = model(inputs).sum()
    rt.backward(loss, retain_graph=True)
    if backend.engine == "torchao":
        once = [parameter.grad.clone() for parameter in model.parameters()]
        rt.backward(loss)
        assert_same([parameter.grad / 2 for parameter in model.parameters()], once)
    else:
        with pytest.raises(halfstep.HalfstepError, match="one backward for each forward"):
            rt.backward(loss)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
