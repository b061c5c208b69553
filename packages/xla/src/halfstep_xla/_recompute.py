"""Activation checkpointing. torch's own does not know XLA, whose compiler would undo it anyway."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch_xla.utils.checkpoint import checkpoint as reentrant_checkpoint


def checkpoint(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """torch-xla's takes flat arguments only, and drops all gradients unless one requires them."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    output_structure: Any = None

    def flat(_: torch.Tensor, *leaves: Any) -> tuple[Any, ...]:
        nonlocal output_structure
        own_args, own_kwargs = pytree.tree_unflatten(leaves, structure)
        outputs, output_structure = pytree.tree_flatten(function(*own_args, **own_kwargs))
        return tuple(outputs)

    anchor = torch.zeros((), device="xla", requires_grad=True)
    outputs = reentrant_checkpoint(flat, anchor, *leaves)
    return pytree.tree_unflatten(outputs, output_structure)
