"""The pretend GPU keeps CUDA's rules, and computes what the CPU does."""

import copy
import math
import os
import sys

import pytest
import torch
from pretend_gpu import DEVICE, PretendBackend, count_waits
from pretend_gpu_runner import needs_pretend_gpu, on_pretend_gpu
from torch import nn


def numbers():
    return torch.arange(3.0, device=DEVICE)


@needs_pretend_gpu
def test_the_helper_passes_on_each_outcome_and_is_replaced_after_a_crash():
    @on_pretend_gpu
    def crashes():
        os._exit(1)

    @on_pretend_gpu
    def skips():
        pytest.skip("a reason")

    @on_pretend_gpu
    def fails():
        assert numbers().sum().item() == 4

    with pytest.raises(pytest.fail.Exception, match="process died"):
        crashes()
    with pytest.raises(pytest.fail.Exception, match=r"assert 3\.0 == 4"):
        fails()
    with pytest.raises(pytest.skip.Exception, match="a reason"):
        skips()


MIXES = {
    "add": lambda x: x + torch.ones(3),
    "into a host scalar": lambda x: torch.zeros(()).add_(x[0]),
    "stack": lambda x: torch.stack([x[0], torch.ones(())]),
    "linear": lambda x: nn.Linear(3, 3)(x),
    "foreach": lambda x: torch._foreach_add_([x], [torch.ones(3)]),
    "embedding": lambda x: nn.functional.embedding(torch.tensor([0]), x[None]),
    "index a host tensor": lambda x: torch.ones(3)[x.long()],
    "found_inf": lambda x: torch._amp_foreach_non_finite_check_and_unscale_(
        [x], torch.zeros(()), x[1]
    ),
    "generator": lambda x: x.normal_(generator=torch.Generator()),
}


@pytest.mark.parametrize("name", MIXES)
@on_pretend_gpu
def test_devices_do_not_mix(name):
    with pytest.raises(RuntimeError, match=r"same device|device type for generator"):
        MIXES[name](numbers())


WAITS = {
    "item": (lambda x: x[0].item(), ["read"]),
    "bool": (lambda x: bool(x[0]), ["read"]),
    "tolist": (lambda x: x.tolist(), ["read"]),
    "cpu": (lambda x: x.cpu(), ["read"]),
    "equal": (lambda x: x.equal(x), ["read"]),
    "nonzero": (lambda x: x.nonzero(), ["read"]),
    "mask": (lambda x: x[x > 0], ["read"]),
    "into pageable memory": (lambda x: torch.empty(3).copy_(x, non_blocking=True), ["read"]),
    "to": (lambda x: torch.ones(3).to(x), ["upload"]),
    "copy_": (lambda x: x.copy_(torch.ones(3)), ["upload"]),
    "literal": (lambda x: torch.tensor(1.0, device=x.device), ["upload"]),
    "host indices": (lambda x: x[torch.tensor([0, 1])], ["upload"]),
    "set an element": (lambda x: x.__setitem__(0, 1.0), ["upload"]),
    "synchronize": (lambda x: torch.get_device_module(x.device).synchronize(), ["synchronize"]),
    "host scalar": (lambda x: x * torch.tensor(2.0), []),
    "set by a mask": (lambda x: x.__setitem__(x > 0, 1.0), []),
    "full": (lambda x: torch.full((), 2.0, device=x.device), []),
    "device indices": (lambda x: x[x.long()], []),
    "non-blocking upload": (lambda x: torch.ones(3).to(x, non_blocking=True), []),
    "non-blocking download": (lambda x: x.to("cpu", non_blocking=True), []),
    "into pinned memory": (lambda x: torch.empty(3).pin_memory().copy_(x, non_blocking=True), []),
}


@pytest.mark.parametrize("name", WAITS)
@on_pretend_gpu
def test_each_blocking_wait_is_named(name):
    action, kinds = WAITS[name]
    with count_waits() as waits:
        action(numbers())
    place = f"tests/test_pretend_gpu.py:{action.__code__.co_firstlineno}"
    assert (waits.blocking, waits.events) == ([(kind, place) for kind in kinds], [])


@on_pretend_gpu
def test_a_wait_inside_backward_is_named_after_its_caller():
    x = numbers().requires_grad_()
    loss = x.cpu().sum()
    with count_waits() as waits:
        line = sys._getframe().f_lineno + 1
        loss.backward()
    assert waits.blocking == [("upload", f"tests/test_pretend_gpu.py:{line}")]


