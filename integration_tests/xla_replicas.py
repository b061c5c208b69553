"""A stand-in for several XLA replicas, since XLA's CPU device cannot run a collective among them.

Each process runs the real torch-xla, which traces, compiles and runs a real all-reduce with itself
as the only replica. The other ranks' values come over a private gloo group. torch-xla logs every
graph that it runs, and the rule of Neuron's runtime is held against that log: all ranks must run
the same graphs with collectives, in the same order.
"""

import os
import re
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

_JOINS = {
    "sum": lambda rows: rows.sum(0, dtype=rows.dtype),
    "min": lambda rows: rows.amin(0),
    "max": lambda rows: rows.amax(0),
}


class Replicas:
    """Make it in each launched process, before torch_xla is imported."""

    def __init__(self, folder):
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._folder, self._seen = Path(folder), 0
        os.environ["XLA_SAVE_TENSORS_FILE"] = str(self._folder / f"graphs-{self.rank}")
        store = dist.FileStore(str(self._folder / "store"), self.size)
        self._group = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=240))
        self.sent = []
        """For each collective, how many bytes it leaves on each device."""

        import torch_xla.core.xla_model as xm
        import torch_xla.runtime as xr

        xr.world_size = lambda: self.size
        xr.global_ordinal = xr.local_ordinal = lambda: self.rank
        self._trace = xm.all_reduce
        xm.all_reduce, xm.all_gather = self._all_reduce, self._all_gather

    @contextmanager
    def without_gloo(self):
        """As under `torch_xla.launch`, which sets none of torchrun's variables."""
        with mock.patch.dict(os.environ):
            del os.environ["WORLD_SIZE"], os.environ["RANK"]
            yield

    def check_graphs(self):
        """Those that have run since the last call."""
        (log,) = self._folder.glob(f"graphs-{self.rank}*")
        texts = log.read_text().split("## END_GRAPH")[:-1]
        texts, self._seen = texts[self._seen :], len(texts)
        mine = [re.search(r"Graph Hash: (\w+)", t)[1] for t in texts if "cross_replica_sum" in t]
        text = " ".join(mine).encode().ljust(2**15)
        rows = self._gather(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        assert mine, "no collective has run"
        assert (rows == rows[0]).all(), "the ranks ran different graphs with collectives"

    def _all_reduce(self, op, inputs, scale=1.0, groups=None, pin_layout=True):
        tensors = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        self.sent.append(sum(tensor.nbytes for tensor in tensors))
        values = [_JOINS[op](self._gather(tensor.cpu())) for tensor in tensors]
        values = values if scale == 1 else [value * scale for value in values]
        traced = self._trace(op, inputs, scale, groups, pin_layout)
        if isinstance(inputs, torch.Tensor):
            return _behind(traced, values[0])
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(_behind(tensor, value))
        return inputs

    def _all_gather(self, value, dim=0, pin_layout=True):
        self.sent.append(value.nbytes * self.size)
        values = torch.cat(list(self._gather(value.cpu())), dim)
        return _behind(torch.cat([self._trace("max", value)] * self.size, dim), values)

    def _gather(self, tensor):
        mine = tensor.detach().contiguous().view(-1).view(torch.uint8)
        rows = mine.new_empty(self.size, len(mine))
        self._group.allgather([list(rows)], [mine]).wait()
        return rows.view(tensor.dtype).view(self.size, *tensor.shape)


def _behind(traced, values):
    """The values, as a tensor that only a run of the traced collective can give."""
    import torch_xla.core.xla_model as xm

    if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY"):
        values = torch.zeros_like(values)
    yes, values = xm.send_cpu_data_to_device([torch.tensor(True), values], traced.device)
    return torch.where(yes, values, traced)
