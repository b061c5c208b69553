"""Chooses for each call of a model whether to replay it, and joins the replay to autograd.

A model's recordings share their memory, which is safe because a forward is never replayed while
another awaits its backward, and all results are copied out at once.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._divergence.trace import recomputing
from halfstep._errors import HalfstepError
from halfstep._graphs.recorder import ModelRecorder
from halfstep._graphs.recording import Recording
from halfstep._graphs.signature import of_inputs, of_model
from halfstep._protocols import Backend
from halfstep._tree import map_tensors, tensors_in, with_new_containers


class _Turn:
    """One replayed forward. Autograd holds it for as long as a backward may follow."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.is_over = recording, False


class Graphs:
    def __init__(
        self, module: nn.Module, backend: Backend, limit: int, blocks: Callable[[], list[nn.Module]]
    ) -> None:
        self._module, self._limit = module, limit
        self._recorder = ModelRecorder(module, backend, blocks)
        self._recordings: dict[Any, Recording] = {}
        self._turn: Callable[[], _Turn | None] = lambda: None

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs, module = (args, kwargs), self._module
        if not self._may_replay():
            return call(*args, **kwargs)
        given, (state, parameters) = of_inputs(inputs, module), of_model(module)
        if (recording := self._recordings.get((given, state))) is None:
            if len(self._recordings) >= self._limit or not parameters:
                return call(*args, **kwargs)
            recording = self._recorder.record(call, inputs)
            state, parameters = of_model(module)  # its first call may have set things up
            self._recordings[given, state] = recording
        self._turn = weakref.ref(turn := _Turn(recording))
        outputs = iter(_Replay.apply(turn, *tensors_in(inputs), *parameters))
        return map_tensors(lambda _: next(outputs), with_new_containers(recording.outputs))

    def _may_replay(self) -> bool:
        training = self._module.training and torch.is_grad_enabled()
        is_free = (turn := self._turn()) is None or turn.is_over
        return training and is_free and not (recomputing() or _saved_tensors_are_hooked())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: _Turn, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.turn, recording = turn, turn.recording
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*leaves[len(recording.inputs) :])
        outputs = recording.forward(leaves)
        ctx.mark_non_differentiable(
            *(o for at, o in enumerate(outputs) if at not in recording.reach)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.turn.is_over or torch.is_grad_enabled():
            raise HalfstepError(
                "With graphs=True a forward has one backward, and no second derivative. Add the "
                "losses up and call rt.backward once, or leave graphs out."
            )
        _ = ctx.saved_tensors  # which raises if a weight has changed since the forward
        ctx.turn.is_over = True
        return None, *ctx.turn.recording.backward(gradients)


def _saved_tensors_are_hooked() -> bool:
    """As inside a checkpoint, which would take the recording's activations for its own."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooked"):
            return False
    except RuntimeError:
        return True
