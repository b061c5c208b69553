"""halfstep beside hand-written PyTorch, Accelerate and Lightning Fabric, on the same work."""

import argparse
import contextlib
import functools
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import halfstep
from halfstep._bench.timing import interleave
from halfstep._text import table
from tools.benchmarks import contenders
from tools.benchmarks.real_models import HEADLINE, HELD_OUT

Step = Callable[[], None]


@dataclass(frozen=True)
class Work:
    title: str
    precision: str
    model: Callable[[], nn.Module]
    inputs: tuple[int, ...]
    calls: int
    update_only: bool = False
    """Whether gradients are supplied in place of a real backward."""

    def parts(self, device: torch.device) -> tuple:
        torch.manual_seed(0)
        model = self.model().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 1e4))
        return model, optimizer, scheduler, torch.randn(self.inputs).to(device)


def tiny_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    )


class Gains(nn.Module):
    """38M parameters in 144 tensors, under about the cheapest forward and backward there can be."""

    def __init__(self) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.ones(512, 512) for _ in range(144))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([(gain * x).mean() for gain in self.gains])


class Supplied(Gains):
    """Its backward hands over gradients that already exist, so that only the update is timed."""

    class Nothing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, model, anchor):
            ctx.model = model
            return anchor.new_ones(1)

        @staticmethod
        def backward(ctx, _):
            for gain, gradient in zip(ctx.model.gains, ctx.model.gradients, strict=True):
                gain.grad = gradient
            return None, None

    def forward(self, x: Tensor) -> Tensor:
        return self.Nothing.apply(self, self.gains[0])

    def refill(self) -> None:
        """Outside the timed part. Their norm, unscaled, is about 6, so the clip acts."""
        if not hasattr(self, "gradients"):
            self.gradients = [torch.empty_like(gain) for gain in self.gains]
        for gradient in self.gradients:
            gradient.fill_(64.0)


WORKS = {
    "tiny": Work("Tiny MLP, bf16, fused AdamW, clip, scheduler", "bf16", tiny_mlp, (16, 32), 100),
    "update": Work("38M, fp16: unscale, check, clip, AdamW", "fp16", Supplied, (1,), 1, True),
    "step": Work("38M, fp16, with a cheap forward and backward", "fp16", Gains, (512, 512), 1),
}


