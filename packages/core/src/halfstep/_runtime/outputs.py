"""Widens a model's outputs to fp32, and puts off the large copies that nobody may ever read.

A copy waits for its first use if the model also returned a scalar, its own loss, and nothing else
holds the 16-bit tensor's memory, so that its values cannot change meanwhile.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from halfstep._protocols import Backend, optional
from halfstep._runtime.keep_fp32 import HALF_DTYPES, widen
from halfstep._tree import map_tensors, tensors_in

_LARGE = 2**16
_NO_MEMORY = (
    "This model output is copied to fp32 on its first use, and was taken by address before that. "
    "Pass `output.contiguous()` in its place."
)
_C: Any = torch._C
_SUPPORTED = all(
    hasattr(owner, name)
    for owner, names in (
        (_C, ("DisableTorchFunction", "DisableTorchFunctionSubclass", "_DisableTorchDispatch")),
        (_C, ("_DisableFuncTorch", "_are_functorch_transforms_active", "_storage_Use_Count")),
        (_C, ("_len_torch_dispatch_stack", "_swap_tensor_impl", "_set_throw_on_mutable_data_ptr")),
        (torch, ("_disable_dynamo",)),
        (Tensor, ("_make_wrapper_subclass", "_use_count")),
        (torch.UntypedStorage, ("_cdata",)),
    )
    for name in names
)
_NEED_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"),
    *("device", "get_device", "layout", "is_contiguous", "storage_offset", "_base", "_is_view"),
    *("requires_grad", "grad_fn", "is_inference"),
    *(name for name, _ in inspect.getmembers(Tensor, inspect.isgetsetdescriptor) if "is_" in name),
} - {"is_quantized"}  # `rt.save` asks this just before it refuses subclasses
_NEED_A_PLAIN_TENSOR = {
    *("numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__format__"),
    *("__reduce_ex__", "__deepcopy__", "data_ptr", "share_memory_", "is_shared"),
}
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
# Unlike `torch.compiler.disable`, this does not import the compiler along with this module.
_never_compiled: Callable[[Any], Callable[..., Any]] = getattr(
    torch, "_disable_dynamo", lambda f: f
)
_first_use = threading.RLock()


def widen_outputs(outputs: Any, backend: Backend) -> tuple[Any, list["Deferred"]]:
    """Once the caller has let go of `outputs`, it must call `copy_if_shared` on each deferred."""
    if isinstance(outputs, Tensor):
        return widen(outputs), []
    deferred: list[Deferred] = []

    def widen_or_defer(tensor: Tensor) -> Tensor:
        waits = _is_large(tensor) and (tensor.is_cpu or optional(backend, "outputs_stay_valid")())
        if not (waits and _can_wait(tensor) and any(map(_is_loss, tensors_in(outputs)))):
            return widen(tensor)
        deferred.append(_defer(tensor))
        return deferred[-1]

    return map_tensors(widen_or_defer, outputs), deferred


def _is_loss(tensor: Tensor) -> bool:
    return tensor.ndim == 0 and tensor.is_floating_point()


def _is_large(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype in HALF_DTYPES
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and tensor.numel() >= _LARGE
    )


def _can_wait(tensor: Tensor) -> bool:
    return (
        _SUPPORTED
        and not (_C._are_functorch_transforms_active() or _C._len_torch_dispatch_stack())
        and unpack_dual(tensor).tangent is None
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() == tensor.nbytes
        and tensor.untyped_storage().resizable()  # or it is borrowed, as from NumPy
    )


def _defer(tensor: Tensor) -> "Deferred":
    # The plain tensor joins the graph now, so its first use may come in any mode, at any time.
    shape, device = tensor.shape, tensor.device
    plain = _InPlaceOf.apply(
        tensor,
        lambda: torch.empty_strided(shape, [0] * len(shape), dtype=torch.float32, device=device),
    )
    deferred: Deferred = _InPlaceOf.apply(plain, lambda: Deferred(tensor))
    with _C.DisableTorchFunction():
        _C._set_throw_on_mutable_data_ptr(deferred)
        # This one covers reads too, but builds of torch for the CPU alone lack it.
        if refuse := getattr(_C, "_set_storage_data_ptr_access_error_msg", None):
            refuse(deferred.untyped_storage()._cdata, _NO_MEMORY)
        deferred._waiting = tensor.detach(), plain, deferred.grad_fn
    return deferred


class _InPlaceOf(torch.autograd.Function):
    """A new tensor whose gradient goes to `original`. Autograd casts it to that one's dtype."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, make: Any) -> Any:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


