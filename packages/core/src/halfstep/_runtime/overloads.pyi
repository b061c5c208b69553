# Python's types cannot map over a function's arguments, so each usual order has an overload.
# mypy: disable-error-code="overload-overlap"
from typing import Any, TypedDict, TypeVar, overload

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from typing_extensions import TypeVarTuple, Unpack

from halfstep._data.loader import PreparedLoader
from halfstep._loop.scheduler import PreparedScheduler
from halfstep._runtime.optimizer import PreparedOptimizer

Model = TypeVar("Model", bound=Module)
Other = TypeVar("Other", bound=Module)
Objects = TypeVarTuple("Objects")
# With any fixed type in their place, a `DataLoader[Any]` would make mypy give up.
A = TypeVar("A")
B = TypeVar("B")

class Options(TypedDict, total=False):
    close_window: bool | None
    split: bool | None

class Prepare:
    @overload
    def __call__(self, a: Model, /, **options: Unpack[Options]) -> Model: ...
    @overload
    def __call__(self, a: Optimizer, /, **options: Unpack[Options]) -> PreparedOptimizer: ...
    @overload
    def __call__(self, a: LRScheduler, /, **options: Unpack[Options]) -> PreparedScheduler: ...
    @overload
    def __call__(self, a: DataLoader[A], /, **options: Unpack[Options]) -> PreparedLoader: ...
    @overload
    def __call__(
        self, a: Model, b: Optimizer, /, **options: Unpack[Options]
    ) -> tuple[Model, PreparedOptimizer]: ...
    @overload
    def __call__(
        self, a: Model, b: DataLoader[A], /, **options: Unpack[Options]
    ) -> tuple[Model, PreparedLoader]: ...
    @overload
    def __call__(
        self, a: DataLoader[A], b: DataLoader[B], /, **options: Unpack[Options]
    ) -> tuple[PreparedLoader, PreparedLoader]: ...
    @overload
    def __call__(
        self, a: Model, b: Optimizer, c: DataLoader[A], /, **options: Unpack[Options]
    ) -> tuple[Model, PreparedOptimizer, PreparedLoader]: ...
    @overload
    def __call__(
        self, a: Model, b: Optimizer, c: LRScheduler, /, **options: Unpack[Options]
    ) -> tuple[Model, PreparedOptimizer, PreparedScheduler]: ...
    @overload
    def __call__(
        self,
        a: Model,
        b: Optimizer,
        c: DataLoader[A],
        d: DataLoader[B],
        /,
        **options: Unpack[Options],
    ) -> tuple[Model, PreparedOptimizer, PreparedLoader, PreparedLoader]: ...
    @overload
    def __call__(
        self,
        a: Model,
        b: Optimizer,
        c: DataLoader[A],
        d: LRScheduler,
        /,
        **options: Unpack[Options],
    ) -> tuple[Model, PreparedOptimizer, PreparedLoader, PreparedScheduler]: ...
    @overload
    def __call__(
        self,
        a: Model,
        b: Optimizer,
        c: LRScheduler,
        d: DataLoader[A],
        /,
        **options: Unpack[Options],
    ) -> tuple[Model, PreparedOptimizer, PreparedScheduler, PreparedLoader]: ...
    @overload
    def __call__(
        self, a: Model, b: Other, c: Optimizer, d: DataLoader[A], /, **options: Unpack[Options]
    ) -> tuple[Model, Other, PreparedOptimizer, PreparedLoader]: ...
    @overload
    def __call__(
        self,
        a: Model,
        b: Optimizer,
        c: DataLoader[A],
        d: DataLoader[B],
        e: LRScheduler,
        /,
        **options: Unpack[Options],
    ) -> tuple[Model, PreparedOptimizer, PreparedLoader, PreparedLoader, PreparedScheduler]: ...
    @overload
    def __call__(
        self,
        a: Model,
        b: Optimizer,
        c: LRScheduler,
        d: DataLoader[A],
        e: DataLoader[B],
        /,
        **options: Unpack[Options],
    ) -> tuple[Model, PreparedOptimizer, PreparedScheduler, PreparedLoader, PreparedLoader]: ...
    @overload
    def __call__(
        self, a: Model, b: Other, c: Optimizer, d: Optimizer, /, **options: Unpack[Options]
    ) -> tuple[Model, Other, PreparedOptimizer, PreparedOptimizer]: ...
    @overload
    def __call__(
        self,
        a: Model,
        b: Other,
        c: Optimizer,
        d: Optimizer,
        e: DataLoader[A],
        /,
        **options: Unpack[Options],
    ) -> tuple[Model, Other, PreparedOptimizer, PreparedOptimizer, PreparedLoader]: ...
    @overload
    def __call__(self, *objects: Unpack[Objects], **options: Unpack[Options]) -> Any: ...
