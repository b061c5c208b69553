"""transformers' Trainer on a halfstep backend. `docs/guides/trainers.md` is its guide.

The Trainer reaches models, optimizers and gradients through its Accelerator. This one's hands
those to halfstep, so the loop and every subclass's `training_step` stay as they are.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._loop import clips
from halfstep._runtime.model import unwrap
from halfstep._weights.peft_names import base_of
from halfstep.integrations._autocast_hooks import AutocastHooks
from halfstep.integrations._driver import OWN_LOOP, Driver
from halfstep.integrations._trainer_arguments import (
    cannot_combine,
    check_agreement,
    merged,
    refuse_other_engines,
)
from halfstep.integrations._trainer_files import TrainerFiles

__all__ = ["Trainer"]

_PRIVATE_METHODS = (
    *("_clip_grad_norm", "_maybe_log_save_evaluate", "_load_from_checkpoint"),
    *(
        "_save_scaler",
        "_load_scaler",
        "_save_optimizer_and_scheduler",
        "_load_optimizer_and_scheduler",
    ),
    *("_load_best_model", "_move_model_to_device", "_get_grad_norm"),
)
_HOOKS_THAT_SEE_GRADIENTS = ("on_pre_optimizer_step", "on_optimizer_step")


class Trainer(TrainerFiles):
    """It takes the stock Trainer's arguments, and in `runtime` those of `halfstep.Runtime`."""

    def __init__(self, *args: Any, runtime: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if not isinstance(runtime, (Mapping, type(None))):
            raise TypeError(
                "runtime must be a mapping of Runtime's arguments, such as "
                f"{{'backend': 'cpu-bf16'}}, not {runtime!r}."
            )
        absent = (name for name in _PRIVATE_METHODS if not hasattr(transformers.Trainer, name))
        if missing := ", ".join(absent):
            raise HalfstepError(
                f"The Trainer of transformers {transformers.__version__} has no {missing}, which "
                f"halfstep's extends. Install transformers 5.27, upgrade halfstep, or {OWN_LOOP}."
            )
        self._runtime_arguments = dict(runtime or {})
        self._update_clips = False
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        refuse_other_engines(self.args, self.model)
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled:  # by `accelerate launch`
            raise cannot_combine("Accelerate's FSDP")
        self._driver = Driver(merged(self._runtime_arguments, self.args), reduces=True)
        check_agreement(self._driver, self.args)
        self._shards = bool(self._runtime_arguments.get("shard")) and self.runtime.world_size > 1
        upcast = self._runtime_arguments.get("upcast_outputs", True)
        self._autocast_hooks = AutocastHooks(self.runtime.backend, upcast)
        self.accelerator: Any = _Accelerator(self.accelerator, self, self._driver)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._autocast_hooks.unwind()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._shards:
            super()._move_model_to_device(model, device)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        clip = self.accelerator.clip_grad_norm_
        return clip(model.parameters(), math.inf) if grad_norm is None else grad_norm

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        """The update clips for free, unless a callback is to see the clipped gradients."""
        self._update_clips = not any(map(_sees_gradients, self.callback_handler.callbacks))
        self._driver.clip_in_update(self.args.max_grad_norm if self._update_clips else None)
        clip = self.accelerator.clip_grad_norm_
        return math.nan if self._update_clips else clip(model.parameters(), self.args.max_grad_norm)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if self._update_clips and grad_norm is not None:
            grad_norm = self.optimizer.last_step.grad_norm
        return super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)


class _Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Data and ranks stay Accelerate's affair."""

    def __init__(self, made: Any, trainer: Trainer, driver: Driver) -> None:
        self.__dict__ = vars(made)  # the Trainer has no way to name its Accelerator's class
        self._trainer, self._driver = trainer, driver
        self.scaler = driver.runtime.scaler if driver.runtime.scaler.is_enabled() else None

    def prepare_model(self, model: nn.Module, evaluation_mode: bool = False, **_: Any) -> Any:
        trains = not evaluation_mode and unwrap(model) is self._trainer.model
        if unwrap(model) is self._trainer.model:
            # PEFT generates with the model inside it, and passes over that one's hooks in a call.
            for module in {unwrap(model), base_of(unwrap(model))}:
                self._trainer._autocast_hooks.add_to(module)
        return self._driver.prepare_model(model, trains)

    def prepare_optimizer(self, optimizer: Optimizer, **_: Any) -> Any:
        return self._driver.prepare_optimizer(optimizer)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(unwrap(model), *args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        """Each `train` starts here, and may have a new model."""
        trainer = self._trainer
        trainer.model_wrapped = trainer.model
        self._driver.release_all_but(trainer.model, getattr(trainer.optimizer, "optimizer", None))
        self._driver.clip_in_update(None)
        trainer._update_clips = False
        return super().free_memory(*objects)

    def autocast(self) -> AbstractContextManager[Any]:
        return self._driver.runtime.autocast()

    def backward(self, loss: Tensor, **options: Any) -> None:
        self._driver.backward(loss, self.sync_gradients, options)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        self._driver.unscale(self._driver.window((optimizer or self._trainer.optimizer).optimizer))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        return self._driver.clip(clips.by_norm(parameters, max_norm, float(norm_type)))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self._driver.clip(clips.by_value(parameters, clip_value))

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._trainer.optimizer.step_was_skipped

    def save_state(self, *_: Any, **__: Any) -> None:
        raise HalfstepError(
            "This Accelerator holds neither the model nor the optimizer. Use the Trainer's own "
            "checkpoints: save_strategy, and train(resume_from_checkpoint=...)."
        )

    load_state = save_state


def _sees_gradients(callback: Any) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(transformers.TrainerCallback, hook)
        for hook in _HOOKS_THAT_SEE_GRADIENTS
    )
