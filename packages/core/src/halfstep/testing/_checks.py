"""The checks. Each takes a maker of backends, and returns what it measured."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from halfstep._precision import AUTOCAST_DTYPES
from halfstep._protocols import Backend, Collectives, Scaler, optional
from halfstep._runtime.runtime import Runtime
from halfstep.testing._model_checks import bf16_weights, convnet, dropout, llama
from halfstep.testing._operations import operations
from halfstep.testing._waits import Waits
from halfstep.testing._workload import (
    INIT_SCALE,
    Loop,
    Make,
    NotApplicable,
    expect,
    expect_update,
    has_fused_optimizers,
    loss_of,
    new_model,
    new_optimizer,
    on_device,
    plain_updates,
    shared_folder,
    values,
    weight_of,
    weight_on,
)


def autocast(make: Make) -> str:
    backend = make()
    expect(isinstance(backend, Backend), "it lacks members of halfstep.Backend")
    model: Any = backend.place(new_model())
    inputs, _ = on_device(backend, 0)
    wanted = AUTOCAST_DTYPES[backend.precision]
    with backend.autocast():
        outputs = model(inputs)
    expect(outputs.dtype == wanted, f"a Linear gave {outputs.dtype}, not {wanted}")
    expect(outputs.device.type == backend.device.type, f"it ran on {outputs.device}")
    expect(model[0](inputs).dtype == torch.float32, "autocast stayed on after its block")
    expect(all(p.dtype == torch.float32 for p in model.parameters()), "the weights left fp32")
    return f"{wanted} over fp32 weights".removeprefix("torch.")


def scaler(make: Make) -> str:
    """The backend alone, in a loop of the user's own."""
    backend, start = make(), new_model()
    scaler, model = backend.make_scaler(init_scale=INIT_SCALE), backend.place(copy.deepcopy(start))
    expect(isinstance(scaler, Scaler), "the scaler lacks members of halfstep.Scaler")
    scaling = backend.precision == "fp16"
    expect(scaler.get_scale() == (INIT_SCALE if scaling else 1), "fp16 alone must scale its loss")
    reducer, optimizer = backend.distribute(model), new_optimizer(model.parameters())
    for spoiler in (math.inf, 1.0) if scaling else (1.0,):
        optimizer.zero_grad()
        with backend.autocast():
            loss = loss_of(model, on_device(backend, 0))
        with reducer.during_backward(last=True, alone=True):
            scaler.scale(loss * spoiler).backward()
        reducer.reduce()
        scaler.step(optimizer)
        scaler.update()
        backend.flush()
    expect(not scaling or scaler.get_scale() == INIT_SCALE / 2, "an overflow did not back off")
    plain = plain_updates(start, [[0]], backend.collectives.world_size, weigh=lambda *_: 1)
    return expect_update(start, model, plain, backend.precision)


def skips(make: Make) -> str:
    loop = Loop(make(), start := new_model(), skip_nonfinite=True)
    rt = loop.rt
    loop.run([0], spoiler=math.nan if rt.rank == rt.world_size - 1 else 1.0)
    expect(loop.optimizer.step_was_skipped, "a NaN on the last rank was not skipped")
    loop.run([0], overflows=rt.rank == 0)  # which alone lowers the scale
    expect(loop.optimizer.step_was_skipped, "an overflow on the first rank was not skipped")
    expect(torch.equal(values(loop.model), values(start)), "a skipped step changed the weights")
    expect(loop.scheduler.last_epoch == 0, "the scheduler ticked on a skipped step")
    wanted = INIT_SCALE / 2 if rt.backend.precision == "fp16" else 1
    expect(rt.scaler.get_scale() == wanted, f"the scale is {rt.scaler.get_scale()}, not {wanted}")
    loop.run([0])
    plain = plain_updates(start, [[0]], rt.world_size)
    return expect_update(start, loop.model, plain, rt.backend.precision)


def invariant(make: Make, max_norm: float | None = None, shard: bool = False) -> str:
    """Unequal weights, a full window and a short one, from replicas that start out different."""
    backend = make()
    own = new_model(tied=shard, seed=backend.collectives.rank)
    loop = Loop(backend, own, accumulate=3, max_grad_norm=max_norm, shard=shard)
    loop.run(range(5))
    loop.rt.close_window()
    start = new_model(tied=shard)
    plain = plain_updates(start, [range(3), range(3, 5)], loop.rt.world_size, max_norm)
    expect(loop.scheduler.last_epoch == 2, f"{loop.scheduler.last_epoch} ticks in 2 updates")
    return expect_update(start, loop.model, plain, backend.precision)


