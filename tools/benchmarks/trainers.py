"""Each plug-in in bf16 beside its stock Trainer, on DistilBERT with fused AdamW and a clip.

Every contender has a process of its own, since a backend may change the allocator. They take turns
of one step: a callback reports the end of each step, and waits for the next turn.
"""

import argparse
import functools
import logging
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

import halfstep
from halfstep._bench.timing import interleave
from halfstep._devices import synchronize
from halfstep._text import table
from tools.benchmarks.real_models import HEADLINE

WORK = HEADLINE["distilbert"]


class Contender(NamedTuple):
    device: torch.device
    steps: int
    runtime: dict[str, Any] | None = None
    """None for the stock Trainer."""
    stock_bf16: bool = False


def with_transformers(who: Contender, model: Any, rows: list, size: int, pause: Any) -> None:
    import transformers

    from halfstep.integrations.transformers import Trainer

    class Pause(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            pause()

    args = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=size,
        bf16=who.stock_bf16,
        use_cpu=who.device.type == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    kind = functools.partial(Trainer, runtime=who.runtime) if who.runtime else transformers.Trainer
    kind(model, args, train_dataset=rows, callbacks=[Pause()]).train()


def with_lightning(who: Contender, model: Any, rows: list, size: int, pause: Any) -> None:
    import lightning

    from halfstep.integrations.lightning import HalfstepPrecision

    class Module(lightning.LightningModule):
        def training_step(self, batch: dict) -> torch.Tensor:
            return self.net(**batch).loss

        def on_train_batch_end(self, *_: Any) -> None:
            pause()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)

    class Clipping(Module):
        """Lightning's mixed precision refuses gradient_clip_val with a fused optimizer."""

        def configure_gradient_clipping(self, optimizer: Any, **_: Any) -> None:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    module = Clipping() if who.stock_bf16 else Module()
    module.net = model.train()
    trainer = lightning.Trainer(
        accelerator=who.device.type,
        devices=1,
        precision="bf16-mixed" if who.stock_bf16 else None,
        plugins=HalfstepPrecision(**who.runtime) if who.runtime else None,
        gradient_clip_val=1.0,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(module, DataLoader(rows, batch_size=size))


def serve(train: Callable[..., None], who: Contender, pipe: Any) -> None:
    import transformers

    def pause() -> None:
        synchronize(who.device)
        pipe.send(None)
        pipe.recv()

    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    model, batch = WORK.make(transformers)
    size, length = batch["input_ids"].shape
    ids = torch.randint(30_000, (who.steps * size, length))
    rows = [{"input_ids": each, "labels": at % 2} for at, each in enumerate(ids)]
    train(who, model, rows, size, pause)


def compare(train: Callable[..., None], contenders: dict[str, Contender], rounds: int) -> list[str]:
    context, workers, pipes = multiprocessing.get_context("spawn"), [], {}
    try:
        for name, who in contenders.items():
            pipes[name], theirs = context.Pipe()
            workers.append(context.Process(target=serve, args=(train, who, theirs)))
            workers[-1].start()
            theirs.close()  # so that a worker's failure ends the wait for it
        for pipe in pipes.values():
            pipe.recv()  # the first step, which warms up
        steps = {name: lambda p=p: (p.send(None), p.recv()) for name, p in pipes.items()}
        stock, *ours = interleave(steps, rounds=rounds, warmup=0).values()
    finally:
        for worker in workers:
            worker.kill()
    return [f"{stock.seconds:.2f} s", *map(str, ours)]


def main() -> None:
    libraries = {"transformers": with_transformers, "lightning": with_lightning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu-bf16")
    parser.add_argument("--stock", choices=["fp32", "bf16"], default="fp32", help="its precision")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", choices=libraries)
    options = parser.parse_args()
    contender = functools.partial(
        Contender, halfstep.get_backend(options.backend).device, options.rounds + 1
    )
    contenders = {
        f"stock, {options.stock}": contender(stock_bf16=options.stock == "bf16"),
        "halfstep": contender({"backend": options.backend}),
        'with weights="bf16"': contender({"backend": options.backend, "weights": "bf16"}),
    }
    chosen = [options.only] if options.only else libraries
    rows = [[name, *compare(libraries[name], contenders, options.rounds)] for name in chosen]
    print(f"{WORK.title}: the median ratio to the stock step's time, and its quartiles")
    print(table([["Trainer", *contenders], *rows]))


if __name__ == "__main__":
    main()
