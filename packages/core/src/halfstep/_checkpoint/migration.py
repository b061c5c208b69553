"""Reads the state of an earlier release as the current one's. Loaders have `_data/migration.py`."""

import math
from collections.abc import Mapping
from typing import Any

from halfstep._checkpoint.values import require_list

# Version 1's unit until a weight above 0 had come.
_UNSET_UNIT = 1e-30


def shared(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {"tensor_parallel": 1, "left_out": [], "averages": [], **saved}


def local(saved: Mapping[str, Any], version: int, world_size: int) -> dict[str, Any]:
    saved = _from_version_1(saved, world_size) if version == 1 else saved
    engine = {"backwards": 0, **saved["engine"]}
    engine["windows"] = [{"spoiled": 0.0, **each} for each in require_list(engine["windows"])]
    loop = {"settings": {}, "trains_on": [], "batches_held": False, **saved["loop"]}
    loop["trains_on"] = [[*flags, False][:3] for flags in require_list(loop["trains_on"])]
    loop["optimizers"] = [
        {**each, "follows": {"leaves_rows": False, **each["follows"]}}
        for each in require_list(loop["optimizers"])
    ]
    return {**saved, "engine": engine, "loop": loop}


def _from_version_1(local: Mapping[str, Any], world_size: int) -> dict[str, Any]:
    """Version 2 split `accumulation` into `engine` and `loop`, and changed nothing else."""
    old = local["accumulation"]
    accumulate, unit = old["accumulate"], old["unit"]
    weighted = accumulate > 1 or world_size > 1
    engine = {
        **{key: old[key] for key in ("scale", "unit_is_shared", "overflowed")},
        "size": accumulate,
        "weighted": weighted,
        "unit": 0.0 if isinstance(unit, float) and unit <= _UNSET_UNIT else unit,
        "statistics": [],
        "windows": [_window(window, weighted) for window in old["windows"]],
    }
    loop = {
        "accumulate": accumulate,
        "first_accumulate": accumulate,
        "optimizers": [_optimizer(window) for window in old["windows"]],
    }
    rest = {key: value for key, value in local.items() if key != "accumulation"}
    return rest | {"engine": engine, "loop": loop}


def _window(old: Mapping[str, Any], weighted: bool) -> dict[str, Any]:
    pending, settled = old["pending_weights"], old["settled"]
    weight = pending[0] if pending else old["latest_weight"]
    share = weight if weighted or not isinstance(weight, float) else float(weight > 0)
    aside = any(each is not None for slots in require_list(old["set_aside"]) for each in slots)
    return {
        **{key: old[key] for key in ("updates", "gradients", "closed", "idle")},
        "last_step": old["last_step"] | {"weight": None, "loss_sum": math.nan},
        "ended": _totals(old["micro_batches"], old["weight"], old["weight"]),
        "current": _totals(min(old["backwards"], 1), weight, share),
        "reached": bool(pending),
        "unscaled": settled and {"norm": settled["norm"], "share": settled["total_weight"]},
        "set_aside": old["set_aside"] if aside else None,
        "spent": [],
        "placeholders": old["unused"],
    }


def _totals(count: int, weight: Any, share: Any) -> dict[str, Any]:
    """Losses were not saved."""
    if not count:
        return {"micro_batches": 0, "weight": 0.0, "share": 0.0, "loss": 0.0}
    return {"micro_batches": count, "weight": weight, "share": share, "loss": math.nan}


def _optimizer(old: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{key: old[key] for key in ("steps", "backwards", "awaits_zero_grad", "closed_early")},
        "weight": old["pending_weights"][0] if old["pending_weights"] else None,
        "last_batch": old["last_batch"] and bool(old["pending_weights"]),
        "set_to_none": True,
        "edits_gradients": old["owes_clip"],  # a clip that it did not record cannot be repeated
        "clips": [],
        "usual_clips": [],
        "follows": {"loader": None, "repeats": False},
    }
