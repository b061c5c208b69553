"""Streams a model's weights into plain safetensors files, which the main rank writes."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep._checkpoint import boxes
from halfstep._checkpoint.all_ranks import AllRanks
from halfstep._checkpoint.archive import unstorable
from halfstep._checkpoint.files import sync_folder
from halfstep._checkpoint.tensor_files import WEIGHT_CODES, Stored, bytes_of, dense_on_cpu, lay_out
from halfstep._checkpoint.values import refusal
from halfstep._declared import declared_fp32
from halfstep._precision import parse_precision
from halfstep._protocols import Collectives
from halfstep._ranks.faults import PeerError
from halfstep._shards import grid_of, is_sharded, own_slices, plain_part
from halfstep._weights.drafts import draft_in

Layout = Mapping[Path, Mapping[str, Tensor]]
"""Files, and the outline of each of their entries."""

_FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class Part(NamedTuple):
    """Tensors of the model, and the entries of the files that they become."""

    keys: list[str]
    names: list[str]
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None
    """Makes the entries of whole tensors. Without it, each entry is the tensor of the one key."""


def parse_dtype(value: object) -> torch.dtype | None:
    if value is None or value in _FLOATS.values():
        return value  # type: ignore[return-value]
    with contextlib.suppress(ValueError, KeyError):
        return _FLOATS[parse_precision(value)]
    raise ValueError(f"dtype must be bf16, fp16, fp32, torch.float64 or None, not {value!r}.")


def check(weights: Mapping[str, Any]) -> None:
    for key, tensor in weights.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in WEIGHT_CODES:
            raise refusal(key, f"safetensors holds no {getattr(tensor, 'dtype', type(tensor))}")
        if problem := unstorable(plain_part(tensor)):
            raise refusal(key, problem)
        own_slices(tensor)


def weights_of(model: nn.Module, averages: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
    """Its state dict, with the exact values of an average that it holds."""
    own = model.state_dict(keep_vars=True).items()
    return {
        key: averages.get(each, each) if isinstance(each, Tensor) else each for key, each in own
    }


def outlines_of(
    model: nn.Module, weights: Mapping[str, Tensor], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """In `dtype`, but for what the model declares to need fp32."""
    declared, own = declared_fp32(model, dtype or torch.float32), model.state_dict(keep_vars=True)
    # What a state dict makes anew, such as a quantized layer's scales, is no weight to convert.
    convertible = {*model.parameters(), *model.buffers()} - declared
    return {
        key: outline(tensor, dtype if own[key] in convertible else None)
        for key, tensor in weights.items()
    }


def outline(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What a tensor will be in the file, without values."""
    converts = dtype is not None and tensor.dtype in _FLOATS.values()
    return torch.empty(tensor.shape, dtype=dtype if converts else tensor.dtype, device="meta")


def parts_of(keys: Mapping[str, str], weights: Mapping[str, Tensor]) -> list[Part]:
    """From each entry's key. A tied weight is sent once, for all of its names."""
    parts: dict[int, Part] = {}
    for name, key in keys.items():
        parts.setdefault(id(weights[key]), Part([key], [])).names.append(name)
    return list(parts.values())


class _Writer:
    """Files that are filled piece by piece, in any order."""

    def __init__(self, files: Layout) -> None:
        self._paths = list(files)
        self._places: dict[str, tuple[Path, int]] = {}
        self._dtypes = {name: t.dtype for each in files.values() for name, t in each.items()}
        for path, outlines in files.items():
            header, starts = lay_out(outlines, WEIGHT_CODES)
            with path.open("xb") as file:
                file.write(header)
            self._places |= {name: (path, start) for name, start in starts.items()}

    def append(self, name: str, block: Tensor) -> None:
        """Write the next elements of an entry."""
        data = dense_on_cpu(block.to(self._dtypes[name]))
        if data.dtype != block.dtype and not torch.equal(data.isinf(), block.isinf()):
            raise refusal(name, f"it has values too large for {data.dtype}. Choose a wider dtype")
        path, start = self._places[name]
        with path.open("r+b") as file:
            file.seek(start)
            file.write(bytes_of(data))
        self._places[name] = path, start + data.nbytes

    def finish(self) -> None:
        for path in self._paths:
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def write(
    ranks: AllRanks,
    failure: str,
    layout: Layout,
    parts: Sequence[Part],
    weights: Mapping[str, Tensor],
) -> None:
    writer = ranks.everywhere(failure, lambda: None if ranks.rank else _Writer(layout))
    ranks.everywhere(failure, _stream, parts, weights, ranks.collectives, writer)


