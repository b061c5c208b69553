"""The choice between the fp8 libraries, and the import of the chosen one."""

import importlib.util
import logging
import sys
from typing import Any

from halfstep import BackendUnavailableError
from halfstep_cuda_fp8._engines import TORCHAO, TRANSFORMER_ENGINE, Engine

logger = logging.getLogger("halfstep")

# Each recipe's engine and options. An engine's first recipe is its default.
_RECIPES: dict[str, tuple[str, tuple[str, ...]]] = {
    "tensorwise": (TORCHAO, ()),
    "rowwise": (TORCHAO, ()),
    "current": (TRANSFORMER_ENGINE, ("fp8_format",)),
    "delayed": (
        TRANSFORMER_ENGINE,
        (
            "fp8_format",
            "margin",
            "amax_history_len",
            "amax_compute_algo",
            "reduce_amax",
            "amax_reduction_group",
        ),
    ),
    "block": (TRANSFORMER_ENGINE, ("fp8_format",)),
    "mxfp8": (TRANSFORMER_ENGINE, ("fp8_format", "margin")),
    "nvfp4": (TRANSFORMER_ENGINE, ()),
}
_REMEDIES = {
    TORCHAO: "Install a torchao that fits this torch: 'torchao<0.18' for torch 2.8 and 2.9.",
    TRANSFORMER_ENGINE: (
        "Install halfstep-cuda-fp8[transformer-engine] with pip's --no-build-isolation, "
        "or pass engine='torchao'."
    ),
}


def load_engine(name: str, recipe: str | None, emulate: bool, **options: Any) -> Engine:
    """Import the library that the arguments call for. An option of None was not given."""
    if name not in ("auto", TRANSFORMER_ENGINE, TORCHAO):
        raise ValueError(
            f"Unknown engine {name!r}. Choose from auto, {TRANSFORMER_ENGINE}, {TORCHAO}."
        )
    if recipe is not None and recipe not in _RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. Choose from {', '.join(_RECIPES)}.")
    name, why = _choose(recipe, emulate) if name == "auto" else (name, "it was asked for")
    if emulate and name != TORCHAO:
        raise ValueError("emulate=True needs engine='torchao'. Transformer Engine cannot emulate.")
    served = [each for each, (engine, _) in _RECIPES.items() if engine == name]
    recipe = recipe or served[0]
    if recipe not in served:
        raise ValueError(
            f"The {recipe} recipe needs {_RECIPES[recipe][0]}, but the engine is {name}, as {why}. "
            f"Choose from {', '.join(served)}."
        )
    options = {option: value for option, value in options.items() if value is not None}
    for option in options:
        if option not in _RECIPES[recipe][1]:
            takers = [repr(each) for each, (_, taken) in _RECIPES.items() if option in taken]
            raise ValueError(
                f"The {recipe} recipe has no {option}. Pass recipe={' or '.join(takers)}."
            )

    try:
        if name == TORCHAO:
            from halfstep_cuda_fp8._torchao import TorchaoEngine
        else:
            from halfstep_cuda_fp8._transformer_engine import TransformerEngine
    except (Exception, SystemExit) as error:  # Native libraries fail in many ways.
        state = "is installed but does not import" if _is_installed(name) else "is not installed"
        raise BackendUnavailableError(
            f"{name} {state} ({type(error).__name__}: {error}). {_REMEDIES[name]}"
        ) from error
    logger.info("cuda-fp8 uses %s with the %s recipe, as %s.", name, recipe, why)
    if name == TORCHAO:
        return TorchaoEngine(recipe, emulate)
    return TransformerEngine(recipe, **options)


def _choose(recipe: str | None, emulate: bool) -> tuple[str, str]:
    if emulate:
        return TORCHAO, "only torchao can emulate"
    if recipe is not None:
        return _RECIPES[recipe][0], "the recipe is its own"
    if _is_installed(TRANSFORMER_ENGINE):
        return TRANSFORMER_ENGINE, "it is installed"
    return TORCHAO, "Transformer Engine is not installed"


def _is_installed(name: str) -> bool:
    module = name.replace("-", "_")
    return sys.modules.get(module) is not None or importlib.util.find_spec(module) is not None
