"""Resuming on one rank: exact where the job is the same, and converted where it is not."""

import copy
import functools
import importlib.util

import pytest
import safetensors.torch
import torch
from checkpoint_helpers import Net, Training, assert_same, check_resume
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import halfstep

OVERFLOWING = {"precision": "fp16", "scaler": {"init_scale": 2.0**19, "growth_interval": 2}}


@pytest.mark.parametrize("between", [False, True], ids=["after step", "after backward"])
@pytest.mark.parametrize(
    "options",
    [{}, OVERFLOWING | {"max_grad_norm": 0.5}, {"precision": "fp32", "accumulate": 1}],
    ids=["bf16", "fp16", "fp32"],
)
def test_a_job_resumes_bit_for_bit_from_every_micro_batch(tmp_path, options, between):
    plain = check_resume(
        tmp_path, steps=15 if "scaler" in options else 8, between=between, **options
    )
    assert plain.optimizer.state, "no update was applied"
    assert plain.rt.scaler.get_scale() < 2.0**19


def test_a_loader_with_workers_resumes(tmp_path):
    check_resume(tmp_path, points=[7], workers=1)


def schedule_free(parameters):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(parameters, lr=0.02)


@pytest.mark.parametrize(
    "optimizer",
    [
        *(getattr(optim, name) for name in ("Adadelta", "Adafactor", "Adagrad", "ASGD", "NAdam")),
        *(getattr(optim, name) for name in ("Adamax", "RAdam", "RMSprop", "Rprop")),
        functools.partial(optim.SGD, momentum=0.9),
        functools.partial(optim.Adam, fused=True, amsgrad=True),
        lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.01)),
        schedule_free,
    ],
)
def test_every_optimizer_resumes(tmp_path, optimizer):
    check_resume(tmp_path, points=[4], optimizer=optimizer)


class Warmup:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return min(1.0, self.calls / 9)


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, Warmup()),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr.StepLR(o, 2),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 5, 5]),
    "ConstantLR": lr.ConstantLR,
    "LinearLR": lr.LinearLR,
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 9),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=9),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.MultiStepLR(o, [1])], [4]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.StepLR(o, 2)]),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.001, anneal_epochs=9),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes(tmp_path, name):
    check_resume(tmp_path, steps=6, points=[3], accumulate=1, scheduler=SCHEDULERS[name])


def small(make_model, make_optimizer, seed=0, **options):
    rt = halfstep.Runtime("cpu-bf16", **options)
    rt.seed(seed)
    model = make_model()
    return rt, *rt.prepare(model, make_optimizer(model.parameters()))


def check_loop(run, make_job, iterate, steps=5):
    """`iterate(job, step)` does the work; `job[0]` is the Runtime and `job[1]` has the weights."""
    job, saved = make_job(0), []
    for step in range(steps):
        saved.append(job[0].save(run))
        iterate(job, step)
    for start, folder in enumerate(saved):
        resumed = make_job(1)
        resumed[0].load(folder)
        for step in range(start, steps):
            iterate(resumed, step)
        assert_same(resumed[1].state_dict(), job[1].state_dict(), f"from {start}")


def test_lbfgs_keeps_its_history(tmp_path):
    def iterate(job, step):
        rt, model, optimizer = job
        x = torch.randn(8, 3)

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x.sin()).square().mean()
            rt.backward(loss)
            return loss

        optimizer.step(closure)

    lbfgs = functools.partial(optim.LBFGS, max_iter=3, history_size=4)
    check_loop(tmp_path, lambda seed: small(lambda: nn.Linear(3, 3), lbfgs, seed), iterate, 3)


def iterate_on(make_input, set_to_none=True):
    def iterate(job, step):
        rt, model, optimizer = job
        rt.backward(model(make_input()).square().mean())
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    return iterate


