"""SPMD on two devices. It stays on for a whole process, so this is a program of its own."""

import tempfile

import pytest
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
from safetensors.torch import load_file, save_file
from torch import nn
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


def meshes_are_refused():
    for option in ("replicate", "tensor"):
        with pytest.raises(ValueError, match=f"cannot honour shard's {option}"):
            halfstep.Runtime("xla", shard={option: 2})


def an_empty_model_is_filled_from_a_file():
    rt = halfstep.Runtime("xla", precision="fp32", shard=True)
    with halfstep.empty_weights():
        model = mlp()
    model, plain = rt.prepare(model), mlp(seed=5)
    with tempfile.TemporaryDirectory() as folder:
        save_file(plain.state_dict(), f"{folder}/model.safetensors")
        rt.load_weights(model, f"{folder}/model.safetensors")
    assert all(map(is_split, model.parameters()))
    torch.testing.assert_close([p.cpu() for p in model.parameters()], list(plain.parameters()))


def checkpoints():
    """Split tensors reach the host without a compile, also those that do not split evenly."""

    def sharded(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 15), nn.Tanh(), nn.Linear(15, 3))
        rt, model, optimizer = prepared(model, "fp32", adamw, backend="xla", shard=True)
        micro_step(rt, model, optimizer, [rt.backend.transfer(t) for t in batches(8)[0]])
        return rt, model, optimizer

    def state(model, optimizer):
        moments = [each["exp_avg"] for each in optimizer.state.values()]
        assert all(map(is_split, (*model.parameters(), *moments)))
        return [tensor.cpu() for tensor in (*model.parameters(), *moments)]

    (rt, model, optimizer), (other, *loaded) = sharded(0), sharded(1)
    with tempfile.TemporaryDirectory() as folder:
        metrics.clear_all()
        rt.save(folder, background=True)
        rt.save(folder)
        rt.export(model, f"{folder}/model.safetensors")
        assert metrics.metric_data("CompileTime") is None
        exported = load_file(f"{folder}/model.safetensors")
        other.load(folder)
    torch.testing.assert_close(exported, {k: v.cpu() for k, v in model.state_dict().items()})
    torch.testing.assert_close(state(*loaded), state(model, optimizer), rtol=0, atol=0)


if __name__ == "__main__":
    meshes_are_refused()
    an_empty_model_is_filled_from_a_file()
    checkpoints()
    spmd()
    print("done")
