"""Backwards that run out of memory, on any number of ranks."""

import contextlib

import torch
from loops import assert_same_update, batches, loss_of, mlp, plain_updates, prepared


def out_of_memory(_):
    raise torch.OutOfMemoryError("simulated")


def backward_fits(rt, model, batch, fails, after="some gradients"):
    """With `after="none"`, it fails before it has reached a parameter."""
    inputs = batch[0].clone().requires_grad_()
    loss = loss_of(model, (inputs, batch[1]))
    if fails:
        (loss if after == "none" else inputs).register_hook(out_of_memory)
    with contextlib.suppress(torch.OutOfMemoryError):
        rt.backward(loss, weight=len(inputs))
        return True
    return False


def check_a_failed_backward(at, failing, then, accumulate=3, **options):
    """Whatever updates follow are those of whole batches, and none has the one that failed."""
    rt, model, optimizer = prepared(mlp(), accumulate=accumulate, **options)
    size, windows, window = rt.world_size, [], []
    data = batches(*range(2, 2 + (2 * accumulate + 1) * size))
    for index in range(2 * accumulate + 1):
        fails = index == at and rt.rank in failing
        fits = backward_fits(rt, model, data[index * size + rt.rank], fails)
        if then == "continue" and not rt.reduce(fits, "min"):
            optimizer.zero_grad()
            continue
        if then == "zero_grad and step" and not fits:
            optimizer.zero_grad()
        window += [data[index * size + r] for r in range(size) if index != at or r not in failing]
        optimizer.step()
        optimizer.zero_grad()
        if (status := optimizer.last_step.status) != "accumulating":
            assert status == "applied" or optimizer.last_step.reason == "a backward failed"
            windows, window = windows + [window] * (status == "applied"), []
    assert_same_update(mlp(), model, plain_updates(mlp(), windows), rt.backend.precision)
    assert rt.scaler.get_scale() in (1, 1024)
    return rt, model, optimizer


def drop_a_batch_on_all_ranks():
    rt, model, optimizer = prepared(mlp(), accumulate=2)
    for index, batch in enumerate(batches(4, 5, 6)):
        rt.backward(loss_of(model, batch))
        if index != 1:
            optimizer.step()
        optimizer.zero_grad()
