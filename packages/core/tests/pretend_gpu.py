"""A pretend GPU: real values, CUDA's rules for devices, and a record of each wait by the host.

Its tensors are plain ones on torch's spare device type, over the CPU's memory. Each operation runs
at once as the CPU's kernel, but the host sees a result only when CUDA would promise it.
`install` cannot be undone, so tests reach the device through pretend_gpu_runner.py.

It has no streams, sparse tensors, FSDP2 or `torch.compile`, and pins only by `Tensor.pin_memory`.
"""

import contextlib
import dataclasses
import functools
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch._C import DispatchKey
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from halfstep.backends import EagerBackend

aten = torch.ops.aten

DEVICE = "pretend"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


class PretendBackend(EagerBackend):
    name = device_type = DEVICE

    def select_device(self):
        return torch.device(DEVICE, 0)

    def transfer(self, tensor):
        return tensor.to(self.device, non_blocking=True)


# The queue, and the waits for it


class BlockingWait(NamedTuple):
    kind: str
    """One of "read", "upload" and "synchronize"."""
    place: str
    """The innermost file:line outside torch."""


class EventWait(NamedTuple):
    queued_after: int
    """Operations that keep the device busy meanwhile. With 0, the wait drains the queue."""
    place: str


@dataclasses.dataclass
class Waits:
    blocking: list[BlockingWait] = dataclasses.field(default_factory=list)
    events: list[EventWait] = dataclasses.field(default_factory=list)
    operations: list[str] = dataclasses.field(default_factory=list)
    """What the device was given, by name. Views and allocations are no work for it."""


class _Queue:
    """The device's one stream. It gets no further than the host has waited for."""

    def __init__(self):
        self.length = self.finished = 0
        self.counts = []
        self.capture = None
        """The graph of pretend_graphs.py that takes all work for now."""
        self._downloads = []

    def add(self, name):
        if self.capture is not None:
            return
        self.length += 1
        for waits in self.counts:
            waits.operations.append(name)

    def download(self, target, source):
        self._downloads.append((self.length, target, source.clone()))
        if target.dtype == torch.bool:
            target.copy_(source == 0)
        elif target.is_floating_point() or target.is_complex():
            target.fill_(torch.nan)
        else:
            target.fill_(torch.iinfo(target.dtype).max)

    def block(self, kind):
        self._require_no_capture()
        for waits in self.counts:
            waits.blocking.append(BlockingWait(kind, _caller()))
        self._finish(self.length)

    def wait_for(self, position):
        self._require_no_capture()
        for waits in self.counts:
            waits.events.append(EventWait(self.length - position, _caller()))
        self._finish(position)

    def _require_no_capture(self):
        if self.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def _finish(self, position):
        self.finished = max(self.finished, position)
        while self._downloads and self._downloads[0][0] <= position:
            _, target, values = self._downloads.pop(0)
            with torch.inference_mode():  # which may write to any tensor
                target.copy_(values)


_queue = _Queue()


@contextlib.contextmanager
def count_waits():
    """Gives the block's `Waits`, which fill as it runs."""
    waits = Waits()
    _queue.counts.append(waits)
    try:
        yield waits
    finally:
        _queue.counts.pop()


class Event:
    """Takes the place of `torch.Event`, which a device written in Python cannot serve."""

    def __init__(self, device=None, **options):
        if device is not None and torch.device(device).type != DEVICE:
            raise RuntimeError(f"The {device} device has no events.")
        self._position = None

    def record(self, stream=None):
        self._position = _queue.length

    def query(self):
        return self._position is None or self._position <= _queue.finished

    def synchronize(self):
        if self._position is not None:
            _queue.wait_for(self._position)


def _caller():
    hidden = (f"{Path(torch.__file__).parent}/", __file__, contextlib.__file__)
    # Backward has a thread of its own, as on CUDA, where there may be no frame but ours.
    for top in sys._getframe(), sys._current_frames()[threading.main_thread().ident]:
        for frame, line in traceback.walk_stack(top):
            if not frame.f_code.co_filename.startswith(hidden):
                path = Path(frame.f_code.co_filename)
                return f"{path.parent.name}/{path.name}:{line}"
    return "torch"


# Memory


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, storage, *layout)


def _device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(DEVICE, 0), memory.nbytes()
    )
    storage.memory = memory  # torch keeps a storage's attributes for as long as any tensor needs it
    return storage


