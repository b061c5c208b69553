"""What a backend provides. Core owns the order of a step; these are its operations.

The protocols hold what every backend must have. The `Optional...` classes hold the rest of what
core asks for, each member with the default that stands in where a backend lacks it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._precision import Precision

ReduceOp = Literal["sum", "mean", "min", "max"]
T = TypeVar("T")


@runtime_checkable
class Scaler(Protocol):
    """Loss scaling, with the methods of `torch.amp.GradScaler`."""

    def scale(self, outputs: T) -> T: ...
    def unscale_(self, optimizer: Optimizer) -> None: ...
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any: ...
    def update(self, new_scale: float | Tensor | None = None) -> None: ...
    def get_scale(self) -> float: ...
    def is_enabled(self) -> bool: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...

    def advance(self, overflowed: bool) -> None:
        """Like `update`, for a caller that checked the gradients itself."""

    def at_floor(self) -> bool:
        """Whether the scale can back off no further."""


@runtime_checkable
class Collectives(Protocol):
    """The primitives between ranks. All ranks pass equal shapes, and inputs are not changed.

    A tensor may be on the CPU or on the backend's device, and its result is in the same place.
    """

    rank: int
    local_rank: int
    world_size: int

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor: ...

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked along a new first dimension."""

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor: ...
    def barrier(self) -> None: ...

    def close(self) -> None:
        """Leave the job. A process group that someone else opened stays open."""


class GradientSlot(Protocol):
    """Where a gradient accumulates. A parameter is one."""

    @property
    def grad(self) -> Tensor | None: ...
    @grad.setter
    def grad(self, value: Tensor | None) -> None: ...
    def register_hook(self, hook: Callable[[Tensor], Tensor]) -> Any: ...


class Reducer(Protocol):
    """Averages one model's gradients over the ranks. Until it is asked to, they stay local."""

    def during_backward(self, last: bool, alone: bool) -> AbstractContextManager[None]:
        """Surrounds every backward. It may reduce while a window's `last` one runs.

        `alone` says that nothing can disturb that: no other model's reducer is communicating, and
        the backward starts no backward of its own, as reentrant checkpointing does.
        """

    def reduce(self) -> None:
        """Do whatever is still owed, so that each `.grad` holds the mean over the ranks."""

    def hidden_slots(self) -> Mapping[nn.Parameter, GradientSlot]:
        """Where local gradients wait, for parameters that do not keep them in `.grad`."""


