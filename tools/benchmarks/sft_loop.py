"""TRL's SFTTrainer as a function that takes one step, so that it can race like any loop."""

import ctypes
import functools
import platform
import queue
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_STEPS = 10_000
_M_ARENA_MAX = -8


def with_sft(
    model: nn.Module,
    batch: dict,
    backend: str,
    precision: str = "bf16",
    stock: bool = False,
    **options: Any,
) -> Callable[[], Tensor]:
    """With TRL's defaults: bf16, its chunked loss and checkpointing. `options` are a Runtime's."""
    import datasets
    import tokenizers
    import transformers
    import trl

    from halfstep.integrations.transformers import Trainer

    turns, losses = queue.SimpleQueue(), queue.SimpleQueue()

    class TakesTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.get()

        def on_log(self, *_: Any, logs: dict, **__: Any) -> None:
            losses.put(torch.tensor(logs["loss"]))

    ids = batch["input_ids"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    args = trl.SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=len(ids),
        max_length=None,
        max_steps=_STEPS,
        logging_steps=1,
        use_cpu=ids.is_cpu,
        save_strategy="no",
        disable_tqdm=True,
    )
    # TRL's loss leaves nothing to fuse, and the model's own lacks only TRL's two metrics.
    members = (
        {"compute_loss": transformers.Trainer.compute_loss} if options.get("fuse_loss") else {}
    )
    runtime = {"backend": backend, "precision": precision, **options}
    ours = functools.partial(
        type("SFTTrainer", (Trainer, trl.SFTTrainer), members), runtime=runtime
    )
    trainer = (trl.SFTTrainer if stock else ours)(
        model,
        args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": ids.tolist() * 50}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="end"
        ),
        callbacks=[TakesTurns()],
    )
    trainer.remove_callback(transformers.PrinterCallback)

    def train() -> None:
        try:
            trainer.train()
        except Exception as error:
            losses.put(error)

    def step() -> Tensor:
        turns.put(None)
        if isinstance(loss := losses.get(), Exception):
            raise loss
        return loss

    if platform.libc_ver()[0] == "glibc":  # whose other threads would get an allocator of their own
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    threading.Thread(target=train, daemon=True).start()
    return step
