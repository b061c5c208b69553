"""An output whose fp32 copy is put off must pass for the copy."""

import copy
import gc
import io
import pickle
import weakref
from collections import namedtuple

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import halfstep
from halfstep._runtime import outputs
from halfstep._runtime.outputs import Deferred

Scored = namedtuple("Scored", "logits loss")
SIDE = 256
X = torch.randn(SIDE, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(SIDE)


class Scorer(nn.Module):
    def __init__(self, finish=Scored):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.finish = nn.Linear(4, SIDE), finish

    def forward(self, x):
        logits = self.head(x)
        return self.finish(logits, functional.cross_entropy(logits, LABELS.to(x.device)))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.ones(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Tagged(torch.Tensor):
    pass


def prepared(*finish):
    return halfstep.Runtime("cpu-bf16").prepare(Scorer(*finish))


def waits(tensor):
    return type(tensor) is Deferred and "_waiting" in vars(tensor)


def scripted(body):
    return torch.jit.CompilationUnit(f"def f(x):\n    return {body}\n").f


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assigned(x):
    other = torch.zeros(2, SIDE, SIDE)
    other[1] = x
    return other


def retained(x):
    y = Square.apply(x)
    x.retain_grad()
    (y + x).sum().backward(retain_graph=True)
    return x.grad


def hooked(x):
    x.register_hook(lambda gradient: gradient * 3)
    return x * x


def first_read_in(mode):
    def use(x):
        with mode():
            x.sum()
        return x * x

    return use


def with_new_data(x):
    x.data = torch.ones(3)
    return x.detach() + 1


def twice_differentiated(x):
    return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]


USES = {
    "arithmetic": lambda x: 2 * x + x.exp(),
    "cross_entropy": lambda x: functional.cross_entropy(x, LABELS, label_smoothing=0.1),
    "cat": lambda x: torch.cat([x, x]),
    "keyword": lambda x: torch.add(torch.ones(1), other=x),
    "in_place": lambda x: (x.mul_(2) is x, x * x),
    "in_place_on_view": lambda x: (x[0].zero_(), Square.apply(x)),
    "in_place_shape": lambda x: (x.unsqueeze_(0).shape, x + 1),
    "set_item": lambda x: (x.__setitem__(0, 1.0), x + 1),
    "set_data": with_new_data,
    "assigned": assigned,
    "float": lambda x: x.float() is x,
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "asarray": lambda x: torch.from_numpy(numpy.asarray(x)),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "data_ptr": lambda x: x.data_ptr() == x.detach().data_ptr() != 0,
    "dlpack": torch.from_dlpack,
    "repr": lambda x: repr(x).partition("grad_fn")[0] == repr(x + 0).partition("grad_fn")[0],
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "save": saved,
    "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x) + torch.as_tensor(x, dtype=torch.float64),
    "as_subclass": lambda x: x.as_subclass(Tagged).sin().as_subclass(torch.Tensor),
    "other_subclass": lambda x: type(torch.ones(1).as_subclass(Tagged) + x) is Tagged,
    "retain_grad": retained,
    "hook": hooked,
    "grad_input": twice_differentiated,
    "grad_output": lambda x: torch.autograd.grad(x, x, torch.ones(x.shape))[0],
    "requires_grad_": lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0],
    "function": Square.apply,
    "function_in_place": lambda x: DoubleInPlace.apply(x) + x,
    "function_unread": lambda x: torch.autograd.grad(StraightThrough.apply(x).sum(), x)[0],
    "checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "script": lambda x: scripted("x.sin()")(x),
    "script_in_place": lambda x: scripted("x.mul_(2)")(x) + x,
    "vmap": torch.vmap(torch.sin),
    "func_grad": torch.func.grad(lambda x: x.sin().sum()),
    "func_closure": lambda x: torch.func.grad(lambda w: (w * x).sum())(torch.ones(())),
    "no_grad": first_read_in(torch.no_grad),
    "inference_mode": first_read_in(torch.inference_mode),
    "second_model": lambda x: halfstep.Runtime("cpu-bf16").prepare(nn.Softmax(1))(x),
}


def outcome(use, mode, held):
    """What `use` gives or raises, and the gradient that follows."""
    model = prepared()
    with mode():
        logits, loss = model(X)
    deferred = waits(logits)
    if held:
        Square.apply(logits) if mode is torch.no_grad else scripted("x + 1")(logits)
        assert (type(logits) is Deferred) == deferred
    try:
        result = use(logits)
    except (RuntimeError, BufferError) as error:
        return deferred, str(error)[:30]
    results = result if isinstance(result, tuple) else (result,)
    tensors = [each for each in results if isinstance(each, torch.Tensor)]
    if loss.requires_grad:
        sum((each.sum() for each in tensors), loss).backward()
    return deferred, (results, [each.requires_grad for each in tensors], model.head.weight.grad)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:None of the inputs")
