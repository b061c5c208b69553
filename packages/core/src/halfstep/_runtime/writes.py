"""Notes what is written to tensors on the meta device, so that it can be done again with values."""

import contextlib
import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep._tree import map_tensors, tensors_in

_NOTES, _COUNT = "_halfstep_writes", "_halfstep_write_count"
AS_BUILT = "_halfstep_as_built"
"""Where a module keeps its meta parameters until it is prepared."""
_OVERWRITE = {"fill_", "zero_", "copy_", "normal_", "uniform_"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty"}
_IS_META = inspect.getattr_static(Tensor, "is_meta").__get__
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__


@dataclass(eq=False)
class Write:
    operation: str | None = None
    """Its name in torch. None stands for a write that cannot be done again."""
    view: tuple[Any, ...] = ()
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    def looks(self) -> object:
        """Equal for two writes that give the same kind of values."""
        return map_tensors(Tensor.size, (self.operation, self.view, self.args, self.kwargs))

    def repeat_on(self, whole: Tensor) -> None:
        args, kwargs = map_tensors(lambda t: t.to(whole.device), (self.args, dict(self.kwargs)))
        operation = operator.attrgetter(str(self.operation))(torch.ops)
        operation(whole.as_strided(*self.view), *args, **kwargs)


def writes_of(tensor: Tensor) -> list[Write] | None:
    """Since it was last overwritten whole, or None if nobody was looking."""
    # A view shares the storage's list, and a parameter keeps its own through a change of dtype.
    known = vars(tensor) | vars(tensor.untyped_storage())
    unseen = tensor._version > vars(tensor).get(_COUNT, known.get(_COUNT, 0))
    return None if _NOTES not in known else known[_NOTES] + [Write()] * unseen


def stop_noting(parameter: Tensor) -> None:
    """Any later write then shows in autograd's count of them."""
    vars(parameter)[_COUNT] = parameter._version


def start_as(twin: Tensor, values: Tensor) -> None:
    """Note that a meta tensor stands for these values. It holds them only if they vary."""
    notes = vars(twin)[_NOTES] = _notes_on(twin)
    if values.numel() and vars(values.untyped_storage()).get(_NOTES) != []:
        values = values.detach()
        first = values[(0,) * values.ndim].clone()
        is_constant = bool(torch.equal(values, first.expand_as(values)))
        notes.append(Write("aten.copy_.default", _view(twin), (first if is_constant else values,)))


@contextlib.contextmanager
def noting_writes() -> Iterator[None]:
    with _SkippedWrites(), _Writes():
        yield


class _Writes(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return result
        if not op._schema.is_mutable:
            for made in filter(_has_storage, tensors_in(result)):
                if name in _UNWRITTEN:
                    _notes_on(made)
                elif made.is_meta:
                    copies = name in ("clone", "_to_copy") and made.is_contiguous()
                    _notes_on(made)[:] = _as_copied(args[0]) if copies else [Write()]
            return result
        for target in filter(_has_storage, tensors_in(kwargs.get("out", args[:1]))):
            if not target.is_meta:
                vars(target.untyped_storage()).pop(_NOTES, None)
                continue
            notes, whole, kept = (
                _notes_on(target),
                _is_whole(target),
                vars(target.untyped_storage()),
            )
            kept[_COUNT] = kept.get(_COUNT, 0) + 1
            if name == "copy_" and whole and args[1].shape == target.shape:
                notes[:] = _as_copied(args[1])
                continue
            if name in _OVERWRITE and whole:
                notes.clear()
            known = (
                args
                and target is args[0]
                and not any(t.is_meta for t in tensors_in((args[1:], kwargs)))
            )
            rest = tuple((key, value) for key, value in kwargs.items() if key != "generator")
            own = map_tensors(Tensor.clone, args[1:])
            notes.append(Write(str(op), _view(target), own, rest) if known else Write())
        return result


class _SkippedWrites(TorchFunctionMode):
    """Some of `torch.nn.init`, such as `trunc_normal_`, only ask whether a tensor is meta."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__ and isinstance(args[2], (int, float)):
            # torch would put the number on the meta device, and so lose it.
            args = *args[:2], torch.tensor(args[2], dtype=args[0].dtype, device="cpu")
        elif func == _SET_DATA and args[0].is_meta and not args[1].is_meta:
            args = args[0], args[1].contiguous().to("meta")  # a copy, whose notes hold the values
        result = func(*args, **(kwargs or {}))
        if func == _IS_META and result and _has_storage(args[0]):
            _notes_on(args[0]).append(Write())
        return result


def _as_copied(source: Tensor) -> list[Write]:
    if not source.is_meta:
        return [
            Write("aten.copy_.default", _view(source.contiguous(), 0), (source.detach().clone(),))
        ]
    notes = writes_of(source) if _is_whole(source) else None
    return [Write()] if notes is None else list(notes)


def _notes_on(tensor: Tensor) -> list[Write]:
    return vars(tensor.untyped_storage()).setdefault(_NOTES, [])


def _view(tensor: Tensor, offset: int | None = None) -> tuple[Any, ...]:
    return (
        tuple(tensor.shape),
        tensor.stride(),
        tensor.storage_offset() if offset is None else offset,
    )


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
