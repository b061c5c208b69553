import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planted_faults import Excursion, GradientExcursion, Times, batch, network, regression
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep


class Job:
    def __init__(self, module, precision="fp16", **options):
        self.module = module
        self.rt = halfstep.Runtime("cpu-bf16", precision=precision, **options)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
        self.model, self.optimizer = self.rt.prepare(module, optimizer)
        self.steps = 0

    def train(self, run=regression, steps=100):
        for _ in range(steps):
            self.steps += 1
            self.rt.backward(run(self.model))
            self.optimizer.step()
            self.optimizer.zero_grad()

    def diverge(self, run=regression):
        with pytest.raises(halfstep.DivergenceError) as caught:
            self.train(run)
        return caught.value


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def address(error):
    return error.module, error.phase


def nan_loss(model):
    return regression(model) * torch.nan


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_forward_overflow_has_a_whole_address():
    job = Job(network(Times(2e5)))
    weights = copy.deepcopy(job.module.state_dict())
    error = job.diverge()
    assert address(error) == ("body.middle", "forward")
    assert (error.dtype, error.rank, job.steps) == (torch.float16, 0, 20)
    assert 3e4 < error.magnitude <= 65504
    assert error.scales == (65536,) * 8  # a lower scale cannot mend a forward
    assert "keep_fp32=['body.middle']" in str(error)
    torch.testing.assert_close(job.module.state_dict(), weights, rtol=0, atol=0)
    assert hooks(job.module) == 0
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


@pytest.mark.parametrize("fault, phase", [(Excursion, "forward"), (GradientExcursion, "backward")])
def test_the_advice_works(fault, phase):
    error = Job(network(fault())).diverge()
    assert address(error) == ("body.middle", phase)
    mended = Job(network(fault()), keep_fp32=[error.module])
    mended.train(steps=5)
    assert not mended.optimizer.step_was_skipped


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_nan_in_the_data(precision):
    inputs = batch()[0]
    inputs[0, 0] = torch.nan
    error = Job(network(), precision).diverge(lambda model: model(inputs).mean())
    assert address(error) == ("", "input")
    assert "input batch" in str(error)


@pytest.mark.parametrize("scaler", [None, {"init_scale": 2.0**60}, {"backoff_factor": 0.99}])
def test_a_nan_loss_raises_after_20_skips_at_any_scale(scaler):
    job = Job(network(), scaler=scaler)
    assert address(job.diverge(nan_loss)) == (None, "loss")
    assert job.steps == 20


def test_the_root_of_zero_is_found_in_backward():
    error = Job(network(Function(lambda x: (x * 0).sqrt())), "bf16").diverge()
    assert address(error) == ("body.middle", "backward")
    assert "SqrtBackward" in str(error)


def test_a_backward_fault_in_the_loss_has_no_module():
    error = Job(network(), "bf16").diverge(lambda model: (regression(model) * 0).sqrt())
    assert address(error) == (None, "backward")


def test_a_fault_after_backward_says_so():
    job = Job(network(), "bf16")
    job.module.head.weight.register_hook(lambda gradient: gradient * torch.nan)
    error = job.diverge()
    assert address(error) == (None, None)
    assert "gradient hook" in str(error)


def test_code_between_children_belongs_to_their_parent():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.b(input=self.a(x) * 1e3 * 1e3)

    assert address(Job(network(Block())).diverge()) == ("body.middle", "forward")


def test_a_nan_weight_is_named():
    model = network()
    model.body.last.weight.data[0, 0] = torch.nan
    error = Job(model, "bf16").diverge()
    assert address(error) == ("body.last", "forward")
    assert "'weight' is itself not finite" in str(error)


def test_an_overflow_towards_minus_infinity_is_no_mask():
    model = network(Function(lambda x: x.abs() * -1e3 * 1e3))
    assert address(Job(model).diverge()) == ("body.middle", "forward")


class Masked(nn.Module):
    """Attention with -inf masks made by modules, and then `fault`."""

    def __init__(self, fault, hide_all=False):
        super().__init__()
        hidden = torch.ones(32, 32, dtype=torch.bool).triu(0 if hide_all else 1)
        self.project = nn.Linear(16, 16)
        self.bias = Function(lambda x: x.new_zeros(32, 32).masked_fill(hidden, -torch.inf))
        self.mask = Function(lambda scores: scores.masked_fill(hidden, -torch.inf))
        self.softmax = nn.Softmax(-1)
        self.fault = fault
        self.out = nn.Linear(16, 4)

    def forward(self, x):
        x = self.project(x)
        return self.out(self.fault(self.softmax(self.mask(x @ x.T) + self.bias(x)) @ x))


@pytest.mark.parametrize(
    "fault, run, expected",
    [
        (Excursion(), regression, ("fault", "forward")),
        (GradientExcursion(), regression, ("fault", "backward")),
        (nn.Identity(), nan_loss, (None, "loss")),
    ],
)
def test_masks_are_not_blamed(fault, run, expected):
    assert address(Job(Masked(fault)).diverge(run)) == expected


