"""Turns trees of values into one checkpoint's files, and back.

`shared` is the state that all ranks agree on, and is kept once. `local` is each rank's own.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._checkpoint import files, migration, values
from halfstep._checkpoint.manifest import Manifest, files_of
from halfstep._checkpoint.subclasses import (
    StoredShards,
    StoredSubclass,
    class_name,
    flatten,
    is_wrapper,
)
from halfstep._checkpoint.tensor_files import (
    MAX_DIMENSIONS,
    Stored,
    TensorFile,
    checked_shape,
    serialize,
)
from halfstep._errors import CheckpointError
from halfstep._shards import Grid, grid_of, is_sharded, local_part, plain_part


class Snapshot:
    """One rank's part of a checkpoint. It refers to the live tensors until `detach` is called."""

    def __init__(self, rank: int, shared: Mapping[str, Any], local: Mapping[str, Any]) -> None:
        self._rank = rank
        self._tensors: dict[str, Tensor] = {}
        self._seen: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        self._names: set[str] = set()
        self._shards: dict[str, dict[str, Any]] = {}
        document = {
            "shared": {key: values.encode(v, key, self._store_shared) for key, v in shared.items()},
            "local": {key: values.encode(item, key, self._store) for key, item in local.items()},
        }
        if self._shards:
            document["shards"] = self._shards
        if rank != 0:
            del document["shared"]
        for section in document.values():
            for key, node in section.items():
                if files.too_deep([[node]]):
                    raise values.refusal(key, f"it nests deeper than {files.MAX_NESTING} levels")
        self._text = json.dumps(document, separators=(",", ":")).encode()
        if len(self._text) > files.MAX_STATE_BYTES:
            sizes = {k: len(json.dumps(v)) for part in document.values() for k, v in part.items()}
            reason = f"plain values exceed {files.MAX_STATE_BYTES} bytes. Use tensors or arrays"
            raise values.refusal(max(sizes, key=sizes.__getitem__), reason)
        self._seen.clear()

    def detach(self) -> None:
        """Copy every tensor to the CPU, so that training may go on."""
        self._tensors = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors.items()}

    def contents(self) -> dict[str, Iterable[bytes | memoryview]]:
        state_name, tensor_name = files_of(self._rank)
        return {state_name: [self._text], tensor_name: serialize(self._tensors)}

    def _store_shared(self, tensor: Any, address: str) -> dict[str, Any]:
        # Like a plain tensor, one whose mesh leaves out rank 0 is a copy of rank 0's.
        spread = is_sharded(tensor) and (0 in tensor.device_mesh.mesh or _grid(tensor) is None)
        return self._store(tensor, address, shared=True) if self._rank == 0 or spread else {}

    def _store(self, tensor: Any, address: str, shared: bool = False) -> dict[str, Any]:
        if id(tensor) in self._seen:  # tied weights
            return self._seen[id(tensor)][1]
        sharded, grid = is_sharded(tensor), _grid(tensor)
        data = plain_part(tensor) if sharded else local_part(tensor)
        by_rows = grid is not None and _is_by_rows(grid)
        if sharded and is_wrapper(data) and not (by_rows and shared):
            reason = (
                f"shards that are a {type(data).__name__} are kept only for prepared models and "
                "optimizers, split by rows over all ranks. Convert them to plain tensors"
            )
            raise values.refusal(address, reason)
        if sharded and grid is None:
            data = tensor.full_tensor()
        name = address
        while name in self._names:
            name += "+"
        self._names.add(name)
        parts = {}
        if is_wrapper(data) and not data.is_nested:
            parts = self._store_parts(data, address)
        elif problem := unstorable(data):
            raise values.refusal(address, problem)
        elif grid is None or self._rank in grid.ranks:
            self._tensors[name] = data
        node = _describe(data, name) | parts
        if by_rows and shared:  # plain ones too, as another rank's may be a wrapper
            self._shards[name] = node
        if grid is not None:
            node = _describe(tensor, name) | {"split": True} | ({} if by_rows else grid._asdict())
        self._seen[id(tensor)] = tensor, node  # held, so that its id is not used again
        return node

    def _store_parts(self, wrapper: Tensor, address: str) -> dict[str, Any]:
        kind = type(wrapper)
        try:
            inner, context = flatten(wrapper)
            context = values.encode(context, f"{address}.context", self._store)
        except (CheckpointError, NotImplementedError) as error:
            reason = f"a {kind.__name__} does not flatten to plain values, and would need pickle"
            raise values.refusal(address, f"{reason}. Convert it to a plain tensor") from error
        if any(map(is_sharded, inner.values())):
            raise values.refusal(address, f"a {kind.__name__} hides shards. Unwrap them")
        return {
            "$": "subclass",
            "class": class_name(kind),
            "stride": list(wrapper.stride()),
            "inner": values.encode(inner, address, self._store),
            "context": context,
        }


def _grid(tensor: Tensor) -> Grid | None:
    """None for a plain tensor, and for a DTensor whose parts are no boxes, such as partial sums."""
    try:
        return grid_of(tensor) if is_sharded(tensor) else None
    except ValueError:
        return None


def _is_by_rows(grid: Grid) -> bool:
    """Whether joining all ranks' shards, in rank order, gives the tensor."""
    ranks = list(range(torch.distributed.get_world_size()))
    return grid.ranks == ranks and [len(each) - 1 for each in grid.edges[:1]] == [len(ranks)]