@pytest.mark.parametrize(
    "optimizer", [optim.SparseAdam, functools.partial(optim.SGD, momentum=0.9)]
)
def test_sparse_gradients_and_state_resume(tmp_path, optimizer):
    job = functools.partial(small, lambda: nn.Embedding(9, 2, sparse=True), optimizer, accumulate=2)
    check_loop(tmp_path, job, iterate_on(lambda: torch.randint(9, [6])))


def test_channels_last_state_keeps_the_layout_that_fused_kernels_assume(tmp_path):
    def convolution():
        return nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)

    job = functools.partial(
        small, convolution, functools.partial(optim.Adam, fused=True), accumulate=2
    )
    check_loop(tmp_path, job, iterate_on(lambda: torch.randn(2, 3, 4, 4), set_to_none=False))


def test_a_gan_resumes_between_its_two_optimizers(tmp_path):
    def make_job(seed):
        rt = halfstep.Runtime(
            "cpu-bf16",
            precision="fp16",
            accumulate=2,
            scaler={"init_scale": 64, "growth_interval": 1},
        )
        rt.seed(seed)
        pair = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 1)])
        return rt, pair, *rt.prepare(*pair, *(optim.Adam(net.parameters()) for net in pair))

    def iterate(job, step):
        rt, _, generator, critic, *optimizers = job
        fake, optimizer = generator(torch.randn(4, 2)), optimizers[1 - step % 2]
        optimizer.zero_grad()
        rt.backward(-critic(fake).mean() if step % 2 else critic(fake.detach()).square().mean())
        optimizer.step()

    check_loop(tmp_path, make_job, iterate, steps=10)


def test_a_save_after_a_clip_by_hand_resumes(tmp_path):
    def iterate(job, step):
        rt, model, optimizer = job
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
        else:
            rt.backward(model(torch.randn(4, 3)).square().mean(), weight=step + 1)
            rt.clip_grad_norm_(model.parameters(), 0.01)

    job = functools.partial(
        small,
        lambda: nn.Linear(3, 3),
        optim.SGD,
        accumulate=2,
        precision="fp16",
        scaler={"init_scale": 8},
    )
    check_loop(tmp_path, job, iterate, steps=6)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_tick_that_was_due_is_still_due(tmp_path):
    def iterate(job, step):
        if step % 2:
            job[3].step()
        else:
            iterate_on(lambda: torch.ones(3))(job[:3], step)

    def make_job(seed):
        job = small(lambda: nn.Linear(3, 3), optim.SGD, seed)
        return *job, job[0].prepare(lr.ExponentialLR(job[2], 0.5))

    check_loop(tmp_path, make_job, iterate)


def test_gradients_that_awaited_zero_grad_do_not_come_back(tmp_path):
    rt, model, optimizer = small(lambda: nn.Linear(3, 3), optim.SGD)
    rt.backward(model(torch.ones(3)).sum())
    optimizer.step()
    rt.save(tmp_path)
    rt.load(tmp_path)
    assert model.weight.grad is None


class Wide(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"sum": parameter.grad.double() / 3, "phase": "warm"}


def test_optimizer_state_keeps_dtypes_and_strings_that_torch_would_not(tmp_path):
    job, resumed = (small(lambda: nn.Linear(3, 3), Wide, seed) for seed in (0, 1))
    iterate_on(lambda: torch.ones(3))(job, 0)
    resumed[0].load(job[0].save(tmp_path))
    assert_same(resumed[2].state_dict()["state"], job[2].state_dict()["state"])


def test_kernel_flags_are_the_live_optimizers(tmp_path):
    saved = Training(optimizer=functools.partial(optim.AdamW, lr=0.5, fused=True)).train(3)
    resumed = Training(optimizer=functools.partial(optim.AdamW, foreach=True))
    resumed.rt.load(saved.rt.save(tmp_path))
    group = resumed.optimizer.param_groups[0]
    assert (group["fused"], group["foreach"], group["lr"]) == (None, True, 0.45)


