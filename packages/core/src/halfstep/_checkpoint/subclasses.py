"""Tensor subclasses that wrap other tensors, through torch's flatten and unflatten protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep._checkpoint import boxes, values
from halfstep._checkpoint.tensor_files import Stored, checked_shape
from halfstep._shards import Box

_AFRESH = "Or, if it is an optimizer's state, call rt.load_weights to start that afresh."


def is_wrapper(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and _flattens(type(tensor))


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def flatten(wrapper: Any) -> tuple[dict[str, Tensor], Any]:
    """The inner tensors by name, and the context that the class needs to wrap them again."""
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def map_plain(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Apply `function` to a plain tensor, or to each one inside a wrapper."""
    if not is_wrapper(tensor):
        return function(tensor)
    inner, context = flatten(tensor)
    inner = {name: map_plain(function, each) for name, each in inner.items()}
    wrapper: Tensor = type(tensor).__tensor_unflatten__(
        inner, context, tensor.shape, tensor.stride()
    )
    return wrapper


class StoredSubclass(Stored):
    """A wrapper on the disk. Its class is looked up only when it is read."""

    is_plain = False

    def __init__(self, node: Mapping[str, Any], fetch: values.Fetch) -> None:
        self.name, self.kind, self.on_device = node["name"], str(node["class"]), node["device"]
        self.dtype, self.shape = values.DTYPES[node["dtype"]], checked_shape(node["shape"])
        self._stride = tuple(node["stride"])
        self.parts = values.decode([node["inner"], node["context"]], fetch)

    def read(self, box: Box | None = None) -> Tensor:
        if box not in (None, boxes.whole(self.shape)):
            raise ValueError(
                f"{self.name} is a {self.kind} that was saved whole, and cannot be cut into "
                f"shards. Resume without sharding. {_AFRESH}"
            )
        what = f"{self.name} is a {self.kind}"
        # The last of that name, as a notebook may have defined it more than once.
        kind = {class_name(each): each for each in _subclasses(Tensor)}.get(self.kind)
        if kind is None or not _flattens(kind):
            raise ValueError(
                f"{what}, and this process has no such class with __tensor_unflatten__. Import "
                "it before the load, from the release that the saving job used."
            )
        # Wrappers may share a part, such as a table of codes.
        inner, context = values.resolve(self.parts, lambda part, _: part.read_shared())
        misfit = f"{what}, whose data does not fit that class here"
        fix = "Use the release of it that the saving job used."
        try:
            tensor: Tensor = kind.__tensor_unflatten__(
                dict(inner), context, self.shape, self._stride
            )
            made = type(tensor), tensor.dtype, tensor.shape, sorted(flatten(tensor)[0])
        except Exception as error:
            raise ValueError(f"{misfit}: {error!r}. {fix}") from error
        if made != (saved := (kind, self.dtype, self.shape, sorted(inner))):
            raise ValueError(f"{misfit}: {saved} became {made}. {fix}")
        return tensor


class StoredShards(Stored):
    """One shard from each rank. Some are wrappers, which only their class could cut or join."""

    is_plain = False

    def __init__(self, node: Mapping[str, Any], shards: Sequence[Stored]) -> None:
        self.name, self.on_device = node["name"], node["device"]
        self.dtype, self.shape = values.DTYPES[node["dtype"]], checked_shape(node["shape"])
        self._ranks, self._by_rows, start = len(shards), {}, 0
        for shard in shards:
            if not isinstance(shard, Stored) or shard.shape[1:] != self.shape[1:]:
                raise ValueError(f"a shard of {self.name} does not fit it")
            self._by_rows[range(start, start + shard.shape[0])] = shard
            start += shard.shape[0]

    def read(self, box: Box | None = None) -> Tensor:
        rows, *rest = boxes.whole(self.shape) if box is None else box
        shard = self._by_rows.get(range(rows.start, rows.stop))
        if shard is None or tuple(rest) != boxes.whole(self.shape[1:]):
            raise ValueError(
                f"{self.name} was saved as {self._ranks} shards of a tensor subclass, which cannot "
                f"be joined or cut anew. Resume with shard=True on {self._ranks} ranks. {_AFRESH}"
            )
        return shard.read()


def _flattens(kind: Any) -> bool:
    dispatches = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return dispatches and all(hasattr(kind, f"__tensor_{x}__") for x in ("flatten", "unflatten"))


def _subclasses(kind: type) -> Iterator[Any]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
