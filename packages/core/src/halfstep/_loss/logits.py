"""What a model's head returns in place of its logits.

The model's own code goes on with it: scales it, caps it, shifts it, and hands it to
`cross_entropy`, which then computes the loss in chunks. So no model needs code of its own here,
and anything else that one does with its logits is an error.
"""

import dataclasses
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from halfstep._loss.linear import Settings

Step = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """One call of a linear head."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    loss: Callable[["Logits", Tensor, Settings], Tensor]
    refuse: Callable[[str], NoReturn]


class Logits:
    """They stand for `outer * tanh(inner * head(hidden))`, or with no `outer` the inner product."""

    def __init__(
        self,
        head: Head,
        hidden: Tensor,
        inner: float = 1.0,
        outer: float | None = None,
        steps: tuple[Step, ...] = (),
    ) -> None:
        self.head, self.hidden, self._inner, self._outer = head, hidden, inner, outer
        self.steps = steps
        """What the model did to their values, in its own words."""
        self.shape = torch.Size((*hidden.shape[:-1], len(head.weight)))
        self.ndim, self.device, self.dtype = hidden.ndim, hidden.device, head.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *_: Any, **__: Any) -> "Logits":
        """The loss is computed in fp32 and on the head's device, whatever is asked for."""
        return self

    contiguous = to

    # Their values

    def __mul__(self, factor: Any) -> "Logits":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self._scaled(operator.truediv, divisor)

    def tanh(self) -> "Logits":
        if self._outer is not None:
            self.head.refuse("it caps its logits twice")
        return Logits(self.head, self.hidden, self._inner, 1.0, (*self.steps, torch.tanh))

    def _scaled(self, apply: Callable[[Any, Any], Any], number: Any) -> "Logits":
        if not (isinstance(number, numbers.Real) and float(number) > 0):
            self.head.refuse("it scales its logits by something other than a positive number")
        steps = (*self.steps, lambda logits: apply(logits, number))
        if self._outer is None:
            return Logits(self.head, self.hidden, apply(self._inner, number), None, steps)
        return Logits(self.head, self.hidden, self._inner, apply(self._outer, number), steps)

    # Their tokens

    def view(self, *shape: Any) -> "Logits":
        *tokens, classes = torch.empty(self.shape, device="meta").view(*shape).shape
        if classes != self.shape[-1]:
            self.head.refuse("it rearranges the classes of its logits")
        return self._of(self.hidden.reshape(*tokens, self.hidden.shape[-1]))

    reshape = view

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Logits":
        return self.view(torch.empty(self.shape, device="meta").flatten(start_dim, end_dim).shape)

    def __getitem__(self, index: Any) -> "Logits":
        parts = index if isinstance(index, tuple) else (index,)
        used = sum(p.ndim if getattr(p, "dtype", None) is torch.bool else 1 for p in parts)
        reaches_classes = used >= self.ndim or any(part is Ellipsis for part in parts)
        if reaches_classes and not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
            self.head.refuse("it picks among the classes of its logits")
        return self._of(self.hidden[index])

    def _of(self, hidden: Tensor) -> "Logits":
        return Logits(self.head, hidden, self._inner, self._outer, self.steps)

    # Their loss

    def _cross_entropy(
        self,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **others: Any,
    ) -> Tensor:
        plain = self.ndim == 2 and not target.is_floating_point()
        if not plain or any(value is not None for value in others.values()):
            self.head.refuse("its cross-entropy has class weights, soft labels or more dimensions")
        scale = self._inner * (self._outer or 1.0)
        settings = Settings(
            self.dtype, ignore_index, reduction, label_smoothing, self._outer, scale
        )
        return self.head.loss(self, target, settings)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        served: Any = {functional.cross_entropy: cls._cross_entropy, torch.tanh: cls.tanh}.get(func)
        if served and isinstance(args[0], cls):
            return served(*args, **kwargs or {})
        given = [*args, *(kwargs or {}).values()]
        given += [each for many in given if isinstance(many, (list, tuple)) for each in many]
        return next(each for each in given if isinstance(each, cls))._refuse(func.__name__)

    def __getattr__(self, name: str) -> Any:
        if name == "float":  # as a method, it would hide the type from the annotations above
            return self.to
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"With fuse_loss=True there are no logits, so none have {name}.")
        return lambda *_, **__: self._refuse(name)

    def __add__(self, *_: Any) -> NoReturn:
        self._refuse("arithmetic other than scaling")

    __radd__ = __sub__ = __rsub__ = __pow__ = __neg__ = __matmul__ = __setitem__ = __add__

    def _refuse(self, operation: str) -> NoReturn:
        self.head.refuse(f"it needs its logits for {operation}")
