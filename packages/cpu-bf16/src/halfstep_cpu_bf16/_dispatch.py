"""Routes heavy ops to `_kernels`, while the switch is on and later in that code's backward.

It borrows two dispatch keys that torch leaves empty. Other ops fall through them in C++, and code
outside the context never meets them. From the top, a heavy call passes:

    the switch key   on in this thread, inside the context
    autocast         casts to 16 bits, as ever
    autograd         saves the 16-bit tensors and picks the derivative, as ever
    the kernel key   added to this one call by the switch; computes in fp32

Backward runs outside the context, so the switch also marks whatever will run there.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, _ops
from torch._ops import OpOverload
from torch.autograd.function import BackwardCFunction

from halfstep_cpu_bf16 import _kernels
from halfstep_cpu_bf16._dynamo import hide_from_dynamo

_C: Any = torch._C
# A torch that lacks one of these must fail here, where the backend can still fall back.
operator.attrgetter(
    *("_C._IncludeDispatchKeyGuard", "_C._ExcludeDispatchKeyGuard", "_C._is_fwd_grad_enabled"),
    *("_C._get_dispatch_mode", "_C._TorchDispatchModeKey.FAKE", "_C._dispatch_library"),
    *("_C._dispatch_tls_set_dispatch_key_included", "_C._dispatch_tls_is_dispatch_key_included"),
    *(f"_C._autograd._{verb}_saved_tensors_default_hooks" for verb in ("top", "pop", "push")),
    *("_C._select_conv_backend", "_C._conv_determine_backend_memory_format"),
    *("_ops._higher_order_ops", "_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS"),
)(torch)


def _key_set(*names: str) -> Any:
    sets = (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names)
    return functools.reduce(operator.or_, sets)


_SWITCH_NAME, _KERNEL_NAME = "DeferredInit", "CustomRNGKeyId"
_SWITCH, _KERNEL = _C._parse_dispatch_key(_SWITCH_NAME), _C._parse_dispatch_key(_KERNEL_NAME)
_KERNEL_SET = _key_set(_KERNEL_NAME)
_BELOW_SWITCH = _C._dispatch_keyset_full_after(_SWITCH)
_OFF_IN_KERNEL = _key_set(_SWITCH_NAME, _KERNEL_NAME, "AutocastCPU")
_PYTHON_BITS = _key_set("Python").raw_repr()
_ORDINARY_BITS = _key_set("CPU", "BackendSelect", "ADInplaceOrView", "AutogradCPU").raw_repr()

_libraries: dict[str, Any] = {}  # A registration lasts as long as its library.
_registering = threading.Lock()


def switch(on: bool) -> bool:
    """Turn the fast path on or off for this thread, and return how it was."""
    if on and _SWITCH_NAME not in _libraries:
        _register()
    before = is_on()
    _C._dispatch_tls_set_dispatch_key_included(_SWITCH, on)
    return before


def is_on() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_SWITCH)


def _register() -> None:
    with _registering:
        if _SWITCH_NAME in _libraries:
            return
        ops = (*_kernels.FUNCTIONAL, *_kernels.WRITING)
        borrow(_KERNEL_NAME, {op: functools.partial(_at_kernel, op) for op in ops})
        at_switch = {op: _product_at_switch if op in _kernels.MATMULS else _at_switch for op in ops}
        borrow(_SWITCH_NAME, {op: functools.partial(at_switch[op], op) for op in ops})


def borrow(name: str, kernels: dict[OpOverload, Any]) -> None:
    """Give an empty dispatch key these kernels, and let every other op pass it."""
    # Unlike torch.library.Library, these leave no Python finalizer to run at exit.
    everything, aten = (_C._dispatch_library("IMPL", space, "") for space in ("_", "aten"))
    everything.fallback(name, torch.library.fallthrough_kernel)
    for op, kernel in kernels.items():
        aten.impl(op.name(), name, kernel, with_keyset=True)
    # torch.cond and its like are dispatched in Python, which has no fallbacks.
    key = _C._parse_dispatch_key(name)
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher_order in _ops._higher_order_ops.values():
        higher_order.fallthrough(key)
    _libraries[name] = everything, aten


@hide_from_dynamo
def _product_at_switch(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A tiny product is left to torch, and so are its derivatives, which are as large."""
    left, right = args[-2:]
    if right.ndim > 1 and left.numel() * right.shape[-1] < _kernels.TINY:
        return op._handle.redispatch_boxed(keys & _BELOW_SWITCH, *args, **kwargs)
    return _at_switch(op, keys, *args, **kwargs)


