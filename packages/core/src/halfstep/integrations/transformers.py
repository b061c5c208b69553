"""transformers' Trainer on a halfstep backend. `docs/guides/trainers.md` is its guide.

The Trainer reaches models, optimizers and gradients through its Accelerator. This one's hands
those to halfstep, so the loop and every subclass's `training_step` stay as they are.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._errors import HalfstepError
from halfstep._loop import clips
from halfstep._runtime.model import unwrap
from halfstep._runtime.runtime import Runtime
from halfstep.integrations._driver import OWN_LOOP, Driver, refuse_sharding

__all__ = ["Trainer"]

_STATE_FILE = "halfstep.pt"
_PRIVATE_METHODS = (
    *("_clip_grad_norm", "_maybe_log_save_evaluate", "_load_from_checkpoint"),
    *("_save_scaler", "_load_scaler"),
)
_HOOKS_THAT_SEE_GRADIENTS = ("on_pre_optimizer_step", "on_optimizer_step")


class Trainer(transformers.Trainer):  # type: ignore[misc]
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

    @property
    def runtime(self) -> Runtime:
        return self._driver.runtime

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_other_engines(self.args, self.model)
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled:  # by `accelerate launch`
            raise _cannot_combine("Accelerate's FSDP")
        self._driver = Driver(_merged(self._runtime_arguments, self.args), reduces=True)
        _check_agreement(self._driver, self.args)
        self.accelerator: Any = _Accelerator(self.accelerator, self, self._driver)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        # Seq2SeqTrainer generates with the original model.
        generates = getattr(self.args, "predict_with_generate", False)
        with self.runtime.autocast() if generates else nullcontext():
            return super().prediction_step(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        """The update clips for free, unless a callback is to see the clipped gradients."""
        self._update_clips = not any(map(_sees_gradients, self.callback_handler.callbacks))
        self._driver.clip_in_update(self.args.max_grad_norm if self._update_clips else None)
        return math.nan if self._update_clips else super()._clip_grad_norm(model)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if self._update_clips and grad_norm is not None:
            grad_norm = self.optimizer.last_step.grad_norm
        return super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # First, or a model that was made in 16 bits would round the checkpoint's fp32 weights.
        self._driver.prepare_model(self.model, trains=True)
        super()._load_from_checkpoint(*args, **kwargs)

    def _save_scaler(self, output_dir: str) -> None:
        super()._save_scaler(output_dir)
        if self.args.should_save:
            torch.save(self._driver.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_scaler(self, checkpoint: str | None) -> None:
        super()._load_scaler(checkpoint)
        if checkpoint is not None and (path := Path(checkpoint, _STATE_FILE)).exists():
            self._driver.load_state_dict(torch.load(path, weights_only=True))


class _Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Data and ranks stay Accelerate's affair."""

    def __init__(self, made: Any, trainer: Trainer, driver: Driver) -> None:
        self.__dict__ = vars(made)  # the Trainer has no way to name its Accelerator's class
        self._trainer, self._driver = trainer, driver
        self.scaler = driver.runtime.scaler if driver.runtime.scaler.is_enabled() else None

    def prepare_model(self, model: nn.Module, evaluation_mode: bool = False, **_: Any) -> Any:
        trains = not evaluation_mode and unwrap(model) is self._trainer.model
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


def _cannot_combine(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot go with halfstep's Trainer, which places the model, reduces the gradients "
        f"and updates by itself. Leave it out, use transformers' own Trainer, or {OWN_LOOP}, "
        "whose shard=True splits a model among the ranks."
    )


def _refuse_other_engines(args: Any, model: Any) -> None:
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    for what, asked in {
        "DeepSpeed": args.deepspeed or args.deepspeed_plugin,
        "TrainingArguments(fsdp=...)": args.fsdp,
        "TrainingArguments(parallelism_config=...)": args.parallelism_config,
        "Splitting the model as it loads": len(devices) > 1
        or getattr(model, "is_distributed_loading_by_transformers", False),
    }.items():
        if asked:
            raise _cannot_combine(what)
    if any(part in (name := args.optim.value) for part in ("lomo", "layerwise")):
        raise ValueError(
            f"optim={name!r} updates during backward, before halfstep has unscaled, reduced and "
            "checked the gradients. Choose another optimizer."
        )
    if args.bf16_full_eval or args.fp16_full_eval:
        raise ValueError(
            "bf16_full_eval and fp16_full_eval would cast the weights that halfstep keeps. Leave "
            "them out: evaluation runs in the runtime's precision, and weights='bf16' halves them."
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"This process sees {args.n_gpu} GPUs, for which the Trainer would use DataParallel. "
            f"Start it with `halfstep run --nproc {args.n_gpu}` or torchrun, or show it one GPU."
        )


def _merged(given: Mapping[str, Any], args: Any) -> dict[str, Any]:
    """The Runtime's arguments, with the TrainingArguments that halfstep carries out."""
    refuse_sharding(given)
    merged = dict(given)
    for ours, theirs in (
        ("accumulate", "gradient_accumulation_steps"),
        ("max_grad_norm", "max_grad_norm"),
    ):
        value = getattr(args, theirs)
        if (own := merged.pop(ours, value)) != "manual" and (own or 0) != value:
            raise ValueError(
                f"runtime has {ours}={own!r}, and TrainingArguments has {theirs}={value!r}. "
                "Set it in TrainingArguments alone."
            )
    compiling = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
    ddp = {name: getattr(args, f"ddp_{name}") for name in ("bucket_cap_mb", "broadcast_buffers")}
    for ours, theirs, options in ("compile", "torch_compile", compiling), ("ddp", "ddp_*", ddp):
        if options := {key: value for key, value in options.items() if value is not None}:
            own = merged.get(ours)
            held = dict(own) if isinstance(own, Mapping) else {own: True} if own == "blocks" else {}
            if own is False or held | options != options | held:
                raise ValueError(
                    f"runtime has {ours}={own!r}, and TrainingArguments' {theirs} asks for "
                    f"{options}. Set it in one place."
                )
            merged[ours] = held | options
    return merged


def _check_agreement(driver: Driver, args: Any) -> None:
    runtime, asked = driver.runtime, args.mixed_precision
    if asked not in ("no", runtime.backend.precision):
        source = f"{asked}=True" if args.bf16 or args.fp16 else "Accelerate's configuration"
        raise ValueError(
            f"{source} asks for {asked}, and the runtime computes in {runtime.backend.precision}. "
            "Leave that out, and choose with runtime={'precision': ...} alone."
        )
    if not driver.has_device(args.device):
        raise ValueError(
            f"The Trainer puts batches on {args.device}, and the {runtime.backend.name} backend "
            f"runs on {runtime.device}. Choose the backend of that device, or pass "
            f"TrainingArguments(use_cpu={runtime.device.type == 'cpu'})."
        )
    if args.world_size != runtime.world_size:
        raise ValueError(
            f"{runtime.world_size} ranks were started, and the Trainer deals data to "
            f"{args.world_size}. On CPUs, pass TrainingArguments(use_cpu=True)."
        )