class Deferred(Tensor):
    """An fp32 tensor that has yet to be copied. Its first use turns it into a plain `Tensor`.

    That cannot be while torch's C++ holds it, as in a custom `Function` or a compiled one. Then it
    keeps its class and its place in the graph, and its operations run on `_wide`.
    """

    _waiting: tuple[Tensor, Tensor, Any]
    """The 16-bit values, the plain tensor that has none yet, and its own first `grad_fn`."""
    _wide: Tensor

    def __new__(cls, like: Tensor) -> "Deferred":
        return Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=torch.float32, device=like.device
        )

    def copy_if_shared(self) -> None:
        narrow, plain, _ = self._waiting
        storage = narrow.untyped_storage()
        saved = sum(each.untyped_storage() is storage for each in _saved_by_compiler(plain))
        if _C._storage_Use_Count(storage._cdata) > 2 + saved:  # 2 for `narrow` and `storage`
            _fill(self, make_plain=True)

    def as_subclass(self, cls: Any) -> Any:
        """Torch's own skips `__torch_function__`."""
        return _plain_view(self).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if not torch.compiler.is_compiling():
            if name == "grad_fn" and _is_as_made(args[0]):
                return args[0]._waiting[1].grad_fn  # every gradient will pass this node
            if name not in _NEED_NO_VALUES:
                found = [each for each in tensors_in((args, kwargs)) if type(each) is cls]
                for each in found:
                    _fill(each, make_plain=True)
                if found and not any(type(each) is cls for each in found):
                    return func(*args, **kwargs)
                if func == _SET_DATA and type(args[0]) is cls:
                    args[0]._wide = args[1].detach()
                    return _mirror(args[0])
        if name in _NEED_A_PLAIN_TENSOR or any(each not in (cls, Tensor) for each in types):
            args, kwargs = map_tensors(_plain_view, (args, kwargs))
            return func(*args, **kwargs)
        with _C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @_never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wide_args, wide_kwargs = map_tensors(_values_of, (args, kwargs or {}))
        result = func(*wide_args, **wide_kwargs)
        if not args or type(args[0]) is not cls or result is not wide_args[0]:
            return result
        _mirror(args[0])  # its shape may have changed
        return args[0]

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        _fill(self)
        return ["_wide"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "Deferred":
        deferred = Deferred(inner["_wide"])
        deferred._wide = inner["_wide"]
        return deferred

    def _stable_hash_for_caching(self) -> str:
        """The compiler warns about a subclass without it."""
        return repr((self.shape, self.stride(), self.dtype, self.device, self.requires_grad))


def _is_as_made(tensor: Deferred) -> bool:
    """A `Function` that returns it, as a reentrant checkpoint may, gives it another node."""
    with _C.DisableTorchFunction():
        return "_waiting" in vars(tensor) and tensor.grad_fn is tensor._waiting[2]


def _saved_by_compiler(plain: Any) -> list[Tensor]:
    """A compiled backward may keep the output. No other code can reach what it keeps."""
    node = plain.grad_fn and plain.grad_fn.next_functions[0][0]
    if type(node).__name__ != "CompiledFunctionBackward":
        return []
    saved = getattr(node, "_raw_saved_tensors", ())
    unhooked = [each.data for each in saved if getattr(each, "unpack_hook", True) is None]
    return [each for each in unhooked if type(each) is Tensor and each.layout == torch.strided]


@_never_compiled
def _fill(tensor: Any, make_plain: bool = False) -> None:
    if "_waiting" not in vars(tensor):
        return
    with _first_use, _unobserved(tensor):
        if "_waiting" not in vars(tensor):  # another thread came first
            return
        narrow, plain, _ = tensor._waiting
        if make_plain and tensor._use_count() == 1 and _is_as_made(tensor):
            plain.data = _copy(narrow)
            # `torch.utils.swap_tensors` refuses a tensor with weak references. Here they stay true.
            _C._swap_tensor_impl(tensor, plain)
            tensor.__class__, plain.__class__ = Tensor, Deferred
        else:
            tensor._wide = _copy(narrow)
            _mirror(tensor)
        del tensor._waiting


def _mirror(tensor: Deferred) -> None:
    """Give the wrapper `_wide`'s shape and address, for kernels that take raw pointers."""
    if type(wide := tensor._wide) is Tensor:  # and not the compiler's stand-in
        with _unobserved(tensor):
            storage = wide.untyped_storage()[:]  # the compiler refuses the very same storage
            tensor.data = wide.new().set_(storage, wide.storage_offset(), wide.shape, wide.stride())


def _copy(narrow: Tensor) -> Tensor:
    """On the stream that computed `narrow`, which alone may reuse its memory."""
    if narrow.is_cpu or (reader := torch.accelerator.current_stream(narrow.device)).stream_id == 0:
        return narrow.float()
    default = torch.Stream(0, reader.device_index, reader.device_type)
    with default:
        wide = narrow.float()
    reader.wait_stream(default)
    return wide


@contextmanager
def _unobserved(tensor: Tensor) -> Iterator[None]:
    """The copy belongs to the model's call, and not to the modes in which it is first read."""
    with (
        _C.DisableTorchFunction(),
        torch.inference_mode(tensor.is_inference()),
        _C._DisableFuncTorch(),
        _C._DisableTorchDispatch(),
    ):
        yield


def _values_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    _fill(tensor)
    return tensor._wide


@_never_compiled
def _plain_view(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return tensor.view(tensor.shape) if type(tensor) is Deferred else tensor


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name
