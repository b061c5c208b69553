"""The checks that train models of real kinds, with what real models use."""

import functools

import torch
from torch import Tensor, nn

from halfstep._precision import AUTOCAST_DTYPES
from halfstep.testing._models import ConvNet, Llama
from halfstep.testing._workload import (
    TOLERANCE,
    Loop,
    Make,
    expect,
    expect_update,
    new_batch,
    new_model,
    on_device,
    plain_updates,
    shared_folder,
    values,
)


def llama(make: Make) -> str:
    torch.manual_seed(0)
    loop = Loop(make(), start := Llama(), accumulate=2, max_grad_norm=0.02)
    loop.run(range(2))
    plain = plain_updates(start, [range(2)], loop.rt.world_size, 0.02)
    expect(loop.model.head.weight is loop.model.embedding.weight, "the head came untied")
    return expect_update(start, loop.model, plain, loop.rt.backend.precision)


def convnet(make: Make) -> str:
    torch.manual_seed(0)
    loop = Loop(make(), start := ConvNet(), accumulate=2)
    loop.run(range(2))
    rt, precision = loop.rt, loop.rt.backend.precision
    detail = expect_update(
        start, loop.model, plain_updates(start, [range(2)], rt.world_size), precision
    )
    if rt.is_main:  # whose statistics the other ranks may take
        for index in range(2):
            start(new_batch(index, 0)[0])
        buffers = dict(loop.model.named_buffers())
        for name, wanted in start.named_buffers():
            found = buffers[name].cpu()
            expect(found.dtype == wanted.dtype, f"{name} became {found.dtype}")
            close = torch.allclose(found, wanted, rtol=0, atol=TOLERANCE[precision] / 10)
            expect(close, f"{name} is not what plain fp32 leaves")
    return detail


def dropout(make: Make) -> str:
    """Under `rt.checkpoint`, backward must meet the forward's mask, also after a resume."""
    first, second = (Loop(make(), new_model()) for _ in range(2))
    first.rt.seed(3, per_rank=True)
    earlier = _mask(first)
    with shared_folder(first.rt) as folder:
        first.rt.save(folder)
        wanted = _mask(first)
        second.rt.load(folder)
        resumed = _mask(second)
    expect(0.4 < wanted.float().mean() < 0.6, "it did not drop about half")
    expect(not torch.equal(wanted, earlier), "two steps drew the same mask")
    expect(torch.equal(resumed, wanted), "the resumed step drew another mask")
    return "the same masks in backward and after a resume"


def _mask(loop: Loop) -> Tensor:
    rt, (inputs, targets) = loop.rt, on_device(loop.rt.backend, 0)
    inputs = (inputs.abs() + 1).requires_grad_()
    with rt.autocast():
        kept = rt.checkpoint(lambda x: nn.functional.dropout(x, 0.5).square(), inputs)
    rt.backward(kept.mean() + (loop.model(inputs.detach()) - targets).square().mean())
    assert inputs.grad is not None
    masks = torch.stack([kept.detach(), inputs.grad])
    loop.optimizer.step()
    loop.optimizer.zero_grad()
    forward, backward = masks.cpu() != 0
    expect(torch.equal(forward, backward), "the recomputation drew another mask than the forward")
    return forward


def bf16_weights(make: Make) -> str:
    """Updates far below bf16's step, which only stochastic rounding keeps, on average."""
    if AUTOCAST_DTYPES[make().precision] is not torch.bfloat16:
        try:
            Loop(make(), new_model(), weights="bf16")
        except ValueError:
            return "refused, as they need bf16 or fp8"
        raise AssertionError("bf16 weights were accepted at another precision")
    torch.manual_seed(0)
    start, shares = Llama(), []
    for parameter in start.parameters():
        parameter.data = parameter.data.bfloat16().float()
    # The first takes the one pass of a known optimizer, and the second runs its own `step`.
    for kind, rate in (torch.optim.AdamW, 2e-5), (torch.optim.RMSprop, 2e-6):
        build = functools.partial(kind, lr=rate)
        loop = Loop(make(), start, optimizer=build, weights="bf16", accumulate=2)
        loop.run(range(2))
        dtypes = {parameter.dtype for parameter in loop.model.parameters()}
        expect(dtypes == {torch.bfloat16}, f"the weights are {dtypes}")
        own = values(loop.model).float()
        expect(torch.equal(loop.rt.broadcast(own).cpu(), own), "the ranks rounded differently")
        plain = plain_updates(start, [range(2)], loop.rt.world_size, optimizer=build)
        wanted = values(plain) - values(start)
        shares.append(((own - values(start)) @ wanted / (wanted @ wanted)).item())
        expect(0.8 < shares[-1] < 1.2, f"{kind.__name__} made {shares[-1]:.0%} of fp32's update")
    return f"{shares[0]:.0%} and {shares[1]:.0%} of fp32's update"
