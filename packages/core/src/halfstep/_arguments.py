"""Arguments as people type them."""

import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` leaves one slash of the two


def local_path(value: str | os.PathLike[str]) -> Path:
    if not (text := os.fspath(value)):
        raise ValueError("The path is empty. Pass '.' for the working folder.")
    if _URL.match(text):
        raise ValueError(
            f"{text!r} is a URL, and halfstep reads and writes only files. Mount the bucket and "
            "pass that path, or use a local folder and copy it with your cloud's own tool."
        )
    return Path(text).expanduser()


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def whole(name: str, value: Any, least: int | None = None) -> int:
    bound = "" if least is None else f" from {least} up"
    message = f"{name} must be a whole number{bound}, not {value!r}."
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(message)
    if least is not None and value < least:
        raise ValueError(message)
    return operator.index(value)


def plain(name: str, value: Any) -> Any:
    """An option with Python's numbers for NumPy's, and with no "false" that would count as true."""
    if isinstance(value, Mapping):
        return {key: plain(key, each) for key, each in value.items()}
    if isinstance(value, str) and value.lower() in ("true", "false"):
        flag(name, value)
    return value.item() if isinstance(value, np.generic) else value
