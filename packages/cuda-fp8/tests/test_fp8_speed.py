"""Layers are chosen so that fp8 pays, and a setup in which it will not is told so once."""

import pytest
import torch
from fp8_helpers import EVERY_LAYER, TORCHAO_RECIPES, backends_for, mlp, no_gpu, stand_in
from torch import nn

import halfstep
from halfstep_cuda_fp8 import CudaFp8Backend


def converted(recipe, shapes, **options):
    model = nn.ModuleList(nn.Linear(*shape, device="meta") for shape in shapes)
    with backends_for(recipe) as make:
        backend = make(**{"min_features": None, **options})
        backend.convert(model)
    return [shapes[int(name)] for name in backend.report(model).converted]


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
def test_the_thresholds_are_torchaos(recipe):
    from torchao.float8.float8_linear_utils import _auto_filter_for_recipe

    passes = _auto_filter_for_recipe(recipe, [])
    widths = [512, *(edge + more for edge in (1024, 2048, 4096) for more in (0, 16))]
    shapes = [(inputs, outputs) for inputs in widths for outputs in widths]
    expected = [shape for shape in shapes if passes(nn.Linear(*shape, device="meta"), "")]
    assert 0 < len(expected) < len(shapes)
    assert converted(recipe, [*shapes, (16, 8192), (8192, 16)]) == expected


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
def test_a_model_with_no_layer_that_pays_still_converts(recipe):
    assert converted(recipe, [(256, 512), (512, 512), (512, 1024)]) == [(512, 512), (512, 1024)]


def test_they_yield_to_min_features_and_do_not_bind_transformer_engine():
    shapes = [(512, 512), (4096, 4096)]
    assert converted("tensorwise", shapes, min_features=512) == shapes
    assert converted("current", shapes) == shapes


@pytest.mark.parametrize(
    ("recipe", "outputs", "compiled", "advice"),
    [
        ("tensorwise", 1040, True, []),
        ("tensorwise", 1040, False, ["compile=True"]),
        ("tensorwise", 512, True, ["cuda backend"]),
        ("tensorwise", 512, False, ["cuda backend", "compile=True"]),
        ("current", 1040, False, []),
        ("current", 512, False, ["cuda backend"]),
    ],
)
def test_a_slow_setup_is_told_once_what_to_change(caplog, recipe, outputs, compiled, advice):
    torch.compiler.reset()
    with stand_in("H100"):
        backend = CudaFp8Backend(recipe=recipe, keep_first_last=False)
        backend._engine._emulate = True  # The CPU's own fp8 matmul is slow.
        rt = halfstep.Runtime(backend, compile=compiled and {"backend": "eager"})
        model = rt.prepare(nn.Sequential(nn.Linear(512, outputs)))
        with torch.no_grad(), rt.autocast():
            model[0](torch.ones(512))  # An uncompiled evaluation is no reason to complain.
        with no_gpu():
            for _ in range(2):
                rt.backward(model(torch.ones(16, 512)).sum())
    assert caplog.text.count("slower than bf16") == bool(advice)
    assert [each for each in ("cuda backend", "compile=True") if each in caplog.text] == advice


def test_emulation_has_said_it_already(caplog):
    rt = halfstep.Runtime("cuda-fp8", emulate=True, device="cpu", **EVERY_LAYER)
    rt.backward(rt.prepare(mlp(16))(torch.ones(16)).sum())
    assert caplog.text.count("slower than bf16") == 1