class GraphRecorder(Protocol):
    """Records a device's work for `Runtime(graphs=True)`. Its graphs may share their memory."""

    def rehearsing(self) -> AbstractContextManager[None]:
        """Runs work for real, as it will be recorded, and then puts the device's generator back."""

    def record(self, function: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """The function's result, which has no values yet, and a call that computes them anew.

        A RuntimeError says that the function did something that cannot be recorded.
        """


@runtime_checkable
class Backend(Protocol):
    """One kind of hardware at one precision. Subclass `EagerBackend` to get the defaults."""

    name: str
    precision: Precision
    device: torch.device
    collectives: Collectives
    lazy: bool
    """Whether work is queued until `flush`, so that reading a value cuts the graph."""

    @classmethod
    def unavailable(cls) -> str | None:
        """Why this backend cannot run here, found without importing the vendor's library."""

    @classmethod
    def describe(cls) -> dict[str, str]:
        """Hardware and library versions, for listings and bug reports."""

    def caveat(self) -> str | None:
        """A sentence if this precision is emulated or known to be slower here."""

    def dry_run(self) -> bool:
        """Whether values are placeholders, which must be neither judged nor saved."""

    def autocast(self) -> AbstractContextManager[Any]: ...
    def make_scaler(self, **settings: float) -> Scaler: ...

    def place(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> nn.Module:
        """Move the module and convert its layers, except those named. Names and ties survive."""

    def distribute(
        self, module: nn.Module, shard: Any = False, keep_fp32: Collection[str] = ()
    ) -> Reducer:
        """Make the ranks' copies equal, or shard them, in place."""

    def tune(self, module: nn.Module, optimizer: Optimizer) -> None:
        """Apply, in place, what needs a placed model and its optimizer together."""

    def compile(self, module: nn.Module, **options: Any) -> Callable[..., Any]: ...

    def checkpoint(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run `function`, and recompute it during backward at the same precision."""

    def transfer(self, tensor: Tensor) -> Tensor:
        """Move one tensor of a batch to the device, keeping its dtype."""

    def prefetch(self, batches: Iterator[T], move: Callable[[T], T]) -> Iterator[T]:
        """Yield `move(batch)` for each batch, moving ahead of the loop where that helps.

        Only the calling thread may draw from `batches`, since drawing can communicate.
        """

    def flush(self, wait: bool = False) -> None:
        """Submit queued work, and with `wait` see it done. It must not move the generator."""

    def compile_count(self) -> int | None:
        """How many graphs the device has compiled, or None if it compiles none."""

    def seed(self, seed: int) -> None:
        """Seed the device's own generator."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's device generator and fp8 scales, as CPU tensors and plain values."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class OptionalBackend:
    """Read these through `optional`. `EagerBackend` has better answers for most."""

    precisions: tuple[Precision, ...] = ()
    """What it serves, the default first."""
    priority: ClassVar[int] = 0
    """`"auto"` takes the available backend with the highest."""
    toy_options: ClassVar[Mapping[str, Any]] = {}
    """What the small models of `halfstep check` and `halfstep demo` need to run on it."""
    shard_options: ClassVar[Mapping[str, Any]] = {}
    """What it must be made with for `Runtime(shard=True)`. It has each as an attribute too."""
    unavailable_with: Callable[[Mapping[str, Any]], str | None] | None = None
    """A class method that replaces `unavailable` when the options matter."""
    convert: Callable[[nn.Module, Collection[str]], None] | None = None
    """What `place` does to layers, in place, without moving or reading their weights.

    With it, a model that is to be sharded is never placed whole: `convert` and `distribute` get it
    with parameters on the meta device, and core then fills the shards that `distribute` has made.
    """
    graph_recorder: Callable[[], GraphRecorder] | None = None
    """Makes a recorder, with memory of its own."""
    asynchronous: bool = False
    """Whether the device runs behind the host, so that reading a value makes the host wait."""
    fused_optimizers: bool = False
    """Whether core may choose torch's fused optimizer kernels, where the device has them."""

    @staticmethod
    def bf16_kernels() -> Any:
        """The `Bf16Kernels` for bf16 weights, or None for the default. All ranks call it."""

    @staticmethod
    def check_shard(shard: Any) -> None:
        """Raise if it cannot honour this `shard=`, before core arranges the ranks for it."""

    @staticmethod
    def overwrites_gradients() -> bool:
        """Whether a later forward may reuse the memory of new gradients. Core then copies them."""
        return False

    @staticmethod
    def during_backward() -> AbstractContextManager[Any]:
        """Surrounds each backward that core runs."""
        return nullcontext()

    @staticmethod
    def during_checkpoint() -> AbstractContextManager[Any]:
        """Surrounds each save, load and export, which copy tensors to the host."""
        return nullcontext()

    @staticmethod
    def read_later(tensor: Tensor) -> Callable[[], list[float]]:
        """Start copying a vector to the host. Calling the result waits for that copy alone."""
        return tensor.tolist

    @staticmethod
    def close() -> None:
        """Give back what it holds for the job."""


class OptionalCollectives:
    timeout: float | None = None
    """In seconds, for the message when a wait runs out."""
    all_gather_on_host: Callable[[Tensor], Tensor] | None = None
    """`all_gather` for a vector of bytes on every rank's CPU, which bypasses the device's queue."""
    views_as_bytes: bool = False
    """Whether a tensor of any dtype can be viewed as bytes on the device, and sent from there."""


class OptionalReducer:
    refresh: Callable[[Collection[str]], None] | None = None
    """Take in the model's new or changed parameters, given the names of its `keep_fp32` modules.

    Without it, core calls `Backend.distribute` again.
    """
    always_reduces: bool = False
    """Whether it reduces in every backward, and not only in a window's last."""

    @staticmethod
    def placeholders() -> set[Tensor]:
        """The parameters whose `.grad` exists only because the ranks must reduce alike.

        It is the reducer's own set, which core saves and loads, and adds to after a weight of 0.
        """
        return set()

    @staticmethod
    def during_compiled_forward() -> AbstractContextManager[Any]:
        """Surrounds each call of what `Backend.compile` returned."""
        return nullcontext()

    @staticmethod
    def drop_copies() -> None:
        """Let go of gathered weights, so that the model holds its own parameters again."""

    @staticmethod
    def close() -> None:
        """Take its hooks off the model, which no longer trains through it."""


def optional(owner: object, name: str) -> Any:
    """An optional member of a backend, its collectives or a reducer, or else its default."""
    declared = (OptionalBackend, OptionalCollectives, OptionalReducer)
    default = next(getattr(each, name) for each in declared if name in vars(each))
    return getattr(owner, name, default)
