"""What the Trainer's checkpoints need for halfstep's state, and for a sharded model."""

from pathlib import Path
from typing import Any

import torch
import transformers

from halfstep._arguments import local_path
from halfstep._runtime.runtime import Runtime
from halfstep._weights.pretrained import name_dtype
from halfstep.backends._repair import rebind
from halfstep.integrations._driver import Driver

_STATE_FILE, _SHARDS, _SCHEDULER = "halfstep.pt", "halfstep", "scheduler.pt"


class TrainerFiles(transformers.Trainer):  # type: ignore[misc]
    """A sharded run keeps a checkpoint of `rt.save` in place of `optimizer.pt`."""

    _driver: Driver
    _shards: bool

    @property
    def runtime(self) -> Runtime:
        return self._driver.runtime

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = local_path(output_dir or self.args.output_dir)
        if not self._shards:
            super().save_model(str(folder), _internal_call=True)
            if self.args.should_save:
                name_dtype(folder, self.model, {})
        else:
            model = self.accelerator.prepare_model(self.model, evaluation_mode=True)
            if hasattr(model, "save_pretrained"):
                model.save_pretrained(folder)
            else:
                self.runtime.export(model, folder / "model.safetensors")
            if self.args.should_save:
                torch.save(self.args, folder / "training_args.bin")
                if self.processing_class is not None:
                    self.processing_class.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        # First, or a model that was made in 16 bits would round the checkpoint's fp32 weights.
        model = self.accelerator.prepare_model(self.model)
        if self._shards:
            self.runtime.load_weights(model, folder)
        else:
            super()._load_from_checkpoint(folder, *args, **kwargs)

    def _load_best_model(self) -> None:
        if self._shards:
            self.runtime.load_weights(self.model, self.state.best_model_checkpoint)
        else:
            super()._load_best_model()
            self._driver.take_in_changes()  # PEFT has upcast the adapter

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._shards:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        self.runtime.save(Path(output_dir, _SHARDS), keep=1, frozen=False)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, _SHARDS).is_dir():
            self.runtime.load(Path(checkpoint, _SHARDS))
            self.lr_scheduler.load_state_dict(
                torch.load(Path(checkpoint, _SCHEDULER), weights_only=True)
            )
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
            if self._shards:  # from a run that was not
                rebind(self.optimizer.optimizer, {})

    def _save_scaler(self, output_dir: str) -> None:
        super()._save_scaler(output_dir)
        if self.args.should_save and not self._shards:
            torch.save(self._driver.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_scaler(self, checkpoint: str | None) -> None:
        super()._load_scaler(checkpoint)
        if checkpoint is not None and (path := Path(checkpoint, _STATE_FILE)).exists():
            self._driver.load_state_dict(torch.load(path, "cpu", weights_only=True))
            self._driver.put_states_back()
