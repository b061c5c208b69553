"""What `graphs=True` must do. Each check takes a function that makes a backend."""

import copy
import random
import tempfile

import numpy
import pytest
import torch
from torch import nn

import halfstep

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 8)
        )
        self.tied, self.side, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.again = nn.Linear(8, 8)
        self.again.weight, self.gain = self.tied.weight, 1.0

    def forward(self, x, shift=0.0):
        y = self.again(self.tied(self.body(x))) * self.gain + shift
        return {"loss": y.float().square().mean(), "y": y, "side": self.side(x), "top": y.argmax(1)}


class Job:
    def __init__(self, make, model=None, precision="fp32", **options):
        self.rt, model = halfstep.Runtime(make(precision), **options), model or Net()
        self.module, self.calls = model, []
        model.register_forward_pre_hook(lambda *_: self.calls.append(None))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
        self.model, self.optimizer = self.rt.prepare(model, optimizer)
        self.rt.seed(1)

    def batch(self, rows, seed=0):
        values = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
        return values.to(self.rt.device)

    def step(self, loss):
        self.rt.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, sizes, first=0):
        for seed, rows in enumerate(sizes, first):
            self.step(self.model(self.batch(rows, seed))["loss"])
        return self

    def state(self):
        return {name: value.cpu().float() for name, value in self.model.state_dict().items()}


def assert_as_without_graphs(make, program, model=Net, graphs=True, tolerance=1e-5, **options):
    job = Job(make, model(), graphs=graphs, **options)
    ours = program(job), job.state()
    usual = Job(make, model(), **options)
    plain = program(usual), usual.state()
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance, check_device=False)
    return job


@check
def accumulation_dropout_and_statistics_stay_right(make):
    for options in (
        {},
        {"precision": "bf16", "weights": "bf16"},
        {"precision": "fp16", "scaler": {"init_scale": 2.0**20}, "keep_fp32": "tied"},
    ):

        def program(job):
            job.train([4, 6, 4, 4, 6, 6])
            job.calls.clear()
            job.train([6, 4] * 6)

        job = assert_as_without_graphs(make, program, lambda: Net(0.3), accumulate=3, **options)
        assert job.calls == []
        assert job.optimizer.updates


@check
def other_shapes_run_as_usual(make):
    def program(job):
        job.train([4, 5, 6, 7]).calls.clear()
        job.train([7, 4, 6, 5, 4])

    assert len(assert_as_without_graphs(make, program, graphs=2).calls) == 2


@check
def kept_outputs_and_gradients_survive_evaluation_and_later_steps(make):
    def program(job):
        kept = []
        for seed, rows in enumerate([4, 6, 4, 4]):
            kept.append(outputs := job.model(job.batch(rows, seed)))
            with torch.no_grad():
                kept.append(job.model.eval()(job.batch(rows, 9)))
            job.model.train()
            job.rt.backward(outputs["loss"])
            kept.append(job.module.tied.weight.grad)
            job.optimizer.step(), job.optimizer.zero_grad()
        return kept

    assert_as_without_graphs(make, program)


@check
def any_output_and_input_may_have_a_gradient(make):
    def program(job):
        gradients = []
        for seed, names in enumerate([["loss"], ["side"], ["loss", "y"], ["loss"]]):
            outputs = job.model(x := job.batch(4, seed).requires_grad_())
            job.step(sum(outputs[name].sin().sum() for name in names))
            gradients.append(x.grad)
        return gradients

    assert_as_without_graphs(make, program)


@check
def forwards_may_pile_up_or_be_dropped(make):
    def program(job):
        for seed in range(3):
            losses = [job.model(job.batch(rows, seed + rows))["loss"] for rows in (4, 4, 6)]
            job.step(losses[0] - 0.5 * losses[1] + losses[2])
            job.model(job.batch(4))
        job.module.body[1].track_running_stats = False
        job.step(job.rt.checkpoint(job.model, job.batch(4))["loss"])

    assert_as_without_graphs(make, program)


@check
def a_change_to_the_model_or_an_argument_is_followed(make):
    def program(job):
        module = job.module
        for change in (
            lambda: setattr(module, "gain", 2.0),
            lambda: setattr(module.body[3], "p", 0.5),
            lambda: module.body[1].eval(),
            lambda: module.body[0].requires_grad_(False),
            lambda: setattr(module.tied.bias, "data", module.tied.bias.data + 1),
            lambda: module.tied.register_forward_hook(lambda *given: given[2] * 2),
        ):
            job.train([4, 4])
            change()
        for shift in 1.0, 2.0, 1.0:
            job.step(job.model(job.batch(4), shift=shift)["loss"])

    assert_as_without_graphs(make, program, graphs=20)


@check
def a_resumed_run_equals_the_unbroken_one(make):
    def job():
        return Job(make, Net(0.3), "bf16", weights="bf16", accumulate=2, graphs=True)

    with tempfile.TemporaryDirectory() as folder:
        whole = job().train([4, 6, 4])
        whole.rt.save(folder)
        expected = whole.train([6, 4, 4, 6, 4], 3).state()
        for resumed in job(), whole:
            resumed.rt.load(folder)
            found = resumed.train([6, 4, 4, 6, 4], 3).state()
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@check
def a_nan_is_skipped_and_then_traced_to_its_layer(make):
    job = Job(make, graphs=True).train([4])
    job.module.body[4].weight.data.fill_(torch.nan)
    with pytest.raises(halfstep.DivergenceError, match=r"body\.4"):
        job.train([4] * 30)


