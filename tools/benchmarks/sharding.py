"""A sharded step of SmolLM2-135M beside hand-written FSDP2, and the bytes that each rank holds.

Memory is the most private memory that any rank had, above what it had before it made the model.
With --exact, glibc returns each tensor's memory when it is freed, so that only what is in use
counts. It needs Linux.
"""

import argparse
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import halfstep
from halfstep._bench.timing import Ratio, interleave
from halfstep._shards import local_part
from halfstep._text import table
from tools.benchmarks.memory import megabytes

MODEL, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", (2, 128)
SETUPS: dict[str, dict[str, Any]] = {
    "by hand": {},
    "default": {},
    "keep_freed_memory=True": {"keep_freed_memory": True},
    "from empty_weights": {},
    "accumulate=2": {"accumulate": 2},
    "accumulate=2, in shards": {"accumulate": 2, "shard": {"accumulate_sharded": True}},
    "weights='bf16'": {"weights": "bf16"},
    "LoRA": {},
}


def private() -> float:
    return sum(megabytes("/proc/self/status", field) for field in ("RssAnon", "RssShmem"))


class Peak(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.before = self.most = private()
        self.start()

    def run(self) -> None:
        while True:
            self.most = max(self.most, private())
            time.sleep(0.002)

    def read(self) -> float:
        return self.most - self.before


def load(dtype: Any = "auto") -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).train()


def loss_of(model: Any) -> torch.Tensor:
    tokens = torch.randint(1000, BATCH)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def by_hand(autocast: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    model = load()
    for part in (*model.model.layers, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.float().parameters(), fused=True)

    def step() -> None:
        with autocast():
            loss = loss_of(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step


def with_halfstep(rt: halfstep.Runtime, setup: str) -> tuple[Any, Callable[[], None]]:
    import peft
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    if setup == "from empty_weights":
        with halfstep.empty_weights():
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    else:
        model = load()
    if setup == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    if setup == "from empty_weights":
        rt.load_weights(model, snapshot_download(MODEL, allow_patterns="*.safetensors"))

    def step() -> None:
        rt.backward(loss_of(model))
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step


def runtime(setup: str) -> halfstep.Runtime:
    import peft  # noqa: F401  so that no import counts as the model's memory
    from transformers import LlamaForCausalLM  # noqa: F401

    logging.getLogger("halfstep").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    return halfstep.Runtime("cpu-bf16", **{"shard": True, "max_grad_norm": 1.0, **SETUPS[setup]})


def measure_time(rounds: int) -> Ratio:
    """In one process, so both have the same kernels and allocator, and only the step differs."""
    rt = runtime("default")
    steps = {"by hand": by_hand(rt.autocast)[1], "halfstep": with_halfstep(rt, "default")[1]}
    return interleave(steps, rounds=rounds, wait=dist.barrier)["halfstep"]


def measure_memory(setup: str, steps: int) -> list[float]:
    rt, peak = runtime(setup), Peak()
    optimizer, step = by_hand(rt.autocast) if setup == "by hand" else with_halfstep(rt, setup)
    loading = peak.read()
    for _ in range(steps * SETUPS[setup].get("accumulate", 1)):
        step()
    weights = optimizer.param_groups[0]["params"]
    state = [value for each in optimizer.state.values() for value in each.values()]
    held = [sum(local_part(t).nbytes for t in tensors) / 2**20 for tensors in (weights, state)]
    return [*held, loading, peak.read()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11, help="0 leaves the timing out")
    parser.add_argument("--steps", type=int, default=2, help="updates for each figure of memory")
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=SETUPS)
    parser.add_argument("--exact", action="store_true")
    args = parser.parse_args()
    if args.exact:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    if args.rounds:
        ratio = halfstep.launch(measure_time, args.ranks, [args.rounds])[0]
        print(f"Time: {ratio} of the hand-written step, at {ratio.seconds:.2f} s")
    rows = []
    for setup in args.setups:
        by_rank = halfstep.launch(measure_memory, args.ranks, (setup, args.steps))
        rows.append([setup, *(f"{max(each):,.0f}" for each in zip(*by_rank, strict=True))])
    print(table([["MiB", "weights", "optimizer", "peak, loading", "peak, training"], *rows]))