@pytest.mark.parametrize("held", [False, True], ids=["fresh", "held"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", USES)
def test_a_use_gives_what_it_gives_on_the_copy(name, mode, held, monkeypatch):
    deferred, actual = outcome(USES[name], mode, held)
    monkeypatch.setattr(outputs, "_SUPPORTED", False)
    deferred_without_support, expected = outcome(USES[name], mode, held)
    assert deferred
    assert not deferred_without_support
    if isinstance(expected, str) or isinstance(actual, str):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_metadata_makes_no_copy_and_the_first_use_leaves_a_plain_tensor():
    scored = prepared()(X)
    x = scored.logits
    assert type(scored) is Scored
    assert (x.shape, x.size(0), len(x), x.ndim, x.stride()) == (
        (SIDE,) * 2,
        SIDE,
        SIDE,
        2,
        (SIDE, 1),
    )
    assert (x.dtype, x.device, x.nbytes) == (torch.float32, X.device, 4 * SIDE**2)
    assert (x.requires_grad, x.is_leaf, x.is_cpu, x.is_meta) == (True, False, True, False)
    node, reference, x.note = x.grad_fn, weakref.ref(x), "mine"
    assert waits(x)
    x.sum()
    assert (type(x), vars(x), x.grad_fn) == (torch.Tensor, {"note": "mine"}, node)
    assert reference() is x


@pytest.mark.skipif(
    not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"),
    reason="this build of torch cannot refuse a read by address",
)
def test_taking_it_by_address_before_its_first_use_says_what_to_do():
    logits, other = prepared()(X).logits, torch.ones(1)
    other.data = logits
    with pytest.raises(RuntimeError, match=r"Pass `output.contiguous\(\)`"):
        other.sum()
    other.data = logits.contiguous()
    assert torch.equal(other, logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_keeps_its_gradient(reentrant):
    def gradient(call):
        x = X.clone().requires_grad_()
        logits, loss = call(prepared(lambda *both: both), x)
        assert waits(logits)
        (logits.square().sum() + loss).backward()
        return x.grad

    checkpointed = gradient(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert torch.equal(checkpointed, gradient(lambda model, x: model(x)))


def test_a_runtime_saves_it(tmp_path):
    rt = halfstep.Runtime("cpu-bf16")
    logits = rt.prepare(Scorer())(X).logits
    rt.save(tmp_path, extra={"logits": logits})
    assert torch.equal(rt.load(tmp_path)["logits"], logits)


def test_it_has_its_graph_when_first_read_after_backward():
    model, plain = prepared(), Scorer()
    logits, loss = model(X)
    loss.backward(retain_graph=True)
    with torch.autocast("cpu"):
        expected = plain(X).logits.float()
    ones = torch.ones(SIDE, SIDE)
    torch.testing.assert_close(
        torch.autograd.grad(logits, model.head.bias, ones),
        torch.autograd.grad(expected, plain.head.bias, ones),
    )
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, loss: (logits,),
        lambda logits, loss: (logits, loss.long()),
        lambda logits, loss: (logits[:4].clone(), loss),
        lambda logits, loss: (logits.T, loss),
        lambda logits, loss: (logits, logits, loss),
        lambda logits, loss: (logits.detach().to_sparse(), loss),
        lambda logits, loss: (torch.from_numpy(numpy.ones(2**16, "float16")), loss),
    ],
    ids=["no_loss", "integer", "small", "strided", "twice", "sparse", "borrowed"],
)
def test_other_outputs_are_copied_at_once(finish):
    first = prepared(finish)(X)[0]
    assert (type(first), first.dtype) == (torch.Tensor, torch.float32)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("keep", [lambda x: x, torch.detach, lambda x: x.data, lambda x: x[0]])
def test_a_tensor_that_the_model_keeps_is_copied_before_it_can_change(mode, keep):
    kept = []
    with mode():
        logits, _ = prepared(lambda *both: kept.append(keep(both[0])) or both)(X)
        kept[0].detach().zero_()
    assert torch.equal(logits, prepared()(X).logits)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_and_traces_of_the_model_get_the_copy():
    model = prepared(lambda logits, loss: Scored(logits.bfloat16(), loss)).requires_grad_(False)
    expected = model(X).logits
    torch.testing.assert_close(torch.vmap(model)(X[None]).logits[0], expected, atol=0.05, rtol=0)
    traced = torch.jit.trace(lambda x: model(x).logits, X * 0, check_trace=False)
    assert torch.equal(traced(X), expected)
    with forward_ad.dual_level():
        logits = model(forward_ad.make_dual(X, X)).logits
        assert forward_ad.unpack_dual(logits).tangent.dtype == torch.float32


@pytest.mark.parametrize("use", [id, torch.sum, Square.apply])
def test_memory_goes_with_the_last_reference(use):
    model = prepared()
    gc.disable()
    try:
        logits, loss = model(X)
        storages = [StorageWeakRef(logits._waiting[0].untyped_storage())]
        use(logits)
        if use is not id:
            assert storages[0].expired()
            storages.append(StorageWeakRef(logits.untyped_storage()))
        del logits
        assert all(storage.expired() for storage in storages)
        assert loss.requires_grad
    finally:
        gc.enable()


@pytest.mark.parametrize("use", [torch.sin, Square.apply])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_loss_built_from_it_finds_its_batch(use, frozen):
    rt = halfstep.Runtime("cpu-bf16")
    model = rt.prepare(Scorer().requires_grad_(not frozen))
    head = rt.prepare(nn.Linear(SIDE, 1))
    first, second = [model(x).logits for x in rt.prepare(DataLoader([X, X], batch_size=None))]
    for number, logits in enumerate([first, second]):
        assert waits(logits)
        loss = head(logits).sum() if frozen else use(logits).sum()
        (origin,) = rt._job.loop.origins.behind([loss]).values()
        assert [batch.number for batch in origin.batches] == [number]
