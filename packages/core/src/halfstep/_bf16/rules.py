"""The arithmetic of each update, in plain torch.

A rule takes fp32 tensors of one shape, and then scalars. It returns new values for its first
tensors. It uses no operation that may round once or twice depending on where in a tensor an
element falls, such as `lerp` or `addcmul`, so a result does not depend on the number of threads.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Scalar = Any
"""A float, or a 0-d tensor."""


class Adam(NamedTuple):
    factor: Scalar
    """Loss scale, weight and clip in one."""
    sign: Scalar
    l2: Scalar | None
    shrink: Scalar
    """1 less the decoupled weight decay."""
    mean_rate: Scalar
    square_rate: Scalar
    step_size: Scalar
    root_correction: Scalar
    eps: Scalar


class Sgd(NamedTuple):
    factor: Scalar
    sign: Scalar
    l2: Scalar | None
    lr: Scalar
    momentum: Scalar
    gain: Scalar
    """1 less the dampening."""
    of_velocity: Scalar
    of_slope: Scalar
    """The step is made of these two shares, which tell Nesterov's momentum from the plain one."""


def adam(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, at: Adam
) -> tuple[Tensor, ...]:
    gradient, mean, square = _moments(weight, gradient, mean, square, at)
    return _descend(weight, mean, square, at), gradient, mean, square


def amsgrad(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, peak: Tensor, at: Adam
) -> tuple[Tensor, ...]:
    gradient, mean, square = _moments(weight, gradient, mean, square, at)
    peak = torch.maximum(peak, square)
    return _descend(weight, mean, peak, at), gradient, mean, square, peak


def sgd(weight: Tensor, gradient: Tensor, at: Sgd) -> tuple[Tensor, ...]:
    gradient, slope = _slope(weight, gradient, at)
    return weight - slope * at.lr, gradient


def momentum(weight: Tensor, gradient: Tensor, velocity: Tensor, at: Sgd) -> tuple[Tensor, ...]:
    gradient, slope = _slope(weight, gradient, at)
    velocity = velocity * at.momentum + slope * at.gain
    return weight - (velocity * at.of_velocity + slope * at.of_slope) * at.lr, gradient, velocity


def add(total: Tensor, term: Tensor, _: tuple[()]) -> tuple[Tensor, ...]:
    return (total + term,)


def assign(target: Tensor, source: Tensor, _: tuple[()]) -> tuple[Tensor, ...]:
    return (source,)


def clear(target: Tensor, _: tuple[()]) -> tuple[Tensor, ...]:
    return (torch.zeros_like(target),)


_ADAM = Adam(0.7, -1.0, 0.1, 0.999, 0.1, 0.001, 0.01, 1.3, 1e-3)
_SGD = Sgd(0.7, 1.0, None, 0.01, 0.9, 0.8, 0.6, 0.5)
SAMPLES: list[tuple[Any, Any, list[torch.dtype]]] = [
    (adam, _ADAM, [torch.bfloat16] * 4),
    (amsgrad, _ADAM._replace(l2=None), [torch.bfloat16] * 5),
    (sgd, _SGD._replace(l2=0.1), [torch.bfloat16] * 2),
    (momentum, _SGD, [torch.bfloat16] * 3),
    (add, (), [torch.bfloat16] * 2),
    (assign, (), [torch.bfloat16, torch.float32]),
    (clear, (), [torch.bfloat16]),
]
"""Each rule with scalars to try it on, and its tensors' dtypes."""


def _slope(weight: Tensor, gradient: Tensor, at: Adam | Sgd) -> tuple[Tensor, Tensor]:
    gradient = gradient * at.factor
    slope = gradient * at.sign
    return gradient, slope if at.l2 is None else slope + weight * at.l2


def _moments(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, at: Adam
) -> tuple[Tensor, ...]:
    gradient, slope = _slope(weight, gradient, at)
    mean = mean + (slope - mean) * at.mean_rate
    return gradient, mean, square + (slope * slope - square) * at.square_rate


def _descend(weight: Tensor, mean: Tensor, square: Tensor, at: Adam) -> Tensor:
    return weight * at.shrink - mean * at.step_size / (square.sqrt() * at.root_correction + at.eps)
