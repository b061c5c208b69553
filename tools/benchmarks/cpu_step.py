"""A 16-bit training step over the eager fp32 step, at each instruction level that this CPU has.

    python -m tools.benchmarks.cpu_step [--models gpt2 llama convnet] [--compile] [--stock]

torch reads its caps at import, so each level runs in a process of its own.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

import halfstep
from halfstep._bench.timing import interleave
from tools.benchmarks.models import MODELS, Workload

CAPS = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
LEVELS = {
    "AVX2": ("AVX2", "avx2", "AVX2"),
    "AVX-512": ("AVX512_CORE", "avx512", "AVX512"),
    "uncapped": (),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def plain_step(
    workload: Workload, context: Callable[[], AbstractContextManager[object]], scaled: bool = False
) -> Callable[[], None]:
    model, run = workload
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=scaled)

    def step() -> None:
        with context():
            loss = run(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def runtime_step(workload: Workload, precision: str, compile: bool) -> Callable[[], None]:
    model, run = workload
    rt = halfstep.Runtime(
        "cpu-bf16", precision=precision, compile=compile, scaler={"init_scale": 1024}
    )
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True))

    def step() -> None:
        rt.backward(run(model))
        optimizer.step()
        optimizer.zero_grad()
        assert not optimizer.step_was_skipped

    return step


def measure(args: argparse.Namespace) -> None:
    from torch._dynamo.utils import counters

    backend = halfstep.get_backend("cpu-bf16", precision=args.precision)
    offers = backend.describe()
    print(
        f"{offers['cpu']}, {offers['instructions']}, {torch.get_num_threads()} threads, "
        f"torch {offers['torch']}, fast path {offers['fast path']}"
    )
    native = offers[f"native {args.precision}"] == "yes"
    for name in args.models:
        build = MODELS[name]
        steps = {
            "fp32": plain_step(build(), nullcontext),
            "halfstep": runtime_step(build(), args.precision, compile=False),
        }
        if args.compile:
            steps["compiled"] = runtime_step(build(), args.precision, compile=True)
        if args.stock or native:
            autocast = torch.autocast("cpu", DTYPES[args.precision])
            steps["stock"] = plain_step(build(), lambda a=autocast: a, args.precision == "fp16")
        counters.clear()
        clock = time.process_time if args.cpu_time else time.perf_counter
        ratios = interleave(steps, rounds=args.rounds, warmup=2, clock=clock)
        columns = [f"fp32 {ratios.pop('fp32').seconds * 1e3:.0f} ms"]
        columns += [f"{contender} {ratio}" for contender, ratio in ratios.items()]
        if args.compile:
            columns.append(f"{counters['graph_break'].total()} graph breaks")
        print(f"  {name:9}", ", ".join(columns), flush=True)
        if native:
            pair = {contender: steps[contender] for contender in ("stock", "halfstep")}
            over_stock = interleave(pair, rounds=args.rounds, clock=clock)["halfstep"]
            print(f"  {name:9} halfstep over stock autocast {over_stock}", flush=True)


def reason_to_skip(level: str) -> str | None:
    highest = torch.backends.cpu.get_cpu_capability()
    x86 = highest in ("AVX2", "AVX512")
    if level == "uncapped":
        native = halfstep.get_backend("cpu-bf16").describe()["native bf16"] == "yes"
        return "this CPU has no bf16 instructions" if x86 and not native else None
    return None if highest == "AVX512" or highest == level else f"torch finds only {highest} here"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--compile", action="store_true", help="also time compile=True")
    parser.add_argument("--stock", action="store_true", help="also time stock autocast (slow)")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--here", action="store_true", help="time this process, as it is capped")
    args = parser.parse_args()
    if args.here:
        measure(args)
        return
    uncapped = {name: value for name, value in os.environ.items() if name not in CAPS}
    for level, caps in LEVELS.items():
        if reason := reason_to_skip(level):
            print(f"{level}: not measured, as {reason}.")
            continue
        print(f"{level}: ", end="", flush=True)
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--here"]
        subprocess.run(command, env=uncapped | dict(zip(CAPS, caps, strict=False)), check=True)


if __name__ == "__main__":
    main()
