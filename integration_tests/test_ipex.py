"""cpu-bf16 with the real Intel Extension for PyTorch, against plain fp32 PyTorch.

Importing IPEX replaces some of torch's kernels for good, so the work runs in other processes.
"""

import copy
import traceback
import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from bf16_helpers import Job, in_fp32, share_of_fp32s_move
from cpu_spy import only_fp32_kernels, relative_error
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adagrad, Adam, AdamW

import halfstep

pytestmark = [
    pytest.mark.ipex,
    pytest.mark.skipif(
        not find_spec("intel_extension_for_pytorch"), reason="needs IPEX 2.8 with torch 2.8"
    ),
]

# A large eps keeps Adam sensitive to the gradient's size, and so to a wrong scale or clip.
OPTIMIZERS = {
    "SGD": partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "Adam": partial(Adam, lr=0.01, eps=0.01, weight_decay=0.01),
    "AdamW": partial(AdamW, lr=0.01, eps=0.01),
    "Adagrad": partial(Adagrad, lr=0.01, eps=0.01),
    "fused Adam": partial(Adam, lr=0.01, eps=0.01, fused=True),
    "decoupled Adam": partial(Adam, lr=0.01, eps=0.01, weight_decay=1, decoupled_weight_decay=True),
}
FUSED_BY_IPEX = {"SGD", "Adam", "Adagrad"}
TOLERANCES = {"fp32": 1e-4, "bf16": 0.03, "fp16": 0.005}
WINDOWS, WINDOW, POISONED, MAX_NORM = 4, 2, 1, 0.2


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(36, 2))


def flat(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def batches(ranks):
    torch.manual_seed(1)
    shape = (WINDOWS, WINDOW, ranks, 4)
    return torch.randn(*shape, 3, 5, 5), torch.randn(*shape, 2)


def reference(name, ranks):
    model = build()
    optimizer = OPTIMIZERS[name](model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for index, (x, y) in enumerate(zip(*batches(ranks), strict=True)):
        if index != POISONED:
            mse_loss(model(x.flatten(0, 2)), y.flatten(0, 2)).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model, optimizer


def runtime(precision="bf16", **options):
    return halfstep.Runtime("cpu-bf16", precision=precision, ipex=True, **options)


def trains_like_fp32(name, precision, folder):
    """With accumulation, clipping, a schedule, a skip caused by one rank, and a resume."""

    def start():
        rt = runtime(
            precision, accumulate=WINDOW, max_grad_norm=MAX_NORM, scaler={"init_scale": 64}
        )
        model = build()
        inner = OPTIMIZERS[name](model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.8)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            prepared = rt.prepare(model, inner, scheduler)
        told = any("keeps torch's own" in str(warning.message) for warning in caught)
        assert told == (name not in FUSED_BY_IPEX)
        return rt, *prepared

    rt, model, optimizer, scheduler = start()
    images, targets = batches(rt.world_size)
    images[POISONED, 0, -1] = torch.nan
    for index in range(WINDOWS):
        if index == WINDOWS - 1:
            rt.save(folder / f"{name}-{precision}")
            rt, model, optimizer, scheduler = start()
            rt.load(folder / f"{name}-{precision}")
        for x, y in zip(images[index, :, rt.rank], targets[index, :, rt.rank], strict=True):
            rt.backward(mse_loss(model(x).float(), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        assert optimizer.step_was_skipped == (index == POISONED)

    expected, expected_optimizer = reference(name, rt.world_size)
    plain = build()
    initial = flat(plain)
    plain.load_state_dict(model.state_dict())
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}
    assert relative_error(flat(plain) - initial, flat(expected) - initial) < TOLERANCES[precision]
    plain_optimizer = OPTIMIZERS[name](plain.parameters())
    plain_optimizer.load_state_dict(optimizer.state_dict())
    for ours, theirs in zip(plain.parameters(), expected.parameters(), strict=True):
        for key, value in expected_optimizer.state[theirs].items():
            assert relative_error(plain_optimizer.state[ours][key], value) < 0.1, key


def ipex_does_the_update_and_hooks_survive(folder):
    for optimizer_first in False, True:
        rt, model, seen = runtime(), build(), []
        optimizer = Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        optimizer.register_step_post_hook(lambda *_, seen=seen: seen.append("hook"))
        if optimizer_first:
            optimizer, model = rt.prepare(optimizer), rt.prepare(model)
        else:
            model, optimizer = rt.prepare(model), rt.prepare(optimizer)
        rt.backward(model(torch.ones(2, 3, 5, 5)).sum())
        with torch.autograd.profiler.profile() as profile, warnings.catch_warnings():
            warnings.simplefilter("error")  # As for a scheduler that misses the optimizer's step.
            optimizer.step()
            scheduler.step()
        assert "torch_ipex::adam_fused_step" in {event.name for event in profile.function_events}
        assert seen == ["hook"]
        assert len(copy.deepcopy(optimizer).state) == 4


def a_model_alone_is_optimized_and_keeps_its_layers(folder):
    for training in True, False:
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()).train(training)
        layers, parameters = list(model.modules()), list(model.parameters())
        runtime().prepare(model)
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
        assert list(model.modules()) == layers
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert all(layer.training == training for layer in layers)


def the_fast_path_still_serves(folder):
    torch.manual_seed(0)
    backend = halfstep.get_backend("cpu-bf16", ipex=True, fast_path=True)
    attention = nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Conv1d(64, 64, 1), attention)
    plain, x = copy.deepcopy(model), torch.randn(2, 64, 64)
    model = backend.place(model)
    with only_fp32_kernels():
        with backend.autocast():
            output = model(x)[..., 0]
        output.sum().backward()
    plain(x)[..., 0].sum().backward()
    assert relative_error(model[0].weight.grad, plain[0].weight.grad) < 0.03


def what_ipex_cannot_do_is_refused(folder):
    with pytest.raises(ValueError, match="sharded"):
        runtime(shard=True).prepare(build())
    with pytest.raises(ValueError, match="Run the model once"):
        runtime().backend.place(nn.LazyConv2d(4, 3))


SCENARIOS = {
    **{
        f"{name} in {precision}": partial(trains_like_fp32, name, precision)
        for name in OPTIMIZERS
        for precision in TOLERANCES
    },
    **{
        scenario.__name__: scenario
        for scenario in (
            ipex_does_the_update_and_hooks_survive,
            a_model_alone_is_optimized_and_keeps_its_layers,
            the_fast_path_still_serves,
            what_ipex_cannot_do_is_refused,
        )
    },
}


def run_all(folder):
    failures = {}
    for name, scenario in SCENARIOS.items():
        try:
            scenario(folder)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module", params=[1, 2], ids="{}ranks".format)
def failures(request, tmp_path_factory):
    return halfstep.launch(run_all, request.param, [tmp_path_factory.mktemp("ipex")])


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(failures, name):
    for by_name in failures:
        assert name not in by_name, by_name[name]


def test_bf16_weights_keep_their_own_update():
    make = partial(Adam, lr=2e-4)
    with pytest.warns(UserWarning, match="cannot round"):
        job = Job(make, ipex=True).run(range(60))
    plain, _ = in_fp32(make, range(60))
    assert share_of_fp32s_move(job.model, plain) == pytest.approx(1, abs=0.03)