@hide_from_dynamo
def _at_switch(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys &= _BELOW_SWITCH
    if args[0].dtype not in _kernels.NARROW:
        return op.redispatch(keys, *args, **kwargs)
    bits = keys.raw_repr()
    # A compiler's trace stays stock, because its caches cannot tell it from a stock one.
    if bits & _PYTHON_BITS and _is_tracing():
        return op.redispatch(keys, *args, **kwargs)
    _mark_recomputation()
    _mark_enclosing_functions()
    recording = torch.is_grad_enabled()
    if bits & _PYTHON_BITS:
        # A tensor subclass or a dispatch mode will make the call anew, without our keys.
        with _C._IncludeDispatchKeyGuard(_KERNEL):
            result = op.redispatch(keys, *args, **kwargs)
    elif recording or bits & ~_ORDINARY_BITS:
        result = op.redispatch(keys | _KERNEL_SET, *args, **kwargs)
    else:  # As in backward: nothing on the way down has any work to do.
        result = _at_kernel(op, keys, *args, **kwargs)
    if recording:
        _mark_node(op, result)
    return result


@hide_from_dynamo
def _at_kernel(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_OFF_IN_KERNEL):
        if _kernels.accepts(op, args, kwargs) and not _kernels.is_few_rows(op, args):
            return _kernels.run(op, args, kwargs)
        return op(*args, **kwargs)


def _is_tracing() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def _switch_on(gradients: tuple[Tensor, ...]) -> None:
    """A node's pre-hook. The autograd engine restores the thread's keys after each node."""
    _C._dispatch_tls_set_dispatch_key_included(_SWITCH, True)


def _mark_node(op: OpOverload, result: Any) -> None:
    outputs = result if isinstance(result, tuple) else (result,)
    output: Any = next((tensor for tensor in outputs if tensor is not None), None)
    if output is None or (node := output.grad_fn) is None:
        return
    if op in _kernels.WRITING and output._base is not None:
        output._base.grad_fn.register_prehook(_switch_on)  # Writing to a view rebases the node.
    else:
        node.register_prehook(_switch_on)


def _mark_enclosing_functions() -> None:
    """Mark the custom autograd Functions whose forward is running.

    A reentrant checkpoint and a compiled graph are such Functions. Their ops get no nodes, and
    nothing but the call stack leads to the Function's own.
    """
    if _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return  # A Function's forward turns forward-mode AD off.
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] not in ((), ("self",)):
            node: Any = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, BackwardCFunction):
                if _switch_on in node.metadata:
                    return
                node.metadata[_switch_on] = node.register_prehook(_switch_on)
        frame = frame.f_back


def _mark_recomputation() -> None:
    """Mark the active saved-tensor hooks: a non-reentrant checkpoint recomputes in its hook."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[1], "func", None) is _unpack_switched_on:
        return
    pack, unpack = hooks
    _C._autograd._pop_saved_tensors_default_hooks()
    _mark_recomputation()  # Checkpoints nest.
    _C._autograd._push_saved_tensors_default_hooks(
        pack, functools.partial(_unpack_switched_on, unpack)
    )


def _unpack_switched_on(unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    with _C._IncludeDispatchKeyGuard(_SWITCH):
        return unpack(packed)