class Odd(nn.Linear):
    def __init__(self, act):
        super().__init__(8, 8)
        self.act, self.count, self.seen, self.rng = act, 0, [], numpy.random.default_rng(0)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.act(self, x, super().forward(x))


@check
def what_a_replay_would_get_wrong_is_refused_with_its_cause(make):
    outside = torch.ones(8, device=make("fp32").device, requires_grad=True)
    for cause, act in {
        r"\.py:\d+.*read a value on the host": lambda m, x, y: y * y.sum().item(),
        "indexing by a mask": lambda m, x, y: y[y > 0],
        "random numbers on the host": lambda m, x, y: y * (1 + random.random()),
        "on the host, and each replay": lambda m, x, y: y * float(torch.rand(())),
        "it draws random numbers": lambda m, x, y: y * numpy.random.rand(),
        r"changes model\.rng": lambda m, x, y: y * m.rng.random(),
        r"changes model\.count": lambda m, x, y: setattr(m, "count", m.count + 1) or y,
        r"changes model\.seen": lambda m, x, y: m.seen.append(1) or y,
        r"changes model\.total": lambda m, x, y: setattr(m, "total", m.total + 1) or y,
        "changes a parameter": lambda m, x, y: (m.bias.data.mul_(0.5), y)[1],
        "or an input in place": lambda m, x, y: x.mul_(2) * m.bias,
        "neither an input nor one of its parameters": lambda m, x, y: y * outside,
        "returns a Random": lambda m, x, y: (y, random.Random()),
    }.items():
        job = Job(make, Odd(act), graphs=True)
        with pytest.raises(halfstep.HalfstepError, match=f"cannot record Odd: .*{cause}"):
            job.model(job.batch(4))
    with pytest.raises(halfstep.HalfstepError, match="cannot record RNN"):
        (job := Job(make, nn.RNN(8, 8), graphs=True)).model(job.batch(4))
    with pytest.raises(halfstep.HalfstepError, match=r"kwargs\['shift'\] is a tensor .* CPU"):
        (job := Job(make, graphs=True)).model(job.batch(4), shift=torch.tensor(1.0))
    assert job.train([4, 4]).optimizer.updates == 2


@check
def a_backward_that_the_recording_cannot_serve_is_refused(make):
    job = Job(make, graphs=True)
    loss = job.model(job.batch(4))["loss"]
    job.rt.backward(loss, retain_graph=True)
    with pytest.raises(halfstep.HalfstepError, match="one backward"):
        job.rt.backward(loss)
    loss = job.model(x := job.batch(4).requires_grad_())["loss"]
    with pytest.raises(halfstep.HalfstepError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)
    with torch.no_grad():
        job.module.tied.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        job.rt.backward(loss)


@check
def a_copy_and_a_released_model_run_on_their_own(make):
    job = Job(make, graphs=True).train([4])
    twin, batch = copy.deepcopy(job.model), job.batch(4)
    expected = job.model(batch)["loss"]
    job.rt.release(job.model, job.optimizer)
    for model in twin, job.model:
        torch.testing.assert_close(model(batch)["loss"], expected)


def language_models(job):
    import small_transformers as small

    losses = []
    for seed, length in enumerate([7, 9, 7, 9, 7, 7]):
        tokens = small.tokens(2, seed, length).to(job.rt.device)
        mask = torch.ones_like(tokens)
        mask[0, -2:].zero_()
        padding = {"attention_mask": mask} if length == 9 else {}
        job.calls.clear()
        job.step(loss := job.model(input_ids=tokens, labels=tokens, **padding).loss)
        losses.append(loss.detach())
    return losses


@check
def transformers_and_lora_replay_with_the_other_options(make):
    pytest.importorskip("transformers")
    import small_transformers as small

    for options in {}, {"fuse_loss": True, "accumulate": 2}:
        job = assert_as_without_graphs(
            make, language_models, small.llama, tolerance=1e-4, **options
        )
        assert job.calls == []
    pytest.importorskip("peft")
    lora = lambda: small.with_lora(small.llama(), lora_dropout=0.2)  # noqa: E731
    assert_as_without_graphs(make, language_models, lora, tolerance=1e-4, fuse_loss=True)


@check
def blocks_are_compiled_for_what_they_meet_on_record(make):
    pytest.importorskip("transformers")
    import small_transformers as small

    recorded = []

    def compiler(graph, inputs):
        assert not torch.cuda.is_current_stream_capturing()
        return lambda *args: (
            recorded.append(torch.cuda.is_current_stream_capturing()) or graph(*args)
        )

    torch.compiler.reset()
    options = {"compile": {"blocks": True, "backend": compiler}, "tolerance": 1e-4}
    assert_as_without_graphs(make, language_models, small.llama, **options)
    assert sum(recorded) == 4  # two blocks, for two shapes
    torch.compiler.reset()
