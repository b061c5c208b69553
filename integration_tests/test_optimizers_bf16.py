"""Every optimizer of torch and of the usual libraries, on bf16 weights and on fp32 ones."""

import ctypes
import functools
import importlib
import importlib.util
import inspect
import operator
import sys
import types

import pytest
import torch
from torch import nn, optim

import halfstep

partial = functools.partial
TORCHS = [
    name
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]
TIMMS = (
    *("AdaBelief", "Adafactor", "AdafactorBigVision", "AdamP", "Adan", "Adopt", "Lamb"),
    *(
        "kron.Kron",
        "LaProp",
        "Lars",
        "Lion",
        "MADGRAD",
        "Mars",
        "Muon",
        "NAdamW",
        "NvNovoGrad",
        "RMSpropTF",
        "SGDP",
    ),
)
NAMES = [
    *(f"torch.optim.{name}" for name in TORCHS),
    *(f"timm.optim.{name}" for name in TIMMS),
    *(f"torchao.optim.{name}" for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8")),
    *(
        f"bitsandbytes.optim.{name}"
        for name in ("AdamW8bit", "AdamW32bit", "Lion8bit", "AdEMAMix8bit")
    ),
    "transformers.optimization.Adafactor",
    "schedulefree.AdamWScheduleFree",
]
OPTIONS = {
    "transformers.optimization.Adafactor": {"relative_step": False, "scale_parameter": False},
    "timm.optim.kron.Kron": {"deterministic": True, "memory_save_mode": "one_diag"},
    "timm.optim.Lars": {"momentum": 0.9},
}


def imported(name):
    module, _, member = name.rpartition(".")
    if (spec := importlib.util.find_spec(module.partition(".")[0])) is None:
        pytest.skip(f"needs {module}")
    if spec.name == "timm" and "timm" not in sys.modules:
        return operator.attrgetter(name.removeprefix("timm.optim."))(
            _timm(*spec.submodule_search_locations)
        )
    return getattr(importlib.import_module(module), member)


@functools.cache
def _timm(path):
    """Without its models, which need torchvision."""
    package, models = types.ModuleType("timm"), types.ModuleType("timm.models")
    package.__path__, models.group_parameters = [path], None
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "timm", package)
        patch.setitem(sys.modules, "timm.models", models)
        return importlib.import_module("timm.optim")


def moved(make, weights, steps=24):
    """Small gradients, which an epsilon of bf16's size would drown."""
    generator = torch.Generator().manual_seed(0)
    start = (1 + torch.rand(128, 128, generator=generator)).bfloat16().float()
    slope = torch.randn(128, 128, generator=generator)
    model = nn.ParameterList([start.clone()])
    rt = halfstep.Runtime("cpu-bf16", weights=weights)
    model, optimizer = rt.prepare(model, make(model.parameters()))
    optimizer.train()
    with torch.compiler.set_stance("force_eager"):
        for _ in range(steps):
            gradient = 1e-3 * (slope + 0.3 * torch.randn(128, 128, generator=generator))
            rt.backward((model[0].float() * gradient.bfloat16()).sum())
            optimizer.step()
            optimizer.zero_grad()
    assert model[0].dtype is {"bf16": torch.bfloat16, "fp32": torch.float32}[weights]
    return (model[0].detach().float() - start).flatten()


def require_fp32s_move(make):
    """At a rate that makes each update a fraction of bf16's step."""
    rate = 1e-3
    rate *= 0.02 / moved(partial(make, lr=rate), "fp32").std().item()
    ours, theirs = (moved(partial(make, lr=rate), weights) for weights in ("bf16", "fp32"))
    assert (ours @ theirs / (theirs @ theirs)).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", NAMES)
def test_it_moves_the_weights_as_in_fp32(name):
    require_fp32s_move(partial(imported(name), **OPTIONS.get(name, {})))


def test_an_epsilon_is_fp32s_in_torchs_code_for_lists_too():
    require_fp32s_move(partial(optim.Adafactor, foreach=True))


class ByRule(optim.Optimizer):
    def __init__(self, parameters, lr, rule):
        super().__init__(parameters, {"lr": lr})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.rule(parameter, self.param_groups[0]["lr"])


def with_the_dtypes_epsilon(p, lr):
    p.sub_(lr * p.grad / (p.grad.abs() + torch.finfo(p.dtype).eps))


def by_assignment(p, lr):
    p.data = (p.float() - lr * p.grad.float()).to(p.dtype)


def by_address(p, lr):
    ctypes.memset(p.data_ptr(), 0, 2)


def out_of_sight(p, lr):
    ctypes.memset(p.untyped_storage().data_ptr(), 0, 2)


@pytest.mark.parametrize("rule", [with_the_dtypes_epsilon, by_assignment])
def test_habits_of_other_optimizers(rule):
    require_fp32s_move(partial(ByRule, rule=rule))


@pytest.mark.parametrize("rule", [by_address, out_of_sight])
def test_kernels_of_its_own_are_refused(rule):
    with pytest.raises(halfstep.HalfstepError, match="weights='keep'"):
        moved(partial(ByRule, lr=1, rule=rule), "bf16", steps=1)


def frequent_rows_get_their_whole_gradient(kind=optim.SGD, accumulate=1):
    ids = torch.cat([torch.zeros(2048 // accumulate, dtype=torch.long), torch.tensor([1])])
    tables = [nn.Embedding.from_pretrained(torch.zeros(4, 256), False, sparse=True) for _ in "ab"]
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", accumulate=accumulate)
    model, optimizer = rt.prepare(tables[0], kind(tables[0].parameters(), lr=0.1))
    for _ in range(accumulate):
        rt.backward(model(ids).sum())
        optimizer.step()
        (tables[1](ids).sum() / accumulate).backward()
    kind(tables[1].parameters(), lr=0.1).step()
    torch.testing.assert_close(*(t.weight.float().mean(1) for t in tables), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("kind", "accumulate"), [(optim.SGD, 1), (optim.SGD, 512), (optim.SparseAdam, 2)]
)
def test_a_sparse_embeddings_frequent_rows(kind, accumulate):
    frequent_rows_get_their_whole_gradient(kind, accumulate)