def by_hand(work: Work, parts: tuple, device: torch.device) -> Step:
    model, optimizer, scheduler, x = parts
    scaler = torch.amp.GradScaler(device.type)

    def bf16() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            outputs = model(x)
        outputs.float().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    def fp16() -> None:
        with torch.autocast(device.type, torch.float16):
            outputs = model(x)
        scaler.scale(outputs.float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()

    return fp16 if work.precision == "fp16" else bf16


def with_halfstep(work: Work, parts: tuple, backend: str, **options: object) -> Step:
    rt = halfstep.Runtime(backend, precision=work.precision, max_grad_norm=0.01, **options)
    (model, optimizer, scheduler), x = rt.prepare(*parts[:3]), parts[3]

    def step() -> None:
        rt.backward(model(x).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return step


def with_accelerate(work: Work, parts: tuple, device: torch.device) -> Step:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(mixed_precision=work.precision, cpu=device.type == "cpu")
    (model, optimizer, scheduler), x = accelerator.prepare(*parts[:3]), parts[3]

    def step() -> None:
        accelerator.backward(model(x).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return step


def with_fabric(work: Work, parts: tuple, device: torch.device) -> Step:
    from lightning_fabric import Fabric

    precision = {"bf16": "bf16-mixed", "fp16": "16-mixed"}[work.precision]
    fabric = Fabric(accelerator=device.type, devices=1, precision=precision)
    (model, optimizer), scheduler, x = fabric.setup(*parts[:2]), parts[2], parts[3]

    def step() -> None:
        fabric.backward(model(x).square().mean())
        fabric.clip_gradients(model, optimizer, max_norm=0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return step


def compare(work: Work, backend: halfstep.Backend, rounds: int) -> None:
    device = backend.device
    makers: dict[str, Callable[[tuple], Step]] = {
        "by hand": lambda parts: by_hand(work, parts, device),
        "halfstep": lambda parts: with_halfstep(work, parts, backend.name),
    }
    if backend.name == "cpu-bf16" and work.precision == "bf16":
        makers["halfstep, stock kernels"] = lambda parts: with_halfstep(
            work, parts, backend.name, fast_path=False
        )
    if work.precision == "bf16" or device.type != "cpu":  # neither scales fp16 on the CPU
        makers["Accelerate"] = lambda parts: with_accelerate(work, parts, device)
        makers["Fabric"] = lambda parts: with_fabric(work, parts, device)
    parts = {name: work.parts(device) for name in makers}
    steps = {name: make(parts[name]) for name, make in makers.items()}

    def before(name: str) -> None:
        if work.update_only:
            parts[name][0].refill()

    print(f"\n{work.title}")
    for name in list(steps):
        try:
            before(name)
            steps[name]()
        except NotImplementedError as refusal:  # Fabric cannot clip for a fused optimizer in fp16
            print(f"  {name} is left out: {refusal}")
            del steps[name]

    calls = max(work.calls, contenders.steps_between_waits(backend))
    ratios = interleave(
        steps, rounds=rounds, calls=calls, before=before, wait=lambda: backend.flush(wait=True)
    )
    print(table((f"  {name}", f"{r.seconds * 1e3:.3f} ms", r) for name, r in ratios.items()))


def compare_real(model: str, backend: halfstep.Backend, rounds: int, names: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        steps = {
            name: stack.enter_context(
                contenders.in_a_process(
                    (contenders.CONTENDERS | contenders.ON_THE_CPU)[name],
                    functools.partial(contenders.real_model, model),
                    backend.name,
                )
            )
            for name in names
        }
        # The last contender's threads spin for a moment before they sleep.
        ratios = interleave(steps, rounds=rounds, before=lambda _: time.sleep(0.05))
        peaks = {name: step() for name, step in steps.items()}
    print(f"\n{(HEADLINE | HELD_OUT)[model].title}")
    milliseconds = 1e3 / contenders.steps_between_waits(backend)
    rows = [
        (
            f"  {name}",
            f"{ratio.seconds * milliseconds:.0f} ms",
            ratio,
            f"{peaks[name] / 2**20:,.0f} MiB",
        )
        for name, ratio in ratios.items()
    ]
    print(table(rows), flush=True)


def compare_imports(rounds: int) -> None:
    script = "import time, torch; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    statements = ["import halfstep", "from halfstep import Runtime"]
    statements += ["import accelerate", "import lightning_fabric"]
    seconds: dict[str, list[float]] = {statement: [] for statement in statements}
    # With cached bytecode, as after an install.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(rounds):
        for statement, samples in seconds.items():
            command = [sys.executable, "-c", script.format(statement)]
            samples.append(float(subprocess.check_output(command, env=environment)))
    print("\nImport, beyond torch")
    print(table((f"  {name}", f"{statistics.median(s):.3f} s") for name, s in seconds.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu-bf16")
    everything = [*HEADLINE, *HELD_OUT, *WORKS, "import"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, help="default: 15 for real models, and else 31")
    parser.add_argument("--without", nargs="+", default=(), help="programs to leave out")
    args = parser.parse_args()
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    backend = halfstep.get_backend(args.backend)
    if backend.lazy:
        parser.error("this work uses fused optimizers, which XLA lacks; run the xla benchmark")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {backend.describe()}")
    print("Median time per step, and its ratio to the hand-written step with the quartiles.")
    names = [*contenders.CONTENDERS, *(contenders.ON_THE_CPU if backend.name == "cpu-bf16" else ())]
    names = [name for name in names if name not in args.without]
    for name in args.only:
        if name in WORKS:
            compare(WORKS[name], backend, args.rounds or 31)
        elif name == "import":
            compare_imports(rounds=5)
        else:
            compare_real(name, backend, args.rounds or 15, names)


if __name__ == "__main__":
    main()