def test_a_lazy_model_and_a_registered_module_take_their_state(tmp_path):
    rt, model, _ = small(lambda: nn.Linear(3, 2), optim.SGD)
    average = optim.swa_utils.AveragedModel(nn.BatchNorm1d(2))
    average.update_parameters(nn.BatchNorm1d(2))
    rt.register("average", average)
    other, lazy, _ = small(lambda: nn.LazyLinear(2), optim.SGD)
    other.register("average", fresh := optim.swa_utils.AveragedModel(nn.BatchNorm1d(2)))
    other.load(rt.save(tmp_path))
    assert_same(lazy.state_dict(), model.state_dict())
    assert fresh.n_averaged == 1


FP16 = {"precision": "fp16", "scaler": {"init_scale": 256.0}}


@pytest.mark.parametrize(
    ("before", "after", "tolerance"),
    [
        ({"accumulate": 5}, {"accumulate": 3}, 1e-5),
        ({"accumulate": 3}, {"accumulate": 2}, 1e-5),
        (FP16, {}, 1e-2),
        ({}, FP16, 1e-2),
        (FP16, {"precision": "bf16"}, 5e-2),
    ],
)
def test_an_open_window_moves_to_other_settings(tmp_path, caplog, before, after, tolerance):
    options = {"noisy": False, "optimizer": functools.partial(optim.SGD, lr=1), "precision": "fp32"}
    saved = Training(**options | before)
    reference = Net(noisy=False)
    reference.load_state_dict(saved.model.state_dict())
    total = 0
    for _, (tokens, targets) in zip(range(3), saved.loader._loader, strict=False):
        total += (weight := 100 + 300 * int(targets[0]))
        (nn.functional.cross_entropy(reference(tokens), targets) * weight).backward()

    resumed = Training(1, **options | after)
    resumed.rt.load(saved.train(2).rt.save(tmp_path))
    update = reference.embed.weight - resumed.train(3).weights()["embed.weight"]
    expected = reference.embed.weight.grad / total
    assert (update - expected).norm() < tolerance * expected.norm()
    assert "open window of 2 micro-batches was converted" in caplog.text
    assert ("loss scale" in caplog.text) == (FP16 in (before, after))


def test_an_open_window_joins_the_next_batch_of_a_job_that_does_not_accumulate(tmp_path, caplog):
    make = functools.partial(small, lambda: nn.Linear(1, 1), functools.partial(optim.SGD, lr=1))
    rt, model, optimizer = make(accumulate=4, precision="fp32")
    start = model.weight.item()
    for x, weight in (1.0, 100), (5.0, 300):
        rt.backward(model(torch.tensor([x])).sum(), weight=weight)
        optimizer.step()
    rt.save(tmp_path)
    rt, model, optimizer = make(precision="fp32")
    rt.load(tmp_path)
    rt.backward(model(torch.tensor([7.0])).sum())
    optimizer.step()
    assert start - model.weight.item() == pytest.approx((100 + 1500 + 200 * 7) / 600)
    assert "mean weight" in caplog.text


@pytest.mark.ipex
def test_ipex_resumes_and_moves_to_plain_torch(tmp_path):
    if not importlib.util.find_spec("intel_extension_for_pytorch"):
        pytest.skip("needs IPEX")
    options = {"optimizer": optim.Adam, "precision": "fp32"}
    expected = check_resume(tmp_path, points=[4], ipex=True, **options).weights()
    plain = Training(**options)
    plain.rt.load(tmp_path)
    torch.testing.assert_close(plain.train(8).weights()["head.weight"], expected["head.weight"])


def test_export_loads_strictly_into_the_unprepared_model(tmp_path):
    job = Training().train(3)
    path = tmp_path / "new" / "model.safetensors"
    job.rt.export(job.model, path)
    job.rt.export(job.model, str(path))
    plain = Net()
    plain.load_state_dict(safetensors.torch.load_file(path))
    assert_same(plain.state_dict(), copy.deepcopy(job.model.state_dict()))
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(halfstep.CheckpointError, match="Name a file"):
        job.rt.export(job.model, tmp_path)