def _describe(tensor: Tensor, name: str) -> dict[str, Any]:
    node: dict[str, Any] = {"$": "tensor", "name": name, "dtype": str(tensor.dtype)[6:]}
    return node | {"shape": list(tensor.shape), "split": False, "device": not tensor.is_cpu}


def unstorable(tensor: Tensor) -> str | None:
    """Why the bytes of a tensor do not say what it is."""
    if nn.parameter.is_lazy(tensor):
        return "it is not initialized yet. Run one batch through the model first"
    if tensor.is_meta:
        return "it is on the meta device, and has no values"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is not a dense tensor. Convert it to one"
    if tensor.ndim > MAX_DIMENSIONS:
        return f"it has more than {MAX_DIMENSIONS} dimensions. Flatten some"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__} would need pickle. Convert it to a plain tensor"
    return None


class Archive:
    """A checkpoint on the disk. Its trees hold `Stored` tensors, which are read on demand."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self.world_size = self.manifest.world_size
        self._sections: dict[tuple[int, str], dict[str, Any]] = {}
        self._fetched: dict[tuple[int | None, str], tuple[dict[str, Any], Stored]] = {}
        self._file = file = functools.cache(lambda name: files.OpenFile(folder / name))
        self._tensor_file = functools.cache(lambda rank: TensorFile(file(files_of(rank)[1])))

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Hash every file, or this rank's share of them."""
        share = [
            name for each in range(rank, self.world_size, world_size) for name in files_of(each)
        ]
        # Open them first, since the job that wrote them may be about to delete them.
        for name in *share, files_of(0)[0], *(files_of(each)[1] for each in range(self.world_size)):
            self._file(name)
        for name in share:
            self._file(name).check(self.manifest.files[name])

    def weights(self, index: int, rank: int = 0) -> dict[str, Any]:
        """A model's state dict, with that rank's buffers."""
        return self.shared()["models"][index] | self.local(rank)["buffers"][index]

    def left_out(self, index: int) -> dict[str, Any]:
        """The records of a model's frozen parameters that it lacks."""
        listed = map(values.require_list, values.require_list(self.shared()["left_out"]))
        return {key: record for at, key, record in listed if at == index}

    def shared(self) -> dict[str, Any]:
        return self._section(0, "shared")

    def local(self, rank: int) -> dict[str, Any]:
        return self._section(rank, "local")

    def _section(self, rank: int, name: str) -> dict[str, Any]:
        if (rank, name) not in self._sections:
            path = self.folder / files_of(rank)[0]
            document = files.parse_object(
                self._file(path.name).read_all(files.MAX_STATE_BYTES), path
            )
            try:
                fetch = functools.partial(self._fetch, rank, name != "shards")
                section = values.decode(document[name], fetch)
                if not isinstance(section, dict):
                    raise TypeError(f"{name} is no object")
                if name == "shared":
                    section = migration.shared(section)
                elif name == "local":
                    section = migration.local(section, self.manifest.version, self.world_size)
                self._sections[rank, name] = section
            except files.DamagedError:
                raise
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise files.damaged(path, f"it breaks the format ({error!r})") from error
        return self._sections[rank, name]

    def _fetch(self, rank: int, may_split: bool, node: dict[str, Any]) -> Stored:
        """All nodes of one name give one object, so that its bytes need be read only once."""
        if node["split"] and not may_split:
            raise ValueError(f"the shard {node['name']} is split again")
        keys: list[tuple[int | None, str]]
        if "ranks" in node:  # each mesh has its own tensor of this name
            keys = [(writer, node["name"]) for writer in self._checked_grid(node).ranks]
        else:
            keys = [(None if node["split"] else rank, node["name"])]
        if not any(key in self._fetched for key in keys):
            self._fetched |= dict.fromkeys(keys, (node, self._open(rank, node)))
        first, stored = self._fetched[keys[0]]
        if node != first:
            raise ValueError(f"different tensors are named {node['name']}")
        return stored

    def _open(self, rank: int, node: dict[str, Any]) -> Stored:
        if node["$"] == "subclass":
            return StoredSubclass(node, functools.partial(self._fetch, rank, False))
        grid = Grid(node["edges"], node["ranks"]) if "ranks" in node else None
        writers = grid.ranks if grid else range(self.world_size) if node["split"] else [rank]
        holders = [self._tensor_file(writer) for writer in writers]
        if (
            node["split"]
            and not grid
            and not all(node["name"] in holder.entries for holder in holders)
        ):
            return StoredShards(node, [self._section(w, "shards")[node["name"]] for w in writers])
        dtype = values.DTYPES[node["dtype"]]
        return Stored(holders, node["name"], dtype, node["shape"], node["device"], grid)

    def _checked_grid(self, node: dict[str, Any]) -> Grid:
        edges, ranks = values.require_list(node["edges"]), values.require_list(node["ranks"])
        covers = all(
            all(type(edge) is int for edge in each) and each == sorted(each) and each[0] == 0
            for each in edges
        )
        known = all(type(rank) is int and 0 <= rank < self.world_size for rank in ranks)
        if not (
            covers
            and known
            and [each[-1] for each in edges] == list(checked_shape(node["shape"]))
            and len(ranks) == len(set(ranks)) == math.prod(len(each) - 1 for each in edges)
        ):
            raise ValueError(f"the boxes of {node['name']} do not make up the tensor")
        return Grid(edges, ranks)
