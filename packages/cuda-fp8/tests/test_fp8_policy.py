"""Which layers convert, and what the report says of the others."""

import copy
import gc
import weakref

import pytest
import torch
from fp8_helpers import assert_fp8_close, backends_for, mlp, run
from torch import nn
from torch.nn.utils import prune

import halfstep
from halfstep_cuda_fp8 import CudaFp8Backend


@pytest.fixture(params=["tensorwise", "current"])
def make(request):
    with backends_for(request.param) as make:
        yield make


def report_of(backend, model, **keywords):
    report = backend.report(backend.place(model, **keywords))
    changed = [name for name, layer in model.named_modules() if "_kernel" in vars(layer)]
    assert report.converted == changed
    return report


def test_a_narrow_layer_does_not_stop_the_later_ones(make):
    model = nn.Sequential(nn.Linear(10, 32), nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 16)))
    assert str(report_of(make(), model)).splitlines() == [
        "0    kept: 10 -> 32 is not in multiples of 16",
        "1    converted",
        "2.0  converted",
    ]


@pytest.mark.parametrize(("recipe", "converted"), [("mxfp8", ["1", "2"]), ("block", ["2"])])
def test_block_recipes_need_wider_multiples(recipe, converted):
    model = nn.Sequential(nn.Linear(48, 32), nn.Linear(32, 128), nn.Linear(128, 128))
    with backends_for(recipe) as make:
        assert report_of(make(), model).converted == converted


def test_by_default_small_layers_and_both_ends_stay():
    backend = halfstep.get_backend("cuda-fp8", emulate=True, device="cpu")
    widths = [512, 512, 512, 256, 512, 512]
    model = nn.Sequential(nn.Embedding(4, 512), *map(nn.Linear, widths, widths[1:]))
    assert report_of(backend, model).layers == {
        "0": "Embedding has no fp8 form",
        "1": "it is the first Linear, and keep_first_last=True",
        "2": None,
        "3": "512 -> 256 is below min_features=512",
        "4": "256 -> 512 is below min_features=512",
        "5": "it is the last Linear, and keep_first_last=True",
    }


def blocks():
    return nn.ModuleDict({"attention": mlp(16), "mlp": mlp(16), "mlp2": nn.Linear(16, 32)})


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({"exclude": "mlp"}, ["attention.0", "attention.2", "mlp2"]),
        ({"exclude": ["*.0", "mlp2"]}, ["attention.2", "mlp.2"]),
        ({"include": "mlp*", "exclude": "mlp.2"}, ["mlp.0", "mlp2"]),
        ({"include": lambda name, layer: layer.out_features > 16}, ["mlp2"]),
        ({"exclude": lambda name, layer: "." in name}, ["mlp2"]),
    ],
)
def test_patterns_and_predicates_choose_layers(make, options, converted):
    assert report_of(make(**options), blocks()).converted == converted


def test_a_pattern_without_a_match_is_logged(make, caplog):
    make(exclude="atention").place(blocks())
    assert "exclude='atention' matches no module" in caplog.text


def test_keep_fp32_covers_children_and_every_name_of_a_shared_layer(make):
    model = blocks()
    model["alias"] = model["mlp2"]
    report = report_of(make(), model, keep_fp32=["mlp", "alias"])
    assert report.kept == dict.fromkeys(["mlp.0", "mlp.2", "mlp2"], "it is in keep_fp32")


class Doubling(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def test_layers_with_behaviour_of_their_own_are_kept_with_the_reason(make):
    patched = nn.Linear(16, 16)
    patched.forward = lambda inputs: inputs
    cases = {
        "Doubling is a subclass": Doubling(16, 16),
        "LazyLinear is a subclass": nn.LazyLinear(16),
        "ParametrizedLinear is": nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        "not just a weight and a bias": prune.identity(nn.Linear(16, 16), "weight"),
        "forward has been replaced": patched,
        "float64": nn.Linear(16, 16).double(),
        "MultiheadAttention has no": nn.MultiheadAttention(16, 2),
    }
    report = report_of(make(), nn.Sequential(*cases.values(), nn.Linear(16, 16)))
    assert report.converted == [str(len(cases))]
    for index, expected in enumerate(cases):
        assert expected in report.kept[str(index)]
    assert "subclass" in report.kept["6.out_proj"]


def test_layernorms_convert_faithfully_or_stay(make):
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.LayerNorm(32, bias=False),
        nn.LayerNorm(32, elementwise_affine=False),
        nn.LayerNorm((3, 32), eps=0.5),
        nn.Linear(32, 32),
    )
    for parameter in plain[2].parameters():
        nn.init.normal_(parameter)
    backend, model, inputs = make(), copy.deepcopy(plain), torch.randn(8, 3, 32)
    report = report_of(backend, model)
    if backend.engine == "torchao":
        assert report.kept == dict.fromkeys("012", "torchao has no LayerNorm")
    else:
        assert report.converted == ["2", "3"]
        assert all("always has a weight and a bias" in report.kept[name] for name in "01")
    assert_fp8_close(run(model, inputs, backend.autocast), run(plain, inputs))


@pytest.mark.parametrize(
    ("switch", "converted"), [("convert_linear", ["0"]), ("convert_layernorm", ["1"])]
)
def test_each_kind_of_conversion_can_be_turned_off(switch, converted):
    with backends_for("current") as make:
        model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))
        report = report_of(make(**{switch: False}), model)
    assert (report.converted, list(report.kept.values())) == (converted, [f"{switch}=False"])


def test_it_is_an_error_if_no_linear_converts(make):
    model = nn.Sequential(nn.LayerNorm(32), mlp(32))
    with pytest.raises(halfstep.HalfstepError, match=r"'1\.0' and 1 more: .* min_features=64"):
        make(min_features=64).place(model)
    assert type(model[0]) is nn.LayerNorm
    with pytest.raises(halfstep.HalfstepError, match="it has no Linear"):
        make().place(nn.ReLU())
    assert "1.0" in report_of(make(min_features=64, require_conversion=False), model).kept


def test_placing_again_applies_the_new_policy(make):
    model = make().place(blocks())
    assert report_of(make(include="mlp2"), model).converted == ["mlp2"]


def test_the_backend_keeps_no_model_alive_and_knows_no_stranger(make):
    backend = make()
    reference = weakref.ref(backend.place(mlp(16)))
    gc.collect(0)
    assert reference() is None
    with pytest.raises(ValueError, match="has not placed"):
        backend.report(mlp(16))


def test_names_cannot_drive_the_terminal(make):
    report = report_of(make(), nn.ModuleDict({"a\x1b[2J": nn.Linear(16, 16)}))
    assert str(report) == r"a\x1b[2J  converted"


@pytest.mark.parametrize(
    "options",
    [
        {"min_features": -1},
        {"min_features": "16"},
        {"exclude": 3},
        {"exclude": nn.Linear},
        {"include": [nn.Linear]},
        {"keep_first_last": "no"},
        {"fallback": 1},
    ],
)
def test_a_wrong_option_is_named(make, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make(**options)


def test_a_subclass_with_its_own_place_still_converts():
    class Own(CudaFp8Backend):
        def place(self, module, keep_fp32=()):
            return super().place(module, keep_fp32)

    assert report_of(Own(emulate=True, device="cpu", min_features=0), mlp(16, 3)).converted == ["2"]
