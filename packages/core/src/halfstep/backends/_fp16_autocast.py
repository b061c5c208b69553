"""fp16's autocast, which also reaches a model that the user has compiled."""

from contextlib import ExitStack
from typing import Any

import torch
from torch._functorch import config as tracing

TAG = " halfstep-fp16"
"""In the key of the compiler's caches, which cannot tell this autocast from torch's own."""


def fp16_autocast(device_type: str) -> torch.autocast:
    if not torch.compiler.is_dynamo_compiling():
        return _Fp16Autocast(device_type)
    _tag_all_traces()
    return torch.autocast(device_type, dtype=torch.float16, cache_enabled=False)


def _tag_all_traces() -> bool:
    """A compiled function that enters the context itself has no surroundings of ours."""
    if TAG not in getattr(torch.compiler.config, "cache_key_tag", TAG):
        torch.compiler.config.cache_key_tag += TAG
    return True


# Run while tracing. torch.compiler.assume_constant_result would import the compiler to say so.
vars(_tag_all_traces)["_dynamo_marked_constant"] = True


class _Fp16Autocast(torch.autocast):
    def __init__(self, device_type: str) -> None:
        super().__init__(device_type, dtype=torch.float16, cache_enabled=False)
        self._settings = ExitStack()

    def __enter__(self) -> Any:
        compiler: Any = torch.compiler.config
        tag = getattr(compiler, "cache_key_tag", None)
        if tag is not None:
            self._settings.enter_context(compiler.patch(cache_key_tag=tag + TAG))
        # Otherwise backward is traced under autocast, where its fp32 regions would overflow.
        if hasattr(tracing, "backward_pass_autocast"):
            self._settings.enter_context(tracing.patch(backward_pass_autocast="off"))
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        self._settings.close()
        return super().__exit__(*error)
