"""What `CpuBackend.autocast()` returns: torch's autocast, with the fast path switched on or off."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from halfstep_cpu_bf16 import _dispatch
from halfstep_cpu_bf16._dynamo import hide_from_dynamo

Context = AbstractContextManager[Any]

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "matmul")
_HEAVY_FUNCTIONS = (
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _PRODUCTS),
    *(getattr(torch, f"{kind}{n}d") for kind in ("conv", "conv_transpose") for n in (1, 2, 3)),
    Tensor.__matmul__,
    torch.einsum,
    functional.linear,
    functional.scaled_dot_product_attention,
)


@hide_from_dynamo
def autocast(stock: Callable[[], Context], fast_path: bool) -> Context:
    if torch.compiler.is_dynamo_compiling():
        return _traced(stock) if fast_path else stock()
    # Inside another backend's context, the fast path may have to be switched off.
    return _Autocast(stock, fast_path) if fast_path or _dispatch.is_on() else stock()


class _Autocast(ContextDecorator):
    """Like `torch.autocast`, one of these can be entered again and again, or decorate."""

    def __init__(self, stock: Callable[[], Context], fast_path: bool) -> None:
        self._stock = stock
        self._fast_path = fast_path
        self._entered: list[tuple[Context, bool]] = []

    def _recreate_cm(self) -> "_Autocast":
        return _Autocast(self._stock, self._fast_path)

    @hide_from_dynamo
    def __enter__(self) -> None:
        stock = self._stock()
        self._entered.append((stock, _dispatch.switch(self._fast_path)))
        stock.__enter__()

    @hide_from_dynamo
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        stock, before = self._entered.pop()
        _dispatch.switch(before)
        stock.__exit__(kind, error, traceback)


@contextmanager
def _traced(stock: Callable[[], Context]) -> Iterator[None]:
    with stock(), _WidenInTrace():
        yield


class _WidenInTrace(TorchFunctionMode):
    """The fast path for a context that is entered inside a compiled function.

    Dynamo cannot trace the switch, but it writes what this mode does into the graph.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _HEAVY_FUNCTIONS or not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if _is_float(value)]
        lowered = all(tensor.is_cpu and tensor.dtype != torch.float64 for tensor in tensors)
        if func is torch.einsum:
            lowered = lowered and _contracts(args[0])
        if not tensors or not lowered or "out" in kwargs:
            return func(*args, **kwargs)
        dtype = torch.get_autocast_dtype("cpu")

        def rounded(value: Any) -> Any:
            return value.to(dtype).float() if _is_float(value) else value

        with torch.autocast("cpu", enabled=False):
            result = func(*map(rounded, args), **{key: rounded(kwargs[key]) for key in kwargs})
        return result.to(dtype)


def _contracts(equation: Any) -> bool:
    """Whether an einsum sums over products. Autocast lowers no other, such as an outer product."""
    if not isinstance(equation, str):
        return False
    inputs, _, output = equation.partition("->")
    first, _, others = inputs.partition(",")
    return any(label.isalpha() and label in others and label not in output for label in first)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
