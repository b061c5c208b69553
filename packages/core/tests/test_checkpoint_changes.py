"""A save changes nothing in the run, and a load repeats or reports what the run changed."""

import contextlib

import pytest
import torch
from checkpoint_helpers import Tally, assert_same
from torch import nn

import halfstep
from halfstep import CheckpointError

pytestmark = pytest.mark.filterwarnings("error:This job is set otherwise")


class Run:
    """Its first layer starts frozen, and outside the optimizer if `grouped`."""

    def __init__(self, seed=0, grouped=False, frozen=True, dtype=torch.float32, accumulate=2):
        self.rt = halfstep.Runtime("cpu-bf16", accumulate=accumulate)
        self.rt.seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
        model[0].requires_grad_(not frozen).to(dtype)
        self.gain = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*model[grouped:].parameters(), self.gain], 0.1)
        self.model, self.optimizer = self.rt.prepare(model, optimizer)

    def train(self, steps):
        for _ in range(steps):
            self.rt.backward((self.model(torch.randn(4, 3)) * self.gain).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return dict(self.model.state_dict(), gain=self.gain.detach())


def unfreeze(run):
    run.model[0].requires_grad_(True)


def add_group(run):
    unfreeze(run)
    run.optimizer.add_param_group({"params": list(run.model[0].parameters()), "lr": 0.5})


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (unfreeze, {}),
        (unfreeze, {"dtype": torch.bfloat16}),
        (add_group, {"grouped": True}),
        (lambda run: run.model[3].requires_grad_(False), {}),
        (lambda run: run.gain.requires_grad_(False), {}),
        (lambda run: run.model[1:3].eval(), {}),
        (lambda run: setattr(run.rt, "accumulate", 4), {}),
    ],
)
def test_a_change_on_the_way_outlasts_two_resumes(tmp_path, change, options):
    run = Run(**options).train(2)
    change(run)
    run.train(3).rt.save(tmp_path)
    expected = run.train(7).weights()
    for seed, steps in (1, 2), (2, 5):
        resumed = Run(seed, **options)
        resumed.rt.load(tmp_path)
        resumed.train(steps).rt.save(tmp_path)
    assert_same(resumed.weights(), expected)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda run: None, {"frozen": False}, "0.weight.requires_grad is False there and True"),
        (lambda run: setattr(run.model[2], "p", 0.1), {}, "2.p is 0.1 there and 0.5 here"),
        (lambda run: setattr(run.rt, "accumulate", 4), {"accumulate": 3}, "accumulate is 4 there"),
    ],
)
def test_any_other_difference_stays_and_warns(tmp_path, change, options, message):
    run, resumed = Run().train(2), Run(1, **options)
    change(run)
    with pytest.warns(UserWarning, match=message):
        resumed.rt.load(run.rt.save(tmp_path))
    assert resumed.model[0].weight.requires_grad == ("frozen" in options)
    assert (resumed.model[2].p, resumed.rt.accumulate) == (0.5, options.get("accumulate", 2))


@pytest.mark.parametrize("training", [False, True])
def test_the_models_own_mode_is_left_to_the_loop(tmp_path, training, caplog):
    run, resumed = Run(), Run(1)
    run.model.train(not training)
    resumed.model.train(training)
    resumed.rt.load(run.rt.save(tmp_path))
    assert {layer.training for layer in resumed.rt.unwrap(resumed.model).modules()} == {training}
    assert ("was in eval mode" in caplog.text) == training


def test_a_failed_load_takes_the_repeated_changes_back(tmp_path):
    run, other = Run(grouped=True), Run(1, grouped=True)
    add_group(run)
    other.rt.register("late", Tally())
    with pytest.raises(CheckpointError, match="late"):
        other.rt.load(run.rt.save(tmp_path))
    assert len(other.optimizer.param_groups) == 1 and not other.model[0].weight.requires_grad


class Observed(nn.Linear):
    """Resizes a buffer in place and in its own loading, as quantization observers do."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen.resize_(len(self.seen) + 1)[-1] = x.detach().sum()
        return super().forward(x)

    def state_dict(self, *args, **kwargs):
        torch.rand(())
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen.resize_(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


def failed_save(rt, model, folder):
    with pytest.raises(CheckpointError):
        rt.save(folder, extra=object())


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda rt, model, folder: rt.save(folder),
        lambda rt, model, folder: rt.save(folder, background=True),
        lambda rt, model, folder: rt.export(model, folder / "model.safetensors"),
        lambda rt, model, folder: rt.load(rt.save(folder)),
        failed_save,
    ],
    ids=["save", "background", "export", "save and load", "failed save"],
)
def test_the_run_goes_on_as_if_nothing_had_been_written(tmp_path, interrupt):
    def train(interrupt):
        rt = halfstep.Runtime("cpu-bf16", accumulate=2)
        rt.seed(0)
        model = nn.Sequential(nn.Embedding(9, 3, sparse=True), Observed())
        model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
        for step in range(6):
            rt.backward(model(torch.randint(9, [step + 1])).square().mean())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            interrupt(rt, model, tmp_path)
        rt.close()
        return model.state_dict()

    assert_same(train(interrupt), train(lambda *_: None))


def test_a_buffer_that_its_layer_resizes_resumes(tmp_path):
    saver, loader = halfstep.Runtime("cpu-bf16"), halfstep.Runtime("cpu-bf16")
    saved, fresh = saver.prepare(Observed()), loader.prepare(Observed())
    saved(torch.ones(3))
    loader.load(saver.save(tmp_path))
    assert fresh.seen.tolist() == [0, 3]


def test_a_save_in_inference_mode_leaves_weights_that_train(tmp_path):
    def train(context):
        run = Run(dtype=torch.bfloat16).train(2)
        unfreeze(run)
        with context:
            run.rt.save(tmp_path)
        return run.train(2).weights()

    assert_same(train(torch.inference_mode()), train(contextlib.nullcontext()))