def write_file(
    ranks: AllRanks,
    failure: str,
    model: nn.Module,
    path: Path,
    dtype: torch.dtype | None,
    averages: Mapping[Tensor, Tensor],
) -> None:
    """A tied weight stands under each of its names, so a strict `load_state_dict` accepts it."""
    weights = ranks.everywhere(failure, weights_of, model, averages)
    ranks.everywhere(failure, check, weights)
    outlines = outlines_of(model, weights, dtype)
    parts = parts_of({key: key for key in weights}, weights)
    with contextlib.ExitStack() as stack:
        draft = ranks.on_main(failure, lambda: stack.enter_context(_replacing(path)))
        write(ranks, failure, {draft: outlines}, parts, weights)
        ranks.on_main(failure, _publish, draft, path)


def write_stored(tensors: Mapping[str, Stored], path: Path) -> None:
    """From other files, a block at a time."""
    outlines = {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in tensors.items()}
    with _replacing(path) as draft:
        writer = _Writer({draft: outlines})
        for name, stored in tensors.items():
            for box in stored.blocks(boxes.whole(stored.shape)):
                writer.append(name, stored.read(box))
        writer.finish()
        _publish(draft, path)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    if path.is_dir():
        raise ValueError("That is a folder. Name a file, such as model.safetensors.")
    with draft_in(path.parent) as folder:
        yield folder / path.name


def _stream(
    parts: Sequence[Part], weights: Mapping[str, Tensor], ranks: Any, writer: _Writer | None
) -> None:
    blocks = {key: _blocks(weights[key], ranks) for part in parts for key in part.keys}

    def take_part_in_the_rest() -> None:
        for _ in itertools.chain(*(blocks[key] for key in blocks if is_sharded(weights[key]))):
            pass

    if writer is None:
        return take_part_in_the_rest()
    try:
        for part in parts:
            _write(part, weights, blocks, writer)
    except Exception as error:
        if not isinstance(error, PeerError):
            take_part_in_the_rest()
        raise
    return writer.finish()


def _write(
    part: Part, weights: Mapping[str, Tensor], blocks: Mapping[str, Iterator[Tensor]], to: _Writer
) -> None:
    def whole(key: str) -> Tensor:
        empty = torch.empty(0, dtype=weights[key].dtype, device="cpu")
        return torch.cat([empty, *map(torch.flatten, blocks[key])]).view(weights[key].shape)

    if part.convert is None:
        for block in blocks[part.keys[0]]:
            for name in part.names:
                to.append(name, block)
    else:
        for name, tensor in part.convert({key: whole(key) for key in part.keys}).items():
            to.append(name, tensor)


def _blocks(tensor: Tensor, ranks: Collectives) -> Iterator[Tensor]:
    """The whole tensor on the main rank's CPU, a block at a time, in the order of its elements."""
    local, every = plain_part(tensor).detach(), boxes.blocks(boxes.whole(tensor.shape))
    if not is_sharded(tensor):
        local = local.cpu()  # first, as a lazy device would compile each slice
        yield from (local[box] for box in every)
        return
    grid, own = grid_of(tensor), own_slices(tensor)
    # Each sub-mesh holds a copy, and they all follow the main rank's.
    holders = ranks.broadcast(torch.tensor(grid.ranks, device="cpu")).tolist()
    places = list(zip(holders, grid.boxes(), strict=True))
    for box in every:
        block = torch.empty(boxes.shape(box), dtype=tensor.dtype, device="cpu")
        for holder, place in places:
            if boxes.count(common := boxes.overlap(box, place)):
                if holder == ranks.rank:
                    piece = local[boxes.within(common, own)]
                else:
                    piece = local.new_zeros(boxes.shape(common))
                piece = ranks.broadcast(piece, holder) if holder else piece
                if ranks.rank == 0:
                    block[boxes.within(common, box)] = piece
        yield block


def _publish(draft: Path, path: Path) -> None:
    """Replace the file in one step, so that a crash leaves the earlier one."""
    draft.replace(path)
    sync_folder(path.parent)
