"""The flags that choose a backend, shared by `demo`, `check` and `bench`."""

import argparse
import ast
import os
from typing import Any

from halfstep._protocols import Backend, optional
from halfstep.backends._registry import get_backend, resolve


def add_backend_flags(parser: argparse.ArgumentParser, *, name: bool = True) -> None:
    if name:
        parser.add_argument(
            "--backend",
            default=os.environ.get("HALFSTEP_BACKEND") or "auto",
            help="a backend's name (default: HALFSTEP_BACKEND, else auto)",
        )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="KEY=VALUE",
        help="an option for the backend, such as emulate=True; may be repeated",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def make_backend(
    name: str, options: list[tuple[str, Any]], precision: object = None, *, toy: bool = True
) -> Backend:
    name, backend_class = resolve(name, precision)
    defaults = optional(backend_class, "toy_options") if toy else {}
    try:
        return get_backend(name, precision=precision, **{**defaults, **dict(options)})
    except TypeError as error:  # on a command line, that is a slip of the user's
        raise ValueError(error) from error


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        parsed = ast.literal_eval(value.title() if value.lower() in ("true", "false") else value)
    except (ValueError, SyntaxError):
        parsed = value
    return key.replace("-", "_"), parsed
