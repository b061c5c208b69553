"""Long-lived ranks that run the calls of a loop machine in the test's process."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from loop_script import Rank

PATIENCE_SECONDS = 60


def serve(pipe, store, rank, world_size, shard):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
    runner = Rank(shard)
    while True:
        call = pipe.recv()
        try:
            pipe.send((runner.call(*call), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class RankProcesses:
    def __init__(self, world_size, shard, folder):
        self.world_size, self.shard, self.folder = world_size, shard, folder
        self.pipes, self.processes = [], []

    def call(self, name, *args):
        if not self.processes:
            self.start()
        try:
            for pipe in self.pipes:
                pipe.send((name, *args))
            return self.answers(name)
        except BaseException:
            self.close()  # The other ranks may be stuck in a collective.
            raise

    def answers(self, name):
        answers = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in answers]:
            ready = wait(waiting, PATIENCE_SECONDS)
            if not ready:
                raise TimeoutError(f"Ranks {list(map(self.pipes.index, waiting))} hang in {name}.")
            for pipe in ready:
                answers[pipe], error = pipe.recv()
                if error:
                    raise RuntimeError(f"Rank {self.pipes.index(pipe)} failed in {name}:\n{error}")
        return [answers[pipe] for pipe in self.pipes]

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        store = os.path.join(tempfile.mkdtemp(dir=self.folder), "store")
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            args = (theirs, store, rank, self.world_size, self.shard)
            process = context.Process(target=serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.pipes, self.processes = [], []
