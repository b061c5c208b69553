"""Programs that each need an XLA runtime of their own. Run as `xla_programs.py NAME`."""

import sys

import torch
import torch_xla
from loops import (
    assert_same_update,
    batches,
    micro_step,
    mlp,
    plain_updates,
    prepared,
)
from torch.utils.data import DataLoader
from torch_xla.debug import metrics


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


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