@on_pretend_gpu
def test_a_download_is_garbage_until_a_later_event_is_synchronized():
    x, before, after = numbers(), torch.Event(DEVICE), torch.Event(DEVICE)
    before.record()
    first = x.to("cpu", non_blocking=True)
    after.record()
    second = x.add_(1).to("cpu", torch.int64, non_blocking=True)
    with count_waits() as waits:
        before.synchronize()
        assert first.isnan().all() and not after.query()
        after.synchronize()
    assert first.tolist() == [0, 1, 2] and after.query()
    assert (waits.blocking, [event.queued_after for event in waits.events]) == ([], [3, 2])
    assert second.min() > 3
    torch.get_device_module(DEVICE).synchronize()
    assert second.tolist() == [1, 2, 3]


@pytest.mark.parametrize("queued", [0, 2])
@on_pretend_gpu
def test_read_later_waits_for_its_own_copy_alone(queued):
    x = numbers()
    read = PretendBackend().read_later(x)
    with count_waits() as waits:
        for _ in range(queued):
            x.view(3, 1).add_(1)
        assert read() == [0, 1, 2]
    assert (waits.blocking, waits.operations) == ([], ["add_"] * queued)
    assert [event.queued_after for event in waits.events] == [queued]


@on_pretend_gpu
def test_a_move_keeps_a_modules_parameters():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to(DEVICE).weight is weight and weight.device.type == DEVICE
    assert layer.cpu().weight is weight and weight.is_cpu


@on_pretend_gpu
def test_the_device_has_a_generator_of_its_own():
    def draw(device):
        return nn.functional.dropout(torch.ones(64, device=device)).tolist()

    module = torch.get_device_module(DEVICE)
    torch.manual_seed(0)
    host_state, state, first = torch.get_rng_state(), module.get_rng_state(), draw(DEVICE)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert first not in (draw("cpu"), draw(DEVICE))
    module.set_rng_state(state)
    assert draw(DEVICE) == first
    torch.manual_seed(0)
    assert draw(DEVICE) == first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_pretend_gpu
def test_autocast_narrows_products_and_widens_losses(dtype):
    x = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(DEVICE, dtype):
        products = [nn.Linear(2, 2).to(x)(x), x @ x, nn.Conv1d(2, 2, 1).to(x)(x)]
        y = products[0]
        losses = [nn.functional.cross_entropy(y, x[0].long()), nn.functional.mse_loss(y, y)]
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
    assert [product.dtype for product in products] == [dtype] * 3
    assert [loss.dtype for loss in losses] == [torch.float32] * 2
    with torch.autocast("cpu", dtype):
        assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("kind", ["fused", "foreach"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
@on_pretend_gpu
def test_training_gives_the_cpus_numbers_without_a_wait(name, kind):
    def train(model, tokens):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **{kind: True})
        for _ in range(2):
            optimizer.zero_grad()
            model(tokens).sin().mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2))
    model, tokens = copy.deepcopy(plain).to(DEVICE), torch.randint(5, (6, 3))
    train(plain, tokens)
    with count_waits() as waits:
        train(model, tokens.to(DEVICE, non_blocking=True))
    assert waits.blocking == []
    assert any(operation.startswith(f"_{kind}") for operation in waits.operations)
    torch.testing.assert_close(model.cpu().state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
@on_pretend_gpu
def test_a_fused_optimizer_unscales_and_skips_without_a_wait(name):
    weight = nn.Parameter(torch.zeros(1, device=DEVICE))
    optimizer = getattr(torch.optim, name)([weight], lr=0.5, fused=True)
    optimizer.grad_scale = torch.full((), 8.0, device=DEVICE)
    for gradient, expected in (math.inf, 0), (8, -0.5):
        weight.grad = torch.full_like(weight, gradient)
        with count_waits() as waits:
            optimizer.found_inf = weight.grad[0].isinf().float()
            optimizer.step()
        assert (waits.blocking, weight.item()) == ([], pytest.approx(expected))


@on_pretend_gpu
def test_gpt2_has_the_cpus_gradients():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    plain, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(32, (2, 8))
    model = copy.deepcopy(plain).to(DEVICE)
    plain(tokens, labels=tokens).loss.backward()
    with torch.autocast(DEVICE, torch.float16):
        output = model(tokens.to(DEVICE), labels=tokens.to(DEVICE))
    output.loss.backward()
    assert (output.logits.dtype, output.loss.dtype) == (torch.float16, torch.float32)
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() < 0.02 * expected.grad.norm()
