"""What the plug-ins share: a Runtime whose engine is told everything by another library's loop."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._gradients import Gradients, Number
from halfstep._loop.clips import Clip
from halfstep._loop.closure import step_with_closure
from halfstep._loop.in_backward import updates_in_backward
from halfstep._runtime.model import unwrap
from halfstep._runtime.runtime import Runtime
from halfstep._runtime.weights import explain_mixed_dtypes
from halfstep._step.window import Phase, Window
from halfstep.integrations import _state_dtypes

OWN_LOOP = "write the loop with halfstep.Runtime"


class Driver:
    """A Trainer has divided its losses already, so here they add up, as in plain PyTorch."""

    def __init__(self, arguments: Mapping[str, Any], reduces: bool) -> None:
        """`reduces` is False where the Trainer averages the ranks' gradients by itself."""
        self.runtime = runtime = Runtime(**{**arguments, "accumulate": "manual"})
        if runtime.backend.lazy:
            raise ValueError(
                f"The {runtime.backend.name} backend's device is lazy, and a Trainer has its own "
                f"way to run and reduce on it. Use the Trainer without halfstep, or {OWN_LOOP}."
            )
        self._engine, self._tracker = runtime._loop.engine, runtime._preparer.tracker
        self._reduces = reduces and runtime.world_size > 1
        if not reduces:
            self._tracker.leave_reducing_to_the_caller()
        self.max_grad_norm = self._engine.settings.max_grad_norm
        self._scale = runtime.scaler.get_scale()
        """Of the gradients whose optimizer has not been seen yet."""
        self._latest_loss: Number = math.nan
        self._loaded_updates: list[int] = []
        """The saved counts of those optimizers."""
        self._loaded_state: dict[int, _state_dtypes.Kept] = {}
        """By optimizer, until its next step: a Trainer may load that after this."""

    # Setting up

    def prepare_model(self, module: nn.Module, trains: bool) -> Any:
        """Its dtypes are final at once: a Trainer loads and wraps it before it has an optimizer."""
        self._tracker.foretell(unwrap(module), trains)
        model = self.runtime.prepare(module)
        self._expect_parameters()
        return model

    def take_in_changes(self) -> None:
        self._tracker.refresh()

    def _expect_parameters(self) -> None:
        if not self._reduces:
            self._engine.backward.expect(
                [p for m in self.runtime._job.models for p in m.parameters()]
            )

    def prepare_optimizer(self, optimizer: Optimizer) -> Any:
        if updates_in_backward(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} updates during backward, which halfstep cannot do "
                f"under a Trainer. Choose another optimizer, or {OWN_LOOP}."
            )
        self._follow_scale()
        prepared = self.runtime.prepare(optimizer)
        if self._loaded_updates:
            prepared._stepper.window.count_from(self._loaded_updates.pop(0))
        return prepared

    def window(self, optimizer: Optimizer) -> Window:
        """Fabric first shows an optimizer when it steps, so that one keeps its gradients."""
        for window in self._engine.windows:
            if window.optimizer is optimizer:
                return window
        window = self.prepare_optimizer(optimizer)._stepper.window
        self._engine.count_plain_backward(window, self._latest_loss)
        return window

    def release_all_but(self, *staying: object) -> None:
        job = self.runtime._job
        held = (*job.models, *job.optimizers)
        self.runtime.release(*(each for each in held if not any(each is s for s in staying)))
        self._expect_parameters()

    def has_device(self, device: torch.device) -> bool:
        own = self.runtime.device
        indices = {own.index, device.index} - {None}
        return own.type == device.type and (own.type == "cpu" or len(indices) < 2)

    # The step

    @contextmanager
    def forward(self) -> Iterator[None]:
        """What a prepared model does around a call, for a Trainer that calls the original."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._tracker.before_forward()
        try:
            with self.runtime.autocast():
                yield
        except RuntimeError as error:
            if self._engine.settings.bf16_weights:
                explain_mixed_dtypes(error)
            raise

    def backward(self, loss: Tensor, last: bool, options: Mapping[str, Any]) -> None:
        self._follow_scale()
        self._latest_loss = loss.detach().sum().float()
        with self._without_autocast():
            self._engine.add(loss, 1.0, last, False, options)

    def unscale(self, window: Window) -> None:
        """Make `.grad` the true gradient, which it already is without a scale or a reduction."""
        if self._engine.units.scaling or self._reduces:
            self._unscale(window)

    def clip(self, clip: Clip) -> Tensor | None:
        for window in self._engine.windows:
            if not clip.parameters.isdisjoint(window.parameters()):
                self._unscale(window)
        return clip.apply(self._engine)

    def clip_in_update(self, limit: float | None) -> None:
        """Clip by norm inside the coming updates, where it costs no pass over the gradients."""
        self._engine.clip_to(limit)

    def step(self, window: Window, **keywords: Any) -> None:
        self._put_state_back(window)
        self._count(window)
        with self._without_autocast(), self._engine.updater.passing(keywords):
            self._engine.end_micro_batch(window)
            self._engine.close(window)
        window.catch_up()  # the Trainer reads the original optimizer, which must not lag

    def step_with_closure(self, window: Window, closure: Any, **keywords: Any) -> Any:
        self._put_state_back(window)
        loop = self.runtime._loop
        stepper = next(each for each in loop.steppers if each.window is window)
        if not window.take_fingerprint():
            self._engine.discard(window, set_to_none=True)
        with self._engine.updater.passing(keywords):
            return step_with_closure(loop, stepper, closure)

    def _unscale(self, window: Window) -> None:
        if window.phase is not Phase.UNSCALED:
            self._count(window)
            self._engine.unscale(window)

    def _count(self, window: Window) -> None:
        """Whatever gradients there are weigh 1, unless they lack the scale or the reduction."""
        gradients = (p.grad for p in window.parameters() if p.grad is not None)
        matters = self._engine.units.scaling or self._reduces
        if matters and not window.reached and any(each.any() for each in gradients):
            raise HalfstepError(
                "These gradients did not come through the Trainer, so they are neither scaled nor "
                "reduced. In place of loss.backward(), call self.accelerator.backward(loss), "
                "self.manual_backward(loss) or fabric.backward(loss)."
            )
        self._engine.count_plain_backward(window)

    def _follow_scale(self) -> None:
        """The engine converts its windows' gradients when the scale moves. These are the rest."""
        before, self._scale = self._scale, self.runtime.scaler.get_scale()
        if self._scale != before:
            owned = {p for window in self._engine.windows for p in window.parameters()}
            models = self.runtime._job.models
            rest = {p: None for model in models for p in model.parameters() if p not in owned}
            Gradients(rest).multiply(self._scale / before)

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self.runtime.device.type, enabled=False)

    # What a Trainer's checkpoint lacks

    def state_dict(self) -> dict[str, Any]:
        """The counts key the noise with which bf16 weights are rounded."""
        self._engine.catch_up()
        backend = self.runtime.backend.state_dict()
        kept = {at: _state_dtypes.keep(w.optimizer) for at, w in enumerate(self._engine.windows)}
        return {
            "state": kept | self._loaded_state,
            "scaler": self.runtime.scaler.state_dict(),
            "backwards": self._engine.backward.count,
            "updates": [window.updates for window in self._engine.windows] + self._loaded_updates,
            # One rank writes this and all read it, so generators stay the Trainer's affair.
            "backend": {key: value for key, value in backend.items() if key != "rng"},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.runtime.scaler.load_state_dict(state["scaler"])
        self.runtime.backend.load_state_dict(state["backend"])
        self._engine.backward.count_from(state["backwards"])
        for window, updates in zip(self._engine.windows, state["updates"], strict=False):
            window.count_from(updates)
        self._loaded_updates = list(state["updates"][len(self._engine.windows) :])
        self._loaded_state = dict(state.get("state", {}))

    def put_states_back(self) -> None:
        """For a Trainer that has loaded its optimizers by now, and steps them by itself."""
        for window in self._engine.windows:
            self._put_state_back(window)

    def _put_state_back(self, window: Window) -> None:
        if self._loaded_state:
            kept = self._loaded_state.pop(self._engine.windows.index(window), {})
            _state_dtypes.put_back(window.optimizer, kept)
