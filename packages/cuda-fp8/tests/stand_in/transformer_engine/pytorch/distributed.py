import contextlib
import types

import torch.utils.checkpoint

from .quantization import _state, autocast

_region = types.SimpleNamespace(phase=None)


def in_fp8_activation_recompute_phase():
    return _region.phase == "recompute"


@contextlib.contextmanager
def _phase(name, inner):
    _region.phase = name
    try:
        with inner:
            yield
    finally:
        _region.phase = None


def checkpoint(function, *args, **kwargs):
    assert kwargs.pop("use_reentrant", True) is False, "Reentrant mode loses gradients."
    for swallowed in "debug", "context_fn", "determinism_check", "tp_group":
        kwargs.pop(swallowed, None)
    again = autocast(enabled=_state.recipe is not None, recipe=_state.recipe)
    contexts = _phase("forward", contextlib.nullcontext()), _phase("recompute", again)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        return torch.utils.checkpoint.checkpoint(
            function, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs
        )
