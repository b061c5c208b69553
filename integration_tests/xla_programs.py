"""Programs that each need an XLA runtime of their own. Run as `xla_programs.py NAME`."""

import re
import sys

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from loops import (
    assert_same_update,
    batches,
    loss_of,
    micro_step,
    mlp,
    plain_updates,
    prepared,
    sgd,
)
from torch.utils.data import DataLoader
from torch_xla.debug import metrics

import halfstep


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1)


def is_split(tensor):
    return "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor)


def spmd():
    """Sharded and then data-parallel training on two devices, against plain fp32."""
    start, data = mlp(), batches(*[8, 5] * 4)
    expected = plain_updates(start, [data[i : i + 2] for i in range(0, 8, 2)], adamw, 0.3)
    for options in ({"shard": True}, {"spmd": True}):
        for precision in ("fp32", "bf16"):
            rt, model, optimizer = prepared(
                start, precision, adamw, backend="xla", accumulate=2, max_grad_norm=0.3, **options
            )
            for index, batch in enumerate(rt.prepare(DataLoader(data, batch_size=None))):
                if index == 6:
                    metrics.clear_all()
                assert is_split(batch[0])
                micro_step(rt, model, optimizer, batch)
            assert metrics.counter_value("UncachedCompile") is None
            weight = model[0].weight
            for tensor in (weight, *map(optimizer.state[weight].get, ["exp_avg", "exp_avg_sq"])):
                assert is_split(tensor) == ("shard" in options)
            assert_same_update(start, model.cpu(), expected, precision)


def traced_replicas():
    """Two replicas cannot execute on the CPU device, so the graph is read and never run."""
    xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())
    cuts, rendezvous = [], []
    torch_xla.sync = lambda wait=False: cuts.append(wait)
    xm.rendezvous = rendezvous.append

    class Untouched(type(halfstep.get_backend("xla"))):
        def distribute(self, module, *options):
            # The opening broadcast would have to execute.
            self.collectives.broadcast = lambda tensor: tensor
            return super().distribute(module, *options)

    rt, model = halfstep.Runtime(Untouched(), accumulate=3, max_grad_norm=1), mlp()
    assert rt.world_size == 2
    model, *optimizers = rt.prepare(model, sgd(model[0]), sgd(model[2]))
    for batch in batches(4, 4, 4):
        held = [p.grad for p in model.parameters() if p.grad is not None]
        assert not held or "all-reduce(" not in torch_xla._XLAC._get_xla_tensors_hlo(held)
        rt.backward(loss_of(model, [tensor.to(rt.device) for tensor in batch]), weight=4)
        for optimizer in optimizers:
            optimizer.step()

    def all_reduces(tensors):
        graph = torch_xla._XLAC._get_xla_tensors_hlo(tensors)
        return [
            line.split(" all-reduce(")[0] for line in graph.splitlines() if " all-reduce(" in line
        ]

    def of_gradients(lines):
        return [line for line in lines if re.search(r"f32\[16,6\]", line)]

    everything = all_reduces(list(model.parameters()))
    assert len(of_gradients(everything)) == 1
    assert len(everything) == 1 + len(optimizers)  # each optimizer also sums its weight and norm
    for optimizer in optimizers:  # the norm that the clip uses lies downstream of the reduction
        assert len(of_gradients(all_reduces([optimizer.last_step._grad_norm]))) == 1
    rt.barrier()
    assert len(rendezvous) == 1
    gathered = rt.backend.collectives.all_gather(torch.ones(3, device=rt.device))
    assert gathered.shape == (2, 3)
    assert "all-gather(" in torch_xla._XLAC._get_xla_tensors_hlo([gathered])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
