"""What the checkpoint tests share."""

import collections
import copy
import json
import random

import numpy as np
import torch
import xxhash
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import halfstep


class Net(nn.Module):
    """Tied weights, dropout, statistics, an unused layer, and widths that shard unevenly."""

    def __init__(self, width=5, noisy=True):
        super().__init__()
        self.embed = nn.Embedding(7, width)
        self.blocks = nn.Sequential(
            nn.Linear(width, width), nn.Linear(width, 1), nn.Linear(1, width)
        )
        self.noise = nn.Sequential(*[nn.BatchNorm1d(width), nn.Dropout(0.3)] * noisy)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(self.noise(hidden + self.blocks(hidden)))


class Tally:
    """An object to register."""

    def __init__(self):
        self.state = {"seen": 0, "losses": torch.zeros(())}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.update(state)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Training:
    """A job that uses every kind of state. Without `noisy`, nothing in its steps is random."""

    def __init__(
        self,
        seed=0,
        *,
        backend="cpu-bf16",
        optimizer=adamw,
        scheduler=decay,
        noisy=True,
        width=5,
        batches=5,
        workers=0,
        **options,
    ):
        self.rt = rt = halfstep.Runtime(backend, **{"accumulate": 3} | options)
        rt.seed(seed, per_rank=True)
        self.noisy, self.losses = noisy, []
        model = Net(width, noisy)
        self.temperature = nn.Parameter(torch.ones(1, device=rt.device) + seed / 8)
        inner = optimizer([*model.parameters(), self.temperature])
        tokens = torch.arange(batches * 4 * (rt.world_size if noisy else 1))
        data = TensorDataset(tokens % 7, tokens * 3 % 5)
        loader = DataLoader(data, batch_size=4, shuffle=noisy, num_workers=workers)
        self.model, self.optimizer, self.scheduler, self.loader = rt.prepare(
            model, inner, scheduler(inner), loader
        )
        self.tally, self.generator = Tally(), torch.Generator().manual_seed(seed + rt.rank)
        rt.register("tally", self.tally)
        rt.register("generator", self.generator)
        self.optimizer.train()

    def backward(self, tokens, targets):
        loss = nn.functional.cross_entropy(self.model(tokens) * self.temperature, targets)
        weight = 100 + 300 * int(targets.cpu()[0])
        if self.noisy:
            weight += (
                random.random()
                + np.random.randn()
                + float(torch.rand((), generator=self.generator))
            )
        self.rt.backward(loss, weight=weight)
        self.loss = loss.detach()

    def step(self):
        self.optimizer.step()
        plateau = isinstance(self.scheduler.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.scheduler.step(*[self.tally.state["seen"] % 4] * plateau)
        self.optimizer.zero_grad()
        self.tally.state["seen"] += 1

    def train(self, until, after_step=lambda: None, after_backward=lambda: None):
        while self.tally.state["seen"] < until:
            for batch in self.loader:
                self.backward(*batch)
                after_backward()
                self.step()
                self.losses.append(self.loss.item())
                self.tally.state["losses"] = self.tally.state["losses"] + self.losses[-1]
                after_step()
                if self.tally.state["seen"] == until:
                    break
        return self

    def weights(self):
        state = {**self.model.state_dict(), "temperature": self.temperature}
        whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
        return {key: value.detach().cpu().clone() for key, value in whole.items()}

    def state(self):
        """A copy of all that a checkpoint should restore, found without the checkpoint code."""
        optimizer = self.optimizer.state_dict()
        return {
            "weights": self.weights(),
            "optimizer": copy.deepcopy(dict(sorted(optimizer["state"].items()))),
            "groups": [dict(sorted(group.items())) for group in optimizer["param_groups"]],
            "gradients": [
                None if p.grad is None else p.grad.clone() for p in self.model.parameters()
            ],
            "rate": self.scheduler.get_last_lr(),
            "scaler": self.rt.scaler.state_dict(),
            "device": self.rt.backend.state_dict(),
            "tally": dict(self.tally.state),
            "random": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
            "generator": self.generator.get_state(),
        }


def check_resume(run, steps=8, points=None, between=False, **options):
    """Saving changes nothing, and a job with other seeds goes on bit for bit from each save."""
    plain = Training(**options).train(steps)
    expected = plain.state()
    saver, saved = Training(**options), {}

    def save():
        if (seen := saver.tally.state["seen"]) in (points or range(steps)):
            saved[seen] = saver.rt.save(run, background=seen % 2 == 1)

    saver.train(steps, **{"after_backward" if between else "after_step": save})
    assert_same(saver.state(), expected)
    saver.rt.load(run)  # which waits for the last save
    assert saved
    for seen, folder in saved.items():
        resumed = Training(seed=5, **options)
        resumed.rt.load(folder)
        if between:
            resumed.step()
        resumed.train(steps)
        assert resumed.losses == plain.losses[seen + between :], f"from {seen} with {options}"
        state = resumed.state()
        if between:
            state["tally"] = expected["tally"]  # it lacks the loss of the split micro-batch
        assert_same(state, expected, f"state from {seen} with {options}")
    return plain


def assert_same(actual, expected, at="value"):
    """Equal in type, order and every bit."""
    assert type(actual) is type(expected), at
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), at
        if expected.is_sparse:
            assert actual.is_coalesced() == expected.is_coalesced(), at
            assert_same(actual._indices(), expected._indices(), at)
            assert_same(actual._values(), expected._values(), at)
        else:
            assert _bits(actual) == _bits(expected), at
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), at
        assert actual.tobytes() == expected.tobytes(), at
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), at)
        for key in expected:
            assert_same(actual[key], expected[key], f"{at}[{key!r}]")
    elif isinstance(expected, (list, tuple, collections.deque)):
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None), at
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{at}[{index}]")
    elif isinstance(expected, (float, complex)):
        assert repr(actual) == repr(expected), at
    else:
        assert actual == expected, at


def _bits(tensor):
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().cpu().flatten())
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def reseal(folder, manifest=None):
    """Give edited files, or an edited manifest, right hashes, as docs/format.md says to."""
    if manifest is None:
        manifest = json.loads((folder / "manifest.json").read_text())
        for name in manifest["files"]:
            data = (folder / name).read_bytes()
            manifest["files"][name] = {
                "bytes": len(data),
                "xxh128": xxhash.xxh3_128_hexdigest(data),
            }
    text = json.dumps(manifest | {"xxh128": "0" * 32})
    seal = xxhash.xxh3_128_hexdigest(text.encode())
    (folder / "manifest.json").write_text(text.replace("0" * 32, seal, 1))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)