def test_a_wholly_masked_row_is_blamed_on_the_softmax():
    error = Job(Masked(nn.Identity(), hide_all=True)).diverge()
    assert address(error) == ("softmax", "forward")
    assert "whole row" in str(error)


def test_masked_logits_are_not_blamed_for_the_loss():
    model = nn.Sequential(network(), Function(lambda x: x.masked_fill(x < 0, -torch.inf)))
    assert address(Job(model).diverge(lambda model: model(batch()[0]).std())) == (None, "loss")


def test_an_infinity_that_the_model_clamps_is_not_blamed():
    clamped = nn.Sequential(Excursion(), Function(lambda x: x.clamp(-1, 1)))
    model = network(nn.Sequential(clamped, Excursion()))
    assert address(Job(model).diverge()) == ("body.middle.1", "forward")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fault, phase", [(Excursion, "forward"), (GradientExcursion, "backward")])
def test_under_activation_checkpointing(fault, phase, reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    model = network(Recomputed(nn.Linear(16, 16), fault(), nn.ReLU(inplace=True)))
    assert address(Job(model).diverge()) == ("body.middle.1", phase)


def test_windows_count_as_one_skip():
    job = Job(network(Excursion()), accumulate=3)
    assert address(job.diverge()) == ("body.middle", "forward")
    assert job.steps == 60


def test_a_healthy_optimizer_does_not_hide_a_sick_one():
    job = Job(network(Excursion()), "fp16")
    other = network()
    other, optimizer = job.rt.prepare(other, torch.optim.SGD(other.parameters(), lr=0.01))
    with pytest.raises(halfstep.DivergenceError, match=r"body\.middle"):
        for _ in range(30):
            job.rt.backward(regression(job.model))
            job.rt.backward(regression(other))
            for each in (optimizer, job.optimizer):
                each.step()
                each.zero_grad()


def test_one_forward_may_feed_several_losses():
    job = Job(nn.ModuleList([network(), network(Excursion())]))

    def run(model):
        healthy, sick = regression(model[0]), regression(model[1])
        job.rt.backward(healthy)
        return sick

    with job.rt.autocast():
        assert address(job.diverge(run)) == ("1.body.middle", "forward")


def test_back_offs_never_raise_and_leave_no_hooks():
    job = Job(network(), scaler={"init_scale": 2.0**60})
    job.train(steps=15)
    assert hooks(job.module) == 0
    job.train(steps=45)
    assert not job.optimizer.step_was_skipped
    assert hooks(job.module) == 0


@settings(max_examples=5)
@given(st.lists(st.integers(0, 19), min_size=1, max_size=3))
def test_runs_of_fewer_than_20_bad_batches_only_skip(runs):
    job = Job(network(), "bf16")
    for length in runs:
        job.train(nan_loss, length)
        job.train(steps=1)
        assert not job.optimizer.step_was_skipped
        assert hooks(job.module) == 0


def test_copies_of_a_watched_model_are_not_watched():
    job = Job(network(), "bf16")
    job.train(nan_loss, 17)
    assert hooks(job.module) > 0
    assert hooks(copy.deepcopy(job.module)) == 0
    assert hooks(job.rt.unwrap(copy.deepcopy(job.model))) == 0
    assert torch.equal(regression(pickle.loads(pickle.dumps(job.module))), regression(network()))
    assert address(job.diverge(nan_loss)) == (None, "loss")


def test_spoiled_running_statistics_are_mentioned():
    error = Job(network(nn.Sequential(Excursion(), nn.BatchNorm1d(16)))).diverge()
    assert "body.middle.1.running_var" in str(error)


def test_names_cannot_drive_the_terminal():
    model = network()
    model.add_module("\x1b[2J", Excursion())
    error = Job(model).diverge()
    assert error.module == "\x1b[2J"
    assert "\x1b" not in str(error)


def test_a_compiled_model_is_watched_eagerly():
    error = Job(network(Excursion()), compile={"backend": "eager"}).diverge()
    assert address(error) == ("body.middle", "forward")
    assert "ran eagerly" in str(error)


def test_a_fault_that_only_compiled_code_has_is_pointed_out():
    def miscompile(graph, example_inputs):
        return lambda *args: [output * torch.nan for output in graph(*args)]

    torch.compiler.reset()
    with pytest.warns(UserWarning, match="compile=False"):
        Job(network(), "bf16", compile={"backend": miscompile}).train(steps=17)


def test_an_overflow_that_a_module_widens_still_suggests_keep_fp32():
    error = Job(network(Function(lambda x: (x * 3e4 * 3e4).float()))).diverge()
    assert error.dtype is torch.float32
    assert "keep_fp32=['body.middle']" in str(error)
