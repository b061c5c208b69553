"""Keeps Dynamo out of the fast path's own frames."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def hide_from_dynamo(function: Function) -> Function:
    """Keep Dynamo from compiling the function by itself, as it would after a graph break.

    Unlike `torch.compiler.disable`, this costs nothing per call, and a trace can still inline it.
    """
    with contextlib.suppress(AttributeError):  # a later torch; the cost is a needless compile
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
