"""Adam, AdamW and SGD on bf16 weights, each in one pass that includes the scale and the clip.

Settings and state are the optimizer's own, under torch's names, so its state dict stays torch's.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from halfstep._bf16 import rules
from halfstep._bf16.kernels import Rule
from halfstep._bf16.rounding import Rounding

Group = Mapping[str, Any]


def serves(optimizer: Optimizer) -> bool:
    stock = type(optimizer) in (Adam, AdamW, SGD)
    return stock and not any(group["differentiable"] for group in optimizer.param_groups)


def step(
    optimizer: Optimizer,
    group: Group,
    rounding: Rounding,
    factor: float | Tensor,
    applies: Tensor | None,
) -> list[Tensor]:
    """Update the group's parameters. Returns the counts of steps, which it raised by one."""
    if not (parameters := group["params"]):
        return []
    counts: list[Tensor] = []
    states: Sequence[Sequence[Tensor]]
    ages: Sequence[int]
    if is_sgd := isinstance(optimizer, SGD):
        rule: Rule = rules.momentum if group["momentum"] else rules.sgd
        states, ages = zip(*(_sgd_state(optimizer, group, p) for p in parameters), strict=True)
    else:
        rule = rules.amsgrad if group["amsgrad"] else rules.adam
        names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
        whole = [_adam_state(optimizer.state[p], names, p) for p in parameters]
        states, counts = [*map(itemgetter(*names), whole)], [state["step"] for state in whole]
        torch._foreach_add_(counts, torch.ones((), device="cpu"), alpha=1.0)  # quicker than by 1
        ages = [*map(int, map(Tensor.item, counts))]
    alike: dict[tuple[int, torch.device], list[list[Tensor]]] = defaultdict(list)
    for parameter, state, age in zip(parameters, states, ages, strict=True):
        alike[age, parameter.device].append([parameter, parameter.grad, *state])
    for (age, _), rows in alike.items():
        scalars = (_sgd_scalars if is_sgd else _adam_scalars)(group, age, factor)
        rounding.apply(rule, rows, scalars, applies)
    return counts


def _adam_state(state: dict[str, Tensor], names: list[str], parameter: Tensor) -> dict[str, Tensor]:
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state.update({name: torch.zeros_like(parameter) for name in names})
    elif not state["step"].is_cpu:
        state["step"] = state["step"].cpu()
    return state


def _adam_scalars(group: Group, step: int, factor: float | Tensor) -> rules.Adam:
    lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
    decoupled = group["decoupled_weight_decay"]
    return rules.Adam(
        factor=factor,
        sign=-1.0 if group["maximize"] else 1.0,
        l2=None if decoupled else decay or None,
        shrink=1 - lr * decay if decoupled else 1.0,
        mean_rate=1 - beta1,
        square_rate=1 - beta2,
        step_size=lr / (1 - beta1**step),
        root_correction=(1 - beta2**step) ** -0.5,
        eps=group["eps"],
    )


def _sgd_state(optimizer: Optimizer, group: Group, parameter: Tensor) -> tuple[list[Tensor], int]:
    if not group["momentum"]:
        return [], 0
    state = optimizer.state[parameter]
    if first := state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    return [state["momentum_buffer"]], int(not first)


def _sgd_scalars(group: Group, has_velocity: int, factor: float | Tensor) -> rules.Sgd:
    return rules.Sgd(
        factor=factor,
        sign=-1.0 if group["maximize"] else 1.0,
        l2=group["weight_decay"] or None,
        lr=group["lr"],
        momentum=group["momentum"],
        gain=1 - group["dampening"] if has_velocity else 1.0,
        of_velocity=group["momentum"] if group["nesterov"] else 1.0,
        of_slope=1.0 if group["nesterov"] else 0.0,
    )
