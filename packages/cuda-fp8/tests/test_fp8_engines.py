"""The choice of engine and recipe, and what happens on a machine that cannot run them."""

import logging
import sys

import pytest
import torch
from cuda_helpers import pretend_gpus
from fp8_helpers import (
    EVERY_LAYER,
    assert_same,
    backends_for,
    check_nvfp4,
    check_second_backward,
    error,
    mlp,
    no_gpu,
    pretend_card,
    run,
    stand_in,
    transformer_engine_from,
)
from torch import nn

import halfstep
from halfstep_cuda_fp8 import CudaFp8Backend


def test_without_a_gpu_only_emulation_runs():
    with no_gpu():
        [entry] = [entry for entry in halfstep.list_backends() if entry.name == "cuda-fp8"]
        assert not entry.available and "emulate=True" in entry.reason
        with pytest.raises(halfstep.BackendUnavailableError, match="emulate=True"):
            halfstep.get_backend("cuda-fp8", fallback=True)
        backend = halfstep.get_backend("cuda-fp8", emulate=True)
    assert isinstance(backend, halfstep.Backend)
    assert (backend.precision, backend.device.type, backend.engine) == ("fp8", "cpu", "torchao")
    assert not backend.make_scaler().is_enabled()
    assert "emulated" in backend.caveat()
    assert backend.describe()["torchao"][0].isdigit()


def test_emulation_can_stay_on_the_cpu_beside_a_gpu(monkeypatch):
    pretend_gpus(monkeypatch, "A100")
    assert CudaFp8Backend(emulate=True).device.type == "cuda"
    assert CudaFp8Backend(emulate=True, device="cpu").device.type == "cpu"


def test_emulation_needs_no_cpu_backend(monkeypatch):
    def get_backend(name, **options):
        raise halfstep.BackendNotFoundError(name)

    monkeypatch.setattr(halfstep, "get_backend", get_backend)
    with no_gpu(), CudaFp8Backend(emulate=True).autocast():
        assert nn.Linear(2, 2)(torch.ones(2)).dtype == torch.bfloat16


def test_auto_takes_transformer_engine_if_installed_and_says_which(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "halfstep")
    with stand_in():
        backend = CudaFp8Backend()
        assert (backend.engine, backend.recipe) == ("transformer-engine", "current")
        assert "uses transformer-engine" in caplog.text
        for options in {"engine": "torchao"}, {"recipe": "rowwise"}, {"emulate": True}:
            assert CudaFp8Backend(**options).engine == "torchao"
    pretend_card(monkeypatch)
    with transformer_engine_from(None):
        backend = CudaFp8Backend()
        assert (backend.engine, backend.recipe) == ("torchao", "tensorwise")
        assert "as Transformer Engine is not installed" in caplog.text
        for options in {"engine": "transformer-engine"}, {"recipe": "delayed"}:
            with pytest.raises(halfstep.BackendUnavailableError, match=r"not installed.*\[transf"):
                CudaFp8Backend(**options)


@pytest.mark.parametrize("failure", ["RuntimeError", "OSError", "ImportError", "SystemExit"])
def test_a_broken_transformer_engine_is_an_error_and_harms_nothing_else(
    monkeypatch, tmp_path, failure
):
    (tmp_path / "transformer_engine.py").write_text(f"raise {failure}('no cuDNN')")
    pretend_card(monkeypatch)
    with transformer_engine_from(tmp_path):
        with pytest.raises(halfstep.BackendUnavailableError, match=r"not import.*no cuDNN"):
            halfstep.get_backend("cuda-fp8", fallback=True)
        assert halfstep.get_backend("cuda-fp8", engine="torchao").engine == "torchao"
        assert CudaFp8Backend.unavailable() is None


def test_a_torchao_that_does_not_fit_torch_names_the_version(monkeypatch):
    monkeypatch.delitem(sys.modules, "halfstep_cuda_fp8._torchao", raising=False)
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(halfstep.BackendUnavailableError, match=r"torchao<0\.18"):
        CudaFp8Backend(emulate=True)


@pytest.mark.parametrize(
    ("card", "recipe", "need"),
    [
        ("A100", "tensorwise", "8.9"),
        ("A100", "delayed", "8.9"),
        ("L4", "block", "9.0"),
        ("H100", "mxfp8", "10.0"),
        ("RTX 5090", "mxfp8", "MXFP8"),
        ("H100", "nvfp4", "10.0"),
        ("RTX 5090", "nvfp4", "below 12.0"),
    ],
)
def test_a_card_below_the_recipe_is_named_with_the_need(card, recipe, need):
    expected = rf"{card} \(compute capability .* the {recipe} recipe.*{need}.*fallback=True"
    with stand_in(card), pytest.raises(halfstep.BackendUnavailableError, match=expected):
        halfstep.get_backend("cuda-fp8", recipe=recipe)


