"""Fills in what a loader's state from an earlier release lacks."""

from collections.abc import Mapping
from typing import Any

_LOADER = {"early_looks": 0, "looks_between_epochs": False, "counters": {}, "orders": {}}
_PASS = {"offset": 0, "drawn": None, "start_state": None, "with_gradients": False}


def completed(state: Mapping[str, Any]) -> dict[str, Any]:
    setup = {"own_share": False, **state["setup"]}
    if saved := state["pass"]:
        if "start_state" not in saved and setup["streams"] and saved["split"]:
            saved = {**saved, "fingerprint": None}  # Format 1 held rank 0's for every stream.
        saved = {**_PASS, **saved}
        saved["fingerprint"] = saved["fingerprint"] or None  # 0 was a batch of an unknown class.
        saved["bookmark"] = saved["bookmark"] and {"following": None, **saved["bookmark"]}
    return {**_LOADER, **state, "setup": setup, "pass": saved}
