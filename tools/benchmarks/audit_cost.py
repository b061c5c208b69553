"""The audit's time and peak memory on distilgpt2, against one fp32 forward and backward."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import halfstep
from halfstep._bench.timing import interleave
from integration_tests.pretrained_workloads import distilgpt2


def contenders(shape, precisions):
    model, run = distilgpt2(*shape)

    def step():
        run(model).backward()
        model.zero_grad()

    audits = {p: lambda p=p: halfstep.audit(model, run, p) for p in precisions}
    return {"fp32 step": step, **audits}


def memory(name, shape, precisions):
    """This process's peak resident memory after loading the model, and after one call."""
    call = contenders(shape, precisions)[name]
    loaded = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    call()
    return loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4, 128), metavar=("ROWS", "TOKENS"))
    parser.add_argument("--precisions", nargs="+", default=["fp16", "bf16"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    # First, as a new process inherits its parent's peak.
    names = ["fp32 step", *args.precisions]
    peaks = {name: in_a_new_process(memory, name, args.shape, args.precisions) for name in names}
    steps = contenders(args.shape, args.precisions)
    steps["fp32 step"]()
    times = interleave(steps, rounds=args.rounds, warmup=0, clock=time.process_time)
    step_loaded, step_peak = peaks["fp32 step"]
    print(f"batch {args.shape[0]} x {args.shape[1]}, one thread, CPU time")
    for name, (loaded, peak) in peaks.items():
        growth = (peak - loaded) / (step_peak - step_loaded)
        print(
            f"{name:10} time {times[name]}, {times[name].seconds:.1f} s; "
            f"peak memory {peak / step_peak:.2f}, its growth after loading {growth:.2f}"
        )


if __name__ == "__main__":
    main()
