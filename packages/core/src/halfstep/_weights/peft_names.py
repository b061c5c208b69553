"""What a model that PEFT has wrapped calls the tensors of its base, and of its adapter's file."""

import importlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

_INNER = ("base_layer", "original_module", "token_adapter")
_INDEPENDENT = (
    *("LORA", "ADALORA", "LOHA", "LOKR", "IA3", "VERA", "VBLORA", "OFT", "BOFT", "HRA"),
    *("FOURIERFT", "PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING"),
)
"""The methods whose first values owe nothing to the base, unless one of these options is set."""
_FROM_THE_BASE = ("use_dora", "trainable_token_indices", "prompt_tuning_init_text")
_RANDOM_STARTS = (True, False, "gaussian", "orthogonal")


def has_adapters(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(getattr(model, "peft_config", None), dict)


def base_of(model: Any) -> Any:
    wrapped = has_adapters(model) and hasattr(model, "get_base_model")
    return model.get_base_model() if wrapped else model


def base_names(model: nn.Module, keys: Mapping[str, Any]) -> dict[str, str]:
    """What each key was called before the model was wrapped. An adapter's own are left out."""
    if not has_adapters(model):
        return {key: key for key in keys}
    base = base_of(model)
    path = next(name for name, module in model.named_modules() if module is base)
    prefix = f"{path}." if path else ""
    names = {k: _base_name(base, k.removeprefix(prefix)) for k in keys if k.startswith(prefix)}
    return {key: name for key, name in names.items() if name is not None}


def adapter_names(model: Any, outlines: Mapping[str, Tensor]) -> dict[str, str]:
    """The keys that the active adapter's file holds, and what it calls each."""
    if not has_adapters(model) or model.peft_config[_active(model)].is_prompt_learning:
        return {}
    entries = importlib.import_module("peft").get_peft_model_state_dict(
        model, dict(outlines), _active(model), save_embedding_layers=False
    )
    keys = {id(tensor): key for key, tensor in outlines.items()}
    prefix = "base_model.model." * (base_of(model) is model)  # as after transformers' add_adapter
    return {keys[id(t)]: prefix + name for name, t in entries.items() if id(t) in keys}


def check_base_can_change(model: Any) -> None:
    """Some adapters take their first values from the weights that they were wrapped around."""
    for name, config in model.peft_config.items() if has_adapters(model) else ():
        method, start = (
            getattr(config.peft_type, "value", config.peft_type),
            getattr(config, "init_lora_weights", True),
        )
        doubts = [method] * (method not in _INDEPENDENT)
        doubts += [f"init_lora_weights={start!r}"] * (start not in _RANDOM_STARTS)
        doubts += [option for option in _FROM_THE_BASE if getattr(config, option, None)]
        if doubts:
            raise ValueError(
                f"The adapter {name!r} may have been made from the base's present weights "
                f"({', '.join(doubts)}), and would not fit new ones. Load the base with "
                "from_pretrained, and wrap it afterwards."
            )


def scale_differences(model: Any, folder: Path) -> list[str]:
    """An adapter's tensors fit another scale too, and would then compute something else."""
    path, live = folder / "adapter_config.json", model.peft_config[_active(model)]
    saved = json.loads(path.read_bytes()) if path.is_file() else {}
    return [
        f"{option} is {saved[option]} there and {getattr(live, option)} here"
        for option in ("lora_alpha", "use_rslora", "alpha_pattern")
        if option in saved and saved[option] != getattr(live, option, saved[option])
    ]


def _active(model: Any) -> str:
    active = model.active_adapters
    return str((active() if callable(active) else active)[0])


def _base_name(layer: Any, key: str) -> str | None:
    kept, parts = [], iter(key.split("."))
    for part in parts:
        children = getattr(layer, "_modules", {})
        layer = children.get(part)
        if children.keys().isdisjoint(_INNER):
            kept.append(part)
        elif part == "modules_to_save":  # a copy for each adapter
            layer = layer[next(parts)]
        elif part not in _INNER:
            return None
    return ".".join(kept)
