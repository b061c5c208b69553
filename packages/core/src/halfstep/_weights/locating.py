"""Finds the tensors of a safetensors file, of an index of such files, or of a model's folder."""

import re
from pathlib import Path, PurePath

from halfstep._checkpoint import files
from halfstep._checkpoint.tensor_files import Stored, TensorFile

_USUAL = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_FILE = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(\..+)?\.json)?")


def family(path: Path) -> Path | None:
    """What a single file, an index and its numbered files have in common, such as "model"."""
    match = _FILE.fullmatch(path.name)
    return None if match is None else path.with_name(match[1] + (match[2] or ""))


def locate(path: Path) -> Path:
    """The file or index that `path` stands for."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise ValueError(
            "There is no such file or folder. For a model on the Hugging Face Hub, pass the folder "
            "that huggingface_hub.snapshot_download returns."
        )
    found = [each for each in sorted(path.iterdir()) if family(each)]
    usual = [path / name for name in _USUAL if path / name in found]
    choices = usual[:1] or [each for each in found if each.suffix == ".json"] or found
    if not choices:
        raise ValueError(
            "The folder has no safetensors file. Convert .bin files by loading the model and "
            "calling save_pretrained."
        )
    if len(choices) > 1:
        raise ValueError(f"Name one of the folder's files: {', '.join(c.name for c in choices)}.")
    return choices[0]


def read(path: Path) -> dict[str, Stored]:
    """The tensors by name, still on the disk."""
    if path.suffix != ".json":
        file = _open(path)
        return {name: _stored(file, name) for name in file.entries}
    index = files.parse_object(
        files.OpenFile(path.resolve()).read_all(files.MAX_HEADER_BYTES), path
    )
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise files.damaged(path, "it has no weight_map from tensors' names to files")
    names = dict.fromkeys(places.values())
    for name in names:
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise files.damaged(path, f"it names {name!r}, which is outside its folder")
    opened = {name: _open(path.parent / name) for name in names}
    return {key: _stored(opened[name], key) for key, name in places.items()}


def _open(path: Path) -> TensorFile:
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
        raise ValueError(f"{path.name} is a pickle. Convert it to a safetensors file.")
    return TensorFile(files.OpenFile(path.resolve()))  # the Hub's cache is made of links


def _stored(file: TensorFile, name: str) -> Stored:
    entry = file.entry(name)
    return Stored([file], name, entry.dtype, entry.shape, on_device=False)
