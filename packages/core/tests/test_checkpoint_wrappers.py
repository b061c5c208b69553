"""Checkpoints of tensor subclasses that flatten to inner tensors and a context."""

import json
import sys

import pytest
import torch
from checkpoint_helpers import assert_same, reseal
from torch import nn

import halfstep
from halfstep import CheckpointError

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """Stands for `codes * scale`. Like some real ones, its `to` shares what is inside."""

    def __new__(cls, codes, scale, context=("rounded", 8)):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale, context=("rounded", 8)):
        self.codes, self.scale, self.context = codes, scale, context

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.context

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["codes"], inner["scale"], context)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (aten.detach.default, aten._to_copy.default):
            return Scaled(args[0].codes, args[0].scale, args[0].context)
        if func is aten.copy_.default:
            args[0].codes.copy_(args[1].codes)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        raise NotImplementedError(func)


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        raise NotImplementedError(func)


def scaled(values):
    scale = values.abs().max() / 127
    return Scaled((values / scale).round().to(torch.int8), scale)


def parts(value):
    if isinstance(value, Scaled):
        return [parts(value.codes), parts(value.scale), value.context]
    return value.detach().clone()


class ScaledMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.1)})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", scaled(p.grad))
                momentum.copy_(scaled(momentum.codes * momentum.scale * 0.9 + p.grad))
                p.sub_(group["lr"] * momentum.codes * momentum.scale)


class Job:
    def __init__(self, seed=0, frozen=scaled, **options):
        self.rt = halfstep.Runtime("cpu-bf16", **options)
        self.rt.seed(seed)
        model = nn.Linear(4, 3)
        # Strides that a load copies into, which would unwrap the state.
        model.weight = nn.Parameter(torch.randn(4, 3).t())
        optimizer = ScaledMomentum(model.parameters())
        model.frozen = model.tied = nn.Parameter(frozen(torch.randn(5)), requires_grad=False)
        self.model, self.optimizer = self.rt.prepare(model, optimizer)

    def train(self, steps):
        for _ in range(steps):
            self.rt.backward(self.model(torch.randn(2, 4)).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        momenta = [entry["momentum"] for entry in self.optimizer.state.values()]
        return [parts(each) for each in [*self.model.state_dict().values(), *momenta]]


@pytest.mark.parametrize("background", [False, True])
def test_wrapped_state_and_weights_resume_bit_for_bit(tmp_path, background):
    expected = Job().train(5).state()
    saver = Job().train(2)
    saver.rt.save(tmp_path, background=background)
    assert_same(saver.train(3).state(), expected)
    saver.rt.close()
    resumed = Job(seed=1)
    resumed.rt.load(tmp_path)
    assert_same(resumed.train(3).state(), expected)


def test_a_wrapper_inside_a_wrapper_comes_back(tmp_path):
    nested = Scaled(scaled(torch.randn(6)), torch.tensor(2.0), {"shape": torch.Size([6])})
    rt = halfstep.Runtime("cpu-bf16")
    rt.save(tmp_path, extra={"nested": nested})
    assert_same(parts(rt.load(tmp_path)["nested"]), parts(nested))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda node: node.update({"class": "this.Scaled"}), "this.Scaled.*Import it before"),
        (lambda node: node.update({"class": "torch.nn.parameter.Parameter"}), "no such class"),
        (lambda node: node["inner"].pop("scale"), "does not fit that class.*KeyError"),
        (lambda node: node["inner"].update(more=node["inner"]["scale"]), "'more'.* became"),
        (lambda node: node.update(shape=[4, 3]), "does not fit that class.* became"),
        (lambda node: node.update(dtype="float64"), "does not fit that class.* became"),
        (lambda node: node.pop("context"), "breaks the format"),
    ],
)
def test_state_that_fits_no_imported_class_changes_nothing(tmp_path, edit, message):
    folder = Job().train(2).rt.save(tmp_path)
    document = json.loads((folder / "rank-0.json").read_text())
    edit(document["shared"]["optimizers"][0]["state"]["state"]["items"][0][1]["momentum"])
    (folder / "rank-0.json").write_text(json.dumps(document))
    reseal(folder)
    job = Job(seed=1).train(1)
    before = job.state()
    with pytest.raises(CheckpointError, match=message):
        job.rt.load(tmp_path)
    assert_same(job.state(), before)
    assert "this" not in sys.modules


def test_a_wrapped_weight_does_not_load_into_a_plain_one(tmp_path):
    Job().rt.save(tmp_path)
    with pytest.raises(CheckpointError, match=r"Classes differ: frozen is a \S*Scaled there"):
        Job(frozen=torch.clone).rt.load(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.Tensor._make_wrapper_subclass(Opaque, [2]),
        lambda: Scaled(torch.ones(2), torch.ones(()), object()),
    ],
    ids=["no protocol", "code in the context"],
)
def test_a_subclass_that_needs_pickle_is_refused(tmp_path, make):
    with pytest.raises(CheckpointError, match=r"extra\['odd'\]: a (Opaque|Scaled) .*need pickle"):
        halfstep.Runtime("cpu-bf16").save(tmp_path, extra={"odd": make()})


def test_export_refuses_a_wrapped_weight(tmp_path):
    job = Job()
    with pytest.raises(CheckpointError, match="frozen: a Scaled would need pickle"):
        job.rt.export(job.model, tmp_path / "model.safetensors")


def test_wrappers_that_share_a_part_share_it_again(tmp_path):
    codes = torch.arange(6)
    first, second = (Scaled(codes, torch.tensor(scale)) for scale in (1.0, 2.0))
    rt = halfstep.Runtime("cpu-bf16")
    loaded = rt.load(rt.save(tmp_path, extra=[first, second, first]))
    assert loaded[0] is loaded[2] and loaded[0].codes is loaded[1].codes
    assert_same(parts(loaded[1]), parts(second))