def test_the_listing_knows_an_old_card_on_which_emulation_still_runs():
    with stand_in("A100"):
        assert "A100" in CudaFp8Backend.unavailable()
        assert halfstep.get_backend("cuda-fp8", emulate=True).precision == "fp8"
    with stand_in("L4"):
        assert CudaFp8Backend.unavailable() is None
        assert halfstep.get_backend("cuda-fp8", fallback=True).precision == "fp8"


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
@pytest.mark.parametrize(
    ("card", "precision", "dtype"),
    [("A100", "bf16", torch.bfloat16), ("T4", "fp16", torch.float16)],
)
def test_the_fallback_warns_and_tells_its_true_precision(recipe, card, precision, dtype):
    with stand_in(card):
        with pytest.warns(UserWarning, match=f"{card}.*falls back to {precision}"):
            backend = halfstep.get_backend(
                "cuda-fp8", precision="fp8", recipe=recipe, fallback=True, **EVERY_LAYER
            )
        assert backend.precision == precision and precision in backend.caveat()
        assert backend.make_scaler().is_enabled() is (precision == "fp16")
        model, inputs = backend.place(mlp(32)), torch.randn(5, 32)
        assert backend.report(model).converted == []
        with backend.autocast():
            assert backend.checkpoint(model, inputs).dtype == dtype
        pairs = zip(run(model, inputs, backend.autocast), run(mlp(32), inputs), strict=True)
        assert all(error(*pair) < 0.015 for pair in pairs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16"}, "cannot serve bf16"),
        ({"engine": "te"}, "Unknown engine 'te'"),
        ({"recipe": "fp6"}, "Unknown recipe 'fp6'"),
        ({"recipe": "nvfp4", "fp8_format": "e4m3"}, "nvfp4 recipe has no fp8_format"),
        ({"engine": "torchao", "recipe": "delayed"}, "needs transformer-engine"),
        ({"emulate": True, "recipe": "mxfp8"}, "only torchao can emulate"),
        ({"emulate": True, "engine": "transformer-engine"}, "cannot emulate"),
        ({"emulate": "false"}, "True or False"),
        ({"margin": 1}, "recipe='delayed' or 'mxfp8'"),
        ({"engine": "torchao", "fp8_format": "e4m3"}, "tensorwise recipe has no fp8_format"),
        ({"fp8_format": "e5m2"}, "'hybrid' or 'e4m3'"),
        ({"recipe": "delayed", "margin": -1}, "margin must"),
        ({"recipe": "delayed", "amax_history_len": 0}, "amax_history_len must"),
        ({"recipe": "delayed", "amax_compute_algo": "mean"}, "amax_compute_algo must"),
        ({"recipe": "delayed", "reduce_amax": "no"}, "reduce_amax must"),
        ({"recipe": "delayed", "amax_reduction_group": [0, 1]}, "must be a process group"),
        ({"min_feature": 16}, "min_feature"),
    ],
)
def test_a_wrong_request_is_refused_with_the_fix(options, message):
    with stand_in(), pytest.raises((TypeError, ValueError), match=message):
        halfstep.get_backend("cuda-fp8", **options)


def test_nvfp4_tracks_fp32():
    with backends_for("nvfp4") as make:
        check_nvfp4(make())


@pytest.mark.parametrize("recipe", ["tensorwise", "current"])
def test_a_second_backward_adds_up_or_is_refused_with_the_fix(recipe):
    with backends_for(recipe) as make:
        check_second_backward(make())


def test_transformer_engine_compiles_around_its_layers():
    with backends_for("current") as make:
        backend, inputs = make(), torch.randn(17, 32)
        model = backend.place(mlp(32))
        expected, compiled = (
            run(model, inputs, backend.autocast),
            backend.compile(model, backend="eager"),
        )
        model.zero_grad()
        with no_gpu(), backend.autocast():
            output = compiled(inputs)
        output.float().square().sum().backward()
    assert_same([p.grad for p in model.parameters()], expected[2:])


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("rowwise", {}, {"emulate_precision_casts": True}),
        (
            "rowwise",
            {"mode": "reduce-overhead"},
            {"emulate_precision_casts": True, "triton.cudagraphs": True},
        ),
        (
            "rowwise",
            {"options": {"emulate_precision_casts": False}},
            {"emulate_precision_casts": False},
        ),
        ("tensorwise", {}, {}),
    ],
)
def test_inductor_keeps_every_cast_for_rowwise_scales(monkeypatch, recipe, options, expected):
    seen = []

    def compile_fx(graph, inputs, config_patches, **_):
        seen.append(config_patches)
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    pretend_card(monkeypatch, "H100")
    torch.compiler.reset()
    backend = CudaFp8Backend(recipe=recipe)
    with no_gpu():
        backend.compile(mlp(16), **options)(torch.ones(16))
    assert seen == [expected]
