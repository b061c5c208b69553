"""Finds backends by entry point, and imports only the one that is asked for."""

import inspect
import logging
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from halfstep._arguments import plain
from halfstep._errors import BackendNotFoundError, BackendUnavailableError
from halfstep._precision import parse_precision
from halfstep._protocols import Backend, optional
from halfstep._text import suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

logger = logging.getLogger("halfstep")

GROUP = "halfstep.backends"


@dataclass(frozen=True)
class BackendInfo:
    """A registered backend. `reason` says why it is not `available`."""

    name: str
    available: bool
    reason: str | None
    precisions: tuple[str, ...] = ()
    details: dict[str, str] = field(default_factory=dict)


def list_backends() -> list[BackendInfo]:
    """Every registered backend, the broken ones too."""
    return [_inspect(name) for name in sorted(_entry_points())]


def get_backend(name: str | None = None, *, precision: object = None, **options: Any) -> Backend:
    """Make the named backend, or else the one in `HALFSTEP_BACKEND`. `options` go to it."""
    if precision is not None:
        precision = parse_precision(precision)
    name, backend_class = resolve(name, precision)
    _check_options(name, backend_class, options := plain("options", options))
    if reason := _why_not(backend_class, options):
        raise BackendUnavailableError(f"The {name} backend cannot run here: {reason}")
    return backend_class(precision=precision, **options)


def resolve(name: str | None, precision: object = None) -> tuple[str, Any]:
    """The proper name and the class of the backend that `name` stands for."""
    if name is None:
        name = os.environ.get("HALFSTEP_BACKEND")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A backend is chosen by its name, not by {name!r}.")
    if not name:
        raise BackendNotFoundError(
            f"Choose a backend: pass its name or 'auto', or set HALFSTEP_BACKEND. {_installed()}"
        )
    name = _normalize(name)
    if name == "auto":
        name = _best(None if precision is None else parse_precision(precision))
    return name, _load(name)


def not_installed() -> dict[str, str]:
    """The install command of each backend that core has an extra for, and that is absent."""
    from importlib import metadata

    try:
        extras = metadata.metadata("halfstep").get_all("Provides-Extra") or []
    except metadata.PackageNotFoundError:
        return {}
    installed = _entry_points()
    return {
        extra: f'pip install "./packages/core[{extra}]" in a clone of halfstep '
        f'("halfstep[{extra}]" where it came from wheels)'
        for extra in extras
        if extra not in installed
    }


def _normalize(name: str) -> str:
    return "-".join(name.lower().replace("_", " ").split())


def _entry_points() -> dict[str, list["EntryPoint"]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for entry_point in entry_points(group=GROUP):
        found.setdefault(_normalize(entry_point.name), []).append(entry_point)
    return found


def _installed() -> str:
    return f"Installed backends: {', '.join(sorted(_entry_points())) or 'none'}."


def _load(name: str) -> Any:
    entry_points = _entry_points()
    if name not in entry_points:
        absent = not_installed()
        if name in absent:
            raise BackendNotFoundError(f"The {name} backend is not installed. Run {absent[name]}.")
        names = [*entry_points, *absent]
        # A whole word in common says more than letters do.
        kin = [each for each in names if set(each.split("-")) >= set(name.split("-"))]
        nearest = suggest(name, kin, cutoff=0) or suggest(name, names)
        raise BackendNotFoundError(f"No backend is named {name!r}.{nearest} {_installed()}")
    if len(entry_points[name]) > 1:
        owners = sorted(each.dist.name if each.dist else each.value for each in entry_points[name])
        raise BackendNotFoundError(
            f"The backend name {name!r} is claimed by {' and '.join(owners)}. Uninstall one."
        )
    try:
        return entry_points[name][0].load()
    except (Exception, SystemExit) as error:
        raise BackendUnavailableError(f"The {name} backend failed to import: {error!r}") from error


def _why_not(backend_class: Any, options: dict[str, Any]) -> str | None:
    try:
        if unavailable_with := optional(backend_class, "unavailable_with"):
            return unavailable_with(options)
        return backend_class.unavailable()
    except (Exception, SystemExit) as error:
        return f"its availability check failed with {error!r}"


def _inspect(name: str) -> BackendInfo:
    try:
        backend_class = _load(name)
    except (BackendNotFoundError, BackendUnavailableError) as error:
        return BackendInfo(name, False, str(error))
    reason = _why_not(backend_class, {})
    try:
        details = backend_class.describe()
    except (Exception, SystemExit) as error:
        details = {"details": f"not to be had: {error!r}"}
    return BackendInfo(name, not reason, reason, optional(backend_class, "precisions"), details)


def _best(precision: object) -> str:
    """Of the available backends that serve the precision, the one with the highest priority."""
    classes = {}
    for name in sorted(_entry_points()):
        try:
            classes[name] = _load(name)
        except (BackendNotFoundError, BackendUnavailableError) as error:
            logger.info("Passing over %s: %s", name, error)
    for name in sorted(classes, key=lambda name: -optional(classes[name], "priority")):
        reason = _why_not(classes[name], {})
        if precision is not None and precision not in optional(classes[name], "precisions"):
            reason = f"it does not serve {precision}"
        elif precision is None and optional(classes[name], "priority") < 0:
            reason = "it runs only when asked for"
        if not reason:
            logger.info("auto chose %s: of the backends that can run here, it ranks highest.", name)
            return name
        logger.info("Passing over %s: %s", name, reason)
    wanted = f" in {precision}" if precision else ""
    raise BackendUnavailableError(
        f"No installed backend can run here{wanted}. {_installed()} `halfstep backends` says why."
    )


def option_names(owner: Any) -> set[str]:
    """The keywords that a class is made with, its bases' too if it passes others on."""
    return {p.name for parameters in _signatures(owner) for p in parameters if not _is_star(p)}


def _signatures(owner: Any) -> list[list[inspect.Parameter]]:
    found = []
    for base in getattr(owner, "__mro__", ())[:-1]:
        if "__init__" in vars(base):
            found.append(list(inspect.signature(base.__init__).parameters.values())[1:])
            if not _passes_keywords_on(found[-1]):
                break
    return found


def _is_star(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def _passes_keywords_on(parameters: list[inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def unknown_options(backend_class: Any, options: dict[str, Any]) -> list[str]:
    if all(map(_passes_keywords_on, _signatures(backend_class))):
        return []  # it takes any keyword, and judges them itself
    return sorted(options.keys() - option_names(backend_class))


def _check_options(name: str, backend_class: Any, options: dict[str, Any]) -> None:
    for option in unknown_options(backend_class, options):
        known = option_names(backend_class) - {"precision"}
        raise TypeError(
            f"The {name} backend has no option {option!r}.{suggest(option, known)} "
            f"Its options: {', '.join(sorted(known)) or 'none'}."
        )