def clipping(make: Make) -> str:
    return invariant(make, max_norm=0.02)


def device_weights(make: Make) -> str:
    """Weights that are tensors on the device, among them zeros on a NaN loss, without the guard."""
    backend, start = make(), new_model()
    guard = None if backend.precision == "fp16" else False
    loop = Loop(backend, start, accumulate=2, skip_nonfinite=guard)
    loop.run([0], spoiler=math.nan, weigh=lambda *_: 0)
    loop.run([1, 2], weigh=weight_on(backend))
    loop.run([3], spoiler=math.nan, weigh=weight_on(backend, 0))
    loop.run([4, 5], weigh=weight_on(backend))
    wanted = sum(weight_of(index, rank) for index in (4, 5) for rank in range(loop.rt.world_size))
    found = loop.optimizer.last_step.weight or 0.0
    expect(math.isclose(found, wanted, rel_tol=1e-6), f"a window weighed {found}, not {wanted}")
    plain = plain_updates(start, [[1], [2], [4, 5]], loop.rt.world_size)
    return expect_update(start, loop.model, plain, backend.precision)


def host_waits(make: Make) -> str:
    """With the guard, a clip, a window, weights on the device and a scheduler."""
    backend, updates = make(), 3
    # The CPU has no queue to keep full, so there weights are numbers and the verdict is read.
    on_host = backend.device.type == "cpu"
    fused = not on_host and has_fused_optimizers(backend)
    weigh: Any = weight_of if on_host else weight_on(backend)
    options: dict[str, Any] = {"accumulate": 2, "max_grad_norm": 0.02, "skip_nonfinite": True}
    optimizer = functools.partial(new_optimizer, fused=fused)
    loop = Loop(backend, start := new_model(), optimizer, **options)
    loop.run(range(4), weigh=weigh)
    with Waits(on_host) as waits:
        loop.run(range(4, 4 + 2 * updates), weigh=weigh)
    # A lazy device queues its uploads, and its late read is a plain one.
    count = waits.reads + (0 if backend.lazy else waits.uploads)
    allowed = 0 if fused else updates
    expect(count <= allowed, f"the host waited {count} times in {updates} updates, not {allowed}")
    windows = [range(first, first + 2) for first in range(0, 4 + 2 * updates, 2)]
    plain = plain_updates(start, windows, loop.rt.world_size, 0.02)
    expect_update(start, loop.model, plain, backend.precision)
    return f"{count / updates:g} per update, with {'a fused' if fused else 'an unfused'} optimizer"


def sharding(make: Make) -> str:
    backend = make()
    needs: Mapping[str, Any] = optional(backend, "shard_options")
    if missing := [f"{k}={v}" for k, v in needs.items() if getattr(backend, k, None) != v]:
        raise NotApplicable(f"needs the option {', '.join(missing)}")
    if backend.collectives.world_size == 1 and not needs:
        raise NotApplicable("needs several ranks")
    return invariant(make, max_norm=0.02, shard=True)


def ties(make: Make) -> str:
    backend, start = make(), new_model(tied=True)
    placed: Any = backend.place(copy.deepcopy(start))
    expect(placed[0].weight is placed[-1].weight, "place() untied a shared weight")
    expect(set(placed.state_dict()) == set(start.state_dict()), "place() changed state-dict keys")

    # This optimizer has state, and holds the parameters from before the move.
    rt, model = Runtime(make(), scaler={"init_scale": INIT_SCALE}), copy.deepcopy(start)
    optimizer = new_optimizer(model.parameters())
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer, prepared = rt.prepare(optimizer), rt.prepare(model)
    trained = optimizer.param_groups[0]["params"]
    expect(set(trained) == set(prepared.parameters()), "the optimizer holds stale parameters")
    rt.backward(loss_of(prepared, on_device(rt.backend, 0)))
    optimizer.step()
    plain = plain_updates(start, [[0]], rt.world_size, weigh=lambda *_: 1)
    return expect_update(start, prepared, plain, backend.precision)


def recompute(make: Make) -> str:
    """Activation checkpointing, with dropout, against the same step without it."""
    start, results = new_model(dropout=0.2), []
    for checkpointed in (False, True):
        loop = Loop(make(), start)
        rt, (inputs, targets) = loop.rt, on_device(loop.rt.backend, 0)
        rt.seed(1)
        body = rt.unwrap(loop.model)
        with rt.autocast():
            outputs = rt.checkpoint(body, inputs) if checkpointed else body(inputs)
        rt.backward((outputs.float() - targets).square().mean())
        loop.optimizer.step()
        results.append(loop.model)
    return expect_update(start, results[1], results[0], "fp16").replace("fp32", "the stored")


