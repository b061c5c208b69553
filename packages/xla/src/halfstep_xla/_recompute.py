"""Activation checkpointing. Without a barrier, XLA's compiler merges the two forwards again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch_xla.utils.checkpoint import checkpoint as reentrant_checkpoint


def checkpoint(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """torch-xla's takes flat arguments only, and drops all gradients unless one requires them."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    output_structure: Any = None

    def flat(_: Tensor, *leaves: Any) -> tuple[Any, ...]:
        nonlocal output_structure
        own_args, own_kwargs = pytree.tree_unflatten(leaves, structure)
        outputs, output_structure = pytree.tree_flatten(function(*own_args, **own_kwargs))
        return tuple(outputs)

    anchor = torch.zeros((), device="xla", requires_grad=True)
    outputs = reentrant_checkpoint(flat, anchor, *leaves)
    return pytree.tree_unflatten(outputs, output_structure)


def admit_torchs_checkpoint() -> None:
    """It replays a device's generator through `torch.<device>`, which torch-xla does not define."""
    if hasattr(torch, "xla"):
        return
    module = ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        device=nullcontext,  # a process has one device
        get_rng_state=lambda device=None: xm.get_rng_state(),
        set_rng_state=lambda state, device=None: xm.set_rng_state(state),
    )
    torch._register_device_module("xla", module)


@contextmanager
def barriers() -> Iterator[None]:
    """torch's checkpoint sets none. A layer that runs in backward is being recomputed."""
    served = None

    def before_layer(_: nn.Module, args: Any) -> None:
        nonlocal served
        tensors = [leaf for leaf in args if isinstance(leaf, Tensor) and leaf.device.type == "xla"]
        # The rest of a recomputation follows from its first layer, and stays free to be fused.
        if tensors and (node := torch._C._current_autograd_node()) is not served:
            served = node
            xm.optimization_barrier_(tensors)

    with nn.modules.module.register_module_forward_pre_hook(before_layer):
        yield