def _new_storage(cls, *args, **options):
    """Torch would ask the device's allocator, and a device written in Python has none."""
    if torch.device(options.get("device") or "cpu").type == DEVICE:
        return _device_storage(cls(*args))
    return torch._C.StorageBase.__new__(cls, *args, **options)


def _device_view(host):
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, _device_storage(host.untyped_storage()), host)


def _host_view(tensor):
    storage = tensor.untyped_storage()
    memory = storage if tensor.is_cpu else storage.memory
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), memory, tensor)


def _pin(tensor, device=None):
    pinned = tensor if _is_pinned(tensor) else tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "pinned")


def _copy(target, source, non_blocking=False):
    _queue.add("copy_")
    into, values = _host_view(target), _host_view(source)
    # A download overlaps only into pinned memory.
    if target.is_cpu and non_blocking and _is_pinned(target):
        _queue.download(into, values)
        return target
    if target.is_cpu or (source.is_cpu and not non_blocking):
        _queue.block("read" if target.is_cpu else "upload")
    _execute(aten.copy_.default, (into, values), {})
    return target


def _to_copy(source, *, non_blocking=False, memory_format=None, **options):
    options = {name: value for name, value in options.items() if value is not None}
    target = torch.empty_like(source, memory_format=memory_format, **options)
    if target.is_meta:
        return target
    return _copy(_pin(target) if target.is_cpu and non_blocking else target, source, non_blocking)


# Operations

_NO_WORK = {"empty", "empty_strided", "resize_"}
_READS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}


def _run(op, *args, **kwargs):
    """The device's kernel for `op`: the CPU's, on the same memory."""
    name, schema = op.overloadpacket.__name__, op._schema
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    tensors = [leaf for leaf in tree_leaves(named) if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_cpu for tensor in tensors):
        if name.startswith("_foreach"):  # CUDA too goes tensor by tensor then
            return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        _check_devices(op, named)
    if named.get("generator") is not None:
        raise RuntimeError(f"Expected a '{DEVICE}' device type for generator but found 'cpu'")
    if name not in _NO_WORK:
        _queue.add(name)
    if kind := _hidden_wait(name, named):
        _queue.block(kind)

    views = {id(tensor): _host_view(tensor) for tensor in tensors if not tensor.is_cpu}
    args, kwargs = tree_map_only(torch.Tensor, lambda t: views.get(id(t), t), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    result = _execute(op, args, kwargs)

    given = {id(views[id(tensor)]): tensor for tensor in tensors if not tensor.is_cpu}

    def on_device(host):
        tensor = given.get(id(host))
        if tensor is None:
            return _device_view(host)
        if (tensor.data_ptr(), tensor.shape) != (host.data_ptr(), host.shape):  # it was resized
            _point(tensor, _device_storage(host.untyped_storage()), host)
        return tensor

    return tree_map_only(torch.Tensor, on_device, result)


def _execute(op, args, kwargs):
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    with _module.drawing() if seeded else contextlib.nullcontext(), _without_cpu_autocast():
        if _queue.capture is None:
            return op(*args, **kwargs)
        return _queue.capture.add(op, args, kwargs)


def _without_cpu_autocast():
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(DispatchKey.AutocastCPU))


def _check_devices(op, named):
    """The CPU may supply indices, and a lone number that is only read."""
    name = op.overloadpacket.__name__
    for argument in op._schema.arguments:
        value = named.get(argument.name)
        if not any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves(value)):
            continue
        if name in _INDEXING:
            allowed = argument.name == "indices" or (argument.name == "values" and value.ndim == 0)
        elif name.startswith(("_fused", "_amp")):
            allowed = argument.name == "lr"
        else:
            allowed = isinstance(value, torch.Tensor) and value.ndim == 0 and not argument.is_write
        if not allowed:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {argument.name} of {op} is "
                f"on the cpu and others are on {DEVICE}:0"
            )


def _hidden_wait(name, named):
    """The wait inside CUDA's kernel, if it has one: mostly to learn the size of its result."""
    if name in _INDEXING:
        indices = [index for index in named["indices"] if index is not None]
        masked = any(index.dtype == torch.bool for index in indices)
        host_value = "values" in named and named["values"].is_cpu
        if any(index.is_cpu for index in indices) or (host_value and not masked):
            return "upload"
        return "read" if masked and not host_value else None  # with both, it is a masked_fill_
    reads = (
        name in _READS
        or (name == "repeat_interleave" and named.get("output_size") is None)
        or (name in ("masked_fill_", "index_fill_") and _is_on_device(named["value"]))
    )
    return "read" if reads else None


