"""Each plug-in beside its stock Trainer in bf16, on DistilBERT with fused AdamW and a clip.

Every contender has a process of its own, since a backend may change the allocator. They take turns
of one step: a callback reports the end of each step, and waits for the next turn.
"""

import argparse
import functools
import logging
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

import halfstep
from halfstep._bench.timing import interleave
from halfstep._devices import synchronize
from halfstep._text import table
from tools.benchmarks.real_models import HEADLINE

WORK = HEADLINE["distilbert"]
CONTENDERS = {"stock": None, "halfstep": {}, 'with weights="bf16"': {"weights": "bf16"}}
STEPS = 1000
"""More than any run takes."""


def with_transformers(model: Any, rows: list, size: int, device: str, runtime: Any, pause: Any):
    import transformers

    from halfstep.integrations.transformers import Trainer

    class Pause(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            pause()

    args = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=size,
        max_steps=STEPS,
        bf16=True,
        use_cpu=device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    kind = functools.partial(Trainer, runtime=runtime) if runtime else transformers.Trainer
    kind(model, args, train_dataset=rows, callbacks=[Pause()]).train()


def with_lightning(model: Any, rows: list, size: int, device: str, runtime: Any, pause: Any):
    import lightning

    from halfstep.integrations.lightning import HalfstepPrecision

    class Module(lightning.LightningModule):
        def training_step(self, batch: dict) -> torch.Tensor:
            return self.net(**batch).loss

        def on_train_batch_end(self, *_: Any) -> None:
            pause()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)

        def configure_gradient_clipping(self, optimizer: Any, **_: Any) -> None:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    if runtime:
        del Module.configure_gradient_clipping
        own = {"plugins": HalfstepPrecision(**runtime), "gradient_clip_val": 1.0}
    else:  # which refuses gradient_clip_val with a fused optimizer, so its module clips
        own = {"precision": "bf16-mixed"}
    module = Module()
    module.net = model.train()
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_steps=STEPS, barebones=True, **own
    )
    trainer.fit(module, DataLoader(rows, batch_size=size))


def serve(train: Callable[..., None], device: torch.device, runtime: Any, pipe: Any) -> None:
    import transformers

    def pause() -> None:
        synchronize(device)
        pipe.send(None)
        pipe.recv()

    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    model, batch = WORK.make(transformers)
    size = len(batch["labels"])
    ids = torch.randint(30_000, (STEPS * size, batch["input_ids"].shape[1]))
    rows = [{"input_ids": each, "labels": at % 2} for at, each in enumerate(ids)]
    train(model, rows, size, device.type, runtime, pause)


def compare(train: Callable[..., None], backend: halfstep.Backend, rounds: int) -> list[str]:
    context, workers, pipes = multiprocessing.get_context("spawn"), [], {}
    try:
        for name, arguments in CONTENDERS.items():
            runtime = None if arguments is None else {"backend": backend.name, **arguments}
            pipes[name], theirs = context.Pipe()
            workers.append(
                context.Process(target=serve, args=(train, backend.device, runtime, theirs))
            )
            workers[-1].start()
            theirs.close()  # so that a worker's failure ends the wait for it
        for pipe in pipes.values():
            pipe.recv()
        steps = {name: lambda p=p: (p.send(None), p.recv()) for name, p in pipes.items()}
        stock, *ours = interleave(steps, rounds=rounds, warmup=2).values()
    finally:
        for worker in workers:
            worker.kill()
    return [f"{stock.seconds:.2f} s", *map(str, ours)]


def main() -> None:
    libraries = {"transformers": with_transformers, "lightning": with_lightning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu-bf16")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", choices=libraries)
    options = parser.parse_args()
    backend = halfstep.get_backend(options.backend)
    chosen = [options.only] if options.only else libraries
    rows = [[name, *compare(libraries[name], backend, options.rounds)] for name in chosen]
    print(f"{WORK.title}: the median ratio to the stock step's time, and its quartiles")
    print(table([["Trainer", *CONTENDERS], *rows]))


if __name__ == "__main__":
    main()
