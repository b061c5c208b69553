"""`save_pretrained` on a prepared model of transformers, PEFT or diffusers.

The model's own method writes a draft. For a sharded model or another dtype, it is given a number in
place of each tensor, so that it still chooses the files and names, and the values are streamed in.
"""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._arguments import local_path
from halfstep._checkpoint import generators
from halfstep._checkpoint.all_ranks import AllRanks
from halfstep._checkpoint.files import sync_folder
from halfstep._declared import declared_fp32
from halfstep._errors import CheckpointError
from halfstep._protocols import Backend, optional
from halfstep._shards import is_sharded
from halfstep._text import printable
from halfstep._weights import locating, peft_names, transformers_names, writing
from halfstep._weights.drafts import draft_in, locked

_NOT_STREAMED = (
    *("state_dict", "push_to_hub", "distributed_checkpoint"),
    "path_initial_model_for_weight_conversion",
)
_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


def save_pretrained(
    backend: Backend,
    averages: Mapping[Tensor, Tensor],
    model: Any,
    /,
    save_directory: str | os.PathLike[str],
    *args: Any,
    **options: Any,
) -> Any:
    """The model's own, which also takes a `dtype`. On a sharded model, every rank calls it."""
    folder, sharded = local_path(save_directory), any(map(is_sharded, model.parameters()))
    own = transformers_names.with_own_classes(model) if sharded else model
    dtype = writing.parse_dtype(options.pop("dtype", None))
    is_hugging_faces = transformers_names.is_transformers_model(model) or peft_names.has_adapters(
        model
    )
    if not (is_hugging_faces or _is_diffusers_model(model)):
        if dtype or (sharded and "state_dict" not in options):
            raise CheckpointError(
                f"The save_pretrained of {type(model).__name__} takes neither a dtype nor shards. "
                "Call rt.export(model, path, dtype) on every rank."
            )
        return own.save_pretrained(str(folder), *args, **options)
    if unusual := _what_cannot_stream(own, args, options):
        # PEFT gathers an adapter by itself.
        if dtype or (sharded and "state_dict" not in options and peft_names.base_of(own) is own):
            raise TypeError(
                f"save_pretrained cannot take {unusual} together with a dtype or a sharded model. "
                "Save without it, and go on from that folder."
            )
        return own.save_pretrained(str(folder), *args, **options)
    if sharded or dtype or averages:
        return _stream(backend, averages, own, folder, dtype, sharded, options)
    if not options.get("is_main_process", True):
        return None
    with draft_in(folder) as draft:
        _write_own(own, folder, draft, options)
        name_dtype(draft, own, {})
        return _publish(draft, folder)


def _is_diffusers_model(model: object) -> bool:
    return isinstance(
        model, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    )


def _what_cannot_stream(model: Any, args: tuple[Any, ...], options: Mapping[str, Any]) -> str:
    adapters = model.peft_config.values() if peft_names.has_adapters(model) else ()
    cases = {name: options.get(name) not in (None, False) for name in _NOT_STREAMED} | {
        "options by position": bool(args),
        "safe_serialization=False": not options.get("safe_serialization", True),
        "an adapter that learns prompts": any(each.is_prompt_learning for each in adapters),
        "a quantized model": not adapters and getattr(model, "hf_quantizer", None) is not None,
    }
    return ", ".join(name for name, applies in cases.items() if applies)


def _stream(
    backend: Backend,
    averages: Mapping[Tensor, Tensor],
    model: Any,
    folder: Path,
    dtype: torch.dtype | None,
    sharded: bool,
    options: dict[str, Any],
) -> None:
    failure, wanted = f"Cannot save to {folder}", options.pop("is_main_process", True)
    limit = _parse_size(options.pop("max_shard_size", None) or "50GB")
    if backend.dry_run():
        message = "Nothing is saved to %s: this is a dry run."
        logging.getLogger("halfstep").warning(message, printable(folder))
        return
    if not sharded and (backend.collectives.rank or not wanted):
        return
    # Without shards, the main rank may be the only one that has called.
    ranks = AllRanks(backend.collectives if sharded else None)
    ranks.meet("save_pretrained")
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators.preserved())
        stack.enter_context(optional(backend, "during_checkpoint")())
        weights = ranks.everywhere(failure, writing.weights_of, model, averages)
        every = writing.outlines_of(
            model, {k: v for k, v in weights.items() if isinstance(v, Tensor)}, dtype
        )
        draft = ranks.on_main(failure, lambda: stack.enter_context(draft_in(folder)))
        original = options.pop("save_original_format", True) and not _is_diffusers_model(model)
        files = ranks.on_main(failure, _plan, model, weights, folder, draft, options)
        for path, keys in files.items():
            chosen = {name: weights[key] for name, key in keys.items()}
            ranks.everywhere(failure, writing.check, chosen)
            is_adapter = path.name.startswith("adapter_model")
            outlines = {name: every[key] for name, key in keys.items()}
            parts: list[writing.Part] = []
            entries, renamed = outlines, {name: name for name in chosen}
            if original and not is_adapter:
                reverted = ranks.everywhere(
                    failure, transformers_names.as_in_files, model, outlines
                )
                entries, renamed, parts = reverted
            parts += writing.parts_of(renamed, chosen)
            layout = _split(path, entries, None if is_adapter else limit)
            writing.write(ranks, failure, layout, parts, chosen)
            if not is_adapter:
                ranks.on_main(failure, _write_index, path, layout)
        ranks.on_main(failure, name_dtype, draft, model, every)
        ranks.on_main(failure, _publish, draft, folder)