def keep_fp32(make: Make) -> str:
    loop, seen = Loop(make(), new_model(), keep_fp32=["2"]), []
    for layer in (loop.model[2], loop.model[6]):
        layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    loop.run([0])
    wanted = [torch.float32, AUTOCAST_DTYPES[loop.rt.backend.precision]]
    expect(seen == wanted, f"a kept layer and a later one gave {seen}")
    return "the named layer alone"


def collectives(make: Make) -> str:
    rt = Runtime(make())
    primitives, size = rt.backend.collectives, rt.world_size
    expect(isinstance(primitives, Collectives), "it lacks members of halfstep.Collectives")
    own = torch.tensor([rt.rank + 1.0]).to(rt.device)
    total = size * (size + 1) / 2
    for op, wanted in {"sum": total, "mean": total / size, "min": 1, "max": size}.items():
        found = primitives.all_reduce(own, op).item()  # type: ignore[arg-type]
        expect(math.isclose(found, wanted, rel_tol=1e-6), f"{op} gave {found}, not {wanted}")
    expect(own.item() == rt.rank + 1, "all_reduce changed its input")
    spoiled = own if rt.rank == size - 1 else own * math.nan
    expect(rt.broadcast(spoiled, size - 1).item() == size, "broadcast mixed in another rank")
    gathered = rt.gather({"rows": torch.full((rt.rank, 2), rt.rank).to(rt.device)})["rows"]
    rows = [[rank, rank] for rank in range(size) for _ in range(rank)]
    expect(gathered.tolist() == rows, f"gather of unequal lengths gave {gathered.tolist()}")
    expect(rt.gather_objects(str(rt.rank)) == list(map(str, range(size))), "objects were garbled")
    rt.barrier()
    return f"world size {size}"


def one_reduction(make: Make) -> str:
    """Averaging twice gives the right numbers, so only the traffic can show it."""
    loop = Loop(make(), new_model(), accumulate=3)
    if loop.rt.world_size == 1:
        raise NotApplicable("needs several ranks")
    loop.run(range(6))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        loop.run(range(3))
    events = [event for event in profile.function_events if event.name.endswith(":all_reduce")]
    if not events:
        raise NotApplicable("its collectives do not show in torch's profiler")
    sent = sum(math.prod(shape) for event in events for shape in event.input_shapes)
    times = sent / sum(parameter.numel() for parameter in loop.model.parameters())
    expect(times < 1.5, f"a window's gradients were reduced {times:.1f} times")
    return f"{len(events)} all-reduces in a window of 3"


def resume(make: Make) -> str:
    """From the middle of a window, with dropout."""
    first = Loop(make(), new_model(dropout=0.2), accumulate=2)
    rt = first.rt
    with shared_folder(rt) as folder:
        rt.seed(2, per_rank=True)
        first.run(range(3))
        rt.save(folder)
        first.run(range(3, 6))
        wanted = values(first.model)
        second = Loop(make(), new_model(dropout=0.2, seed=1), accumulate=2)
        second.rt.load(folder)
        second.run(range(3, 6))
        gap = (values(second.model) - wanted).abs().max().item()
    expect(gap == 0, f"the resumed weights differ by up to {gap:.1e}")
    return "bit for bit"


def steady_state(make: Make) -> str:
    loop = Loop(make(), new_model(), accumulate=2, max_grad_norm=0.02)
    backend = loop.rt.backend
    if backend.compile_count() is None:
        raise NotApplicable("it compiles no graphs")
    loop.run(range(6))
    backend.flush(wait=True)
    warm = backend.compile_count() or 0
    loop.run(range(6, 14))
    backend.flush(wait=True)
    compiles = (backend.compile_count() or 0) - warm
    expect(compiles == 0, f"{compiles} compiles in 4 updates after warm-up")
    return "0 compiles after warm-up"


CHECKS = {
    check.__name__: check
    for check in (
        autocast,
        operations,
        scaler,
        skips,
        invariant,
        clipping,
        device_weights,
        host_waits,
        ties,
        llama,
        convnet,
        bf16_weights,
        recompute,
        dropout,
        keep_fp32,
        collectives,
        one_reduction,
        sharding,
        resume,
        steady_state,
    )
}
