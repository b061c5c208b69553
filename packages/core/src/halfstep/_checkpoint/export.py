"""A model's weights as one plain safetensors file."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from halfstep._checkpoint.archive import unstorable
from halfstep._checkpoint.files import sync_folder, write_file
from halfstep._checkpoint.tensor_files import DTYPE_CODES, serialize
from halfstep._checkpoint.values import refusal
from halfstep._shards import is_sharded, local_part

# Bytes would not load as these, so they take the codes that later safetensors releases added.
_CODES = DTYPE_CODES | {
    torch.complex64: "C64",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
}


def gather_weights(model: nn.Module, wanted: bool) -> dict[str, Tensor]:
    """The whole state dict. Every rank takes part, and those where it is not `wanted` keep none.

    A tied weight stands under each of its names, so that a strict `load_state_dict` accepts it.
    """
    weights = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in _CODES:
            raise refusal(key, f"safetensors holds no {getattr(tensor, 'dtype', type(tensor))}")
        if problem := unstorable(local_part(tensor)):
            raise refusal(key, problem)
        if is_sharded(tensor):
            tensor = cast(Any, tensor).full_tensor().detach().cpu()
        if wanted:
            weights[key] = tensor
    return weights


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Replace the file in one step, so that a crash leaves the earlier one."""
    if path.is_dir():
        raise ValueError("That is a folder. Name a file, such as model.safetensors.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.halfstep-draft")
    draft.unlink(missing_ok=True)  # left by an export that was killed
    try:
        write_file(draft, serialize(weights, _CODES))
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)