def _plan(
    model: Any, weights: Mapping[str, Tensor], folder: Path, draft: Path, options: Mapping[str, Any]
) -> dict[Path, dict[str, str]]:
    """Write all but the weights. Returns, for each of their files, the key of each entry."""
    if _is_diffusers_model(model):
        model.save_config(draft)
        name = ".".join(
            filter(None, ["diffusion_pytorch_model", options.get("variant"), "safetensors"])
        )
        return {draft / name: {key: key for key in weights}}
    _write_own(
        model,
        folder,
        draft,
        {**options, "state_dict": _numbers(weights), "save_original_format": False},
    )
    return _take_numbers(draft, list(weights))


def _write_own(model: nn.Module, folder: Path, draft: Path, options: Mapping[str, Any]) -> None:
    if peft_names.has_adapters(model) and (card := folder / "README.md").is_file():
        shutil.copyfile(card, draft / card.name)  # which PEFT updates
    model.save_pretrained(str(draft), **options)  # type: ignore[operator]


def _numbers(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor's position, tied as the tensors are."""
    by_id = {id(t): torch.tensor([at], device="cpu") for at, t in enumerate(weights.values())}
    return {key: by_id[id(tensor)] for key, tensor in weights.items()}


def _take_numbers(draft: Path, keys: list[str]) -> dict[Path, dict[str, str]]:
    """Remove the files of numbers. Returns, for each, the key that each of its entries names."""
    found: dict[Path, dict[str, str]] = {}
    for path in sorted(draft.rglob("*.safetensors")):
        entries = locating.read(path)
        if made := [k for k, v in entries.items() if (v.dtype, v.shape) != (torch.int64, (1,))]:
            raise ValueError(f"The model's save_pretrained computes {made[0]}. Use rt.export.")
        found[path] = {name: keys[int(stored.read())] for name, stored in entries.items()}
        path.unlink()
    if not found:
        raise ValueError("The model's save_pretrained wrote no safetensors file. Use rt.export.")
    return found


def _split(path: Path, entries: Mapping[str, Tensor], limit: int | None) -> writing.Layout:
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in entries.items():
        size += tensor.nbytes
        if limit is not None and size > limit and groups[-1]:
            groups.append({})
            size = tensor.nbytes
        groups[-1][name] = tensor
    if len(groups) == 1:
        return {path: groups[0]}
    return {
        path.with_stem(f"{path.stem}-{number:05}-of-{len(groups):05}"): group
        for number, group in enumerate(groups, 1)
    }


def _write_index(path: Path, layout: writing.Layout) -> None:
    if len(layout) > 1:
        tensors = [tensor for group in layout.values() for tensor in group.values()]
        sizes = {
            "total_parameters": sum(tensor.numel() for tensor in tensors),
            "total_size": sum(tensor.nbytes for tensor in tensors),
        }
        places = {name: file.name for file, group in layout.items() for name in group}
        stem, dot, variant = path.stem.partition(".")
        index = path.with_name(f"{stem}.safetensors.index{dot}{variant}.json")
        _write_json(index, {"metadata": sizes, "weight_map": places})


def name_dtype(folder: Path, model: nn.Module, written: Mapping[str, Tensor]) -> None:
    """Have the config name a dtype that holds every parameter, since `from_pretrained` casts to it.

    `written` has the tensors that the files do not hold in the model's own dtype.
    """
    floats = {key: p for key, p in model.named_parameters() if p.is_floating_point()}
    dtypes = {p: written.get(key, p).dtype for key, p in floats.items() if p.itemsize > 1}
    config = folder / "config.json"  # An adapter has none.
    if not (dtypes and transformers_names.is_transformers_model(model) and config.exists()):
        return
    declared = declared_fp32(model, min(dtypes.values(), key=lambda dtype: dtype.itemsize))
    needed = [dtype for p, dtype in dtypes.items() if p not in declared] or [torch.float32]
    name = str(functools.reduce(torch.promote_types, needed)).removeprefix("torch.")

    def retyped(part: dict[str, Any]) -> dict[str, Any]:
        keys = ("dtype", "torch_dtype") if "model_type" in part else ()
        return part | {key: name for key in keys if part.get(key)}

    _write_json(config, json.loads(config.read_bytes(), object_hook=retyped))


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _publish(draft: Path, folder: Path) -> None:
    """Move the files into place, and then remove the weights that they replace."""
    new = [path for path in draft.rglob("*") if not path.is_dir()]
    new.sort(key=lambda path: path.suffix != ".safetensors")  # before the index that names them
    targets = [folder / path.relative_to(draft) for path in new]
    with locked(folder):
        for path, target in zip(new, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        for family in set(filter(None, map(locating.family, targets))):
            for path in family.parent.iterdir():
                if locating.family(path) == family and path not in targets:
                    path.unlink(missing_ok=True)
            sync_folder(family.parent)


def _parse_size(value: object) -> int:
    match = re.fullmatch(r"([\d.]+) *([KMGT]B)?", str(value).strip().upper())
    with contextlib.suppress(ValueError):
        if match and (size := int(float(match[1]) * _UNITS.get(match[2], 1))):
            return size
    raise ValueError(f"max_shard_size must be a number of bytes, or like '5GB', not {value!r}.")