def _set_item(tensor, index, value):
    """For CUDA alone, torch puts a number on the host first."""
    if _is_on_device(tensor) and isinstance(value, (int, float)):
        value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
    torch._C.TensorBase.__setitem__(tensor, index, value)


def _run_collective(op, *args):
    """gloo does the work. As with NCCL, it counts as one more operation, and as no wait."""
    _queue.add(op.overloadpacket.__name__)
    result = op(*tree_map_only(torch.Tensor, _host_view, args))
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()
    done = torch.futures.Future()
    done.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _run_barrier(tensor, group, device_ids, *rest):
    _queue.block("synchronize")
    return torch.ops.c10d.barrier(_host_view(tensor), group, [], *rest)


# Autocast, with the common entries of CUDA's lists

_IN_16_BITS = (
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "convolution", "prelu"),
    *("conv_transpose2d.input", "conv_transpose3d.input", "scaled_dot_product_attention"),
)
_IN_FP32 = (
    *("nll_loss", "nll_loss2d", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy_with_logits", "cosine_similarity", "layer_norm", "group_norm"),
    *("exp", "expm1", "log", "log1p", "log2", "reciprocal", "rsqrt", "softplus", "logsumexp"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softmax.int", "log_softmax.int"),
    *("sum", "sum.dim_IntList", "prod", "prod.dim_int", "cumsum", "cumprod", "linalg_vector_norm"),
)


def _run_autocast(op, narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE) if narrow else torch.float32

    def cast(tensor):
        eligible = _is_on_device(tensor) and tensor.is_floating_point()
        return tensor.to(dtype) if eligible and tensor.dtype != torch.float64 else tensor

    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(DispatchKey.AutocastPrivateUse1)
    ):
        return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)


# Installation


class _DeviceModule:
    """What `torch.get_device_module` gives."""

    Event = Event
    _initialized = True  # or torch.utils.checkpoint would not restore the generator

    def __init__(self):
        self._generator = torch.Generator()

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        _queue.block("synchronize")

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        self._generator.manual_seed(seed ^ 1 << 31)  # a GPU draws other numbers than the CPU

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, state, device=None):
        self._generator.set_state(state)

    @contextlib.contextmanager
    def drawing(self):
        """Lends the device's generator to the CPU's kernels."""
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.get_rng_state())
        try:
            yield
        finally:
            self.set_rng_state(torch.get_rng_state())
            torch.set_rng_state(host_state)


_module = _DeviceModule()


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _kernels():
    """Torch composes the other operations from these."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
        whole = name.startswith(("_foreach", "bitwise_and"))
        whole |= name in ("convolution", "convolution_backward")
        if namespace == "aten" and (on_cpu or whole):
            op = _overload(name)
            if op.is_view or name.startswith(("set_.source", "is_set_to")):  # these touch no values
                yield op, functools.partial(op._op_dk, DispatchKey.CPU)
            else:
                yield op, functools.partial(_run, op)
    yield aten.copy_.default, _copy
    yield aten._to_copy.default, _to_copy
    # So that `module.to` keeps parameters, and their ties, as it does on CUDA.
    yield aten._has_compatible_shallow_copy_type.default, lambda old, new: old.layout == new.layout
    for name in "allreduce_", "allgather_", "broadcast_":
        op = getattr(torch.ops.c10d, name).default
        yield op, functools.partial(_run_collective, op)
    yield torch.ops.c10d.barrier.default, _run_barrier


@functools.cache  # which also keeps the library, and so its kernels, alive
def install():
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _module)
    torch.Event = Event
    torch.UntypedStorage.__new__ = _new_storage
    torch.accelerator.synchronize = _module.synchronize
    torch.Tensor.__setitem__ = _set_item
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin, _is_pinned

    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that c10d's kernels are replaced
        for op, kernel in _kernels():
            libraries[op.namespace].impl(op, kernel, "PrivateUse1")
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_IN_16_BITS, *_IN_FP32):
        kernel = functools.partial(_run_autocast, _overload(name), name in _IN_16_BITS)
        libraries["aten"].impl(name, kernel, "AutocastPrivateUse1")
    return libraries
