"""Small, correctly hashed checkpoints that ask for much, and honest ones that share tensors."""

import json

import numpy as np
import pytest
import torch
from checkpoint_helpers import Training, assert_same, reseal
from torch import nn

import halfstep
from halfstep import CheckpointError
from halfstep._checkpoint.tensor_files import Stored
from halfstep._cli.main import main

PAYLOADS = {
    "tensor": torch.zeros(1 << 17, dtype=torch.uint8),
    "bytes": bytes(1000),
    "numpy": np.zeros(1000),
    "sparse": torch.eye(3).to_sparse(),
    "huge sparse": torch.sparse_coo_tensor([[0]], [1.0], [1 << 20], check_invariants=True),
    "empty rows": torch.empty(1 << 20, 0),
    "empty array": np.empty((1 << 20, 0)),
    "column": torch.ones(7, 1),
    "no indices": torch.empty(0, 1 << 20, dtype=torch.int64),
}


@pytest.fixture
def forge(tmp_path):
    """Edits a real checkpoint. The edit gets its document, and a node of each kind."""
    folder = Training().train(4).rt.save(tmp_path, extra=PAYLOADS)

    def forge(edit):
        document = json.loads((folder / "rank-0.json").read_text())
        nodes, document["local"]["extra"] = document["local"]["extra"], None
        edit(document, nodes)
        (folder / "rank-0.json").write_text(json.dumps(document))
        reseal(folder)
        return folder

    return forge


def put(path, make):
    def edit(document, nodes):
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        for key in parents:
            document = document[key]
        document[last] = make(nodes)

    return edit


BREAKS_THE_FORMAT = {
    **{kind: lambda n, kind=kind: [n[kind]] * 2 for kind in ("bytes", "numpy", "sparse")},
    "one name, two shapes": lambda n: [n["column"], n["column"] | {"shape": [1, 7]}],
    "boxes that leave a gap": lambda n: n["column"] | {"edges": [[1, 7], [0, 1]], "ranks": [0]},
    "one box twice": lambda n: (
        n["column"] | {"shape": [14, 1], "edges": [[0, 7, 14], [0, 1]], "ranks": [0, 0]}
    ),
    "a box of no rank": lambda n: n["column"] | {"edges": [[0, 7], [0, 1]], "ranks": [1]},
    "many dimensions": lambda n: n["column"] | {"shape": [7] + [1] * 64},
    "items that are no list": lambda n: {"$": "tuple", "items": n["empty array"]},
    "a pair that is no list": lambda n: {"$": "dict", "items": [n["empty array"]]},
}


@pytest.mark.parametrize("section", ["shared", "local"])
@pytest.mark.parametrize("kind", BREAKS_THE_FORMAT)
def test_values_that_multiply_are_damage(forge, section, kind, capsys):
    folder = forge(put(f"{section}.junk", BREAKS_THE_FORMAT[kind]))
    with pytest.raises(CheckpointError, match="breaks the format"):
        Training().rt.load(folder)
    assert main(["checkpoint", str(folder)]) == 1
    assert "breaks the format" in capsys.readouterr().out


MOMENT = "shared.optimizers.0.state.state.items.0.1.exp_avg"
GRADIENT = "local.engine.windows.0.gradients.0"


def test_entries_may_not_share_their_bytes(forge):
    path = forge(lambda document, nodes: None) / "rank-0.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = json.dumps(header | {"twin": header["extra['tensor']"]}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    reseal(path.parent)
    with pytest.raises(CheckpointError, match="safetensors is damaged"):
        Training().rt.load(path.parent)


def test_a_shard_cannot_be_split_again(forge):
    def edit(document, nodes):
        endless = nodes["column"] | {"split": True, "name": "absent"}
        document["shared"]["junk"], document["shards"] = endless, {"absent": endless}

    with pytest.raises(CheckpointError, match="split again"):
        Training().rt.load(forge(edit))


def test_the_command_does_not_pad_a_table_to_a_forged_width(forge, capsys):
    folder = forge(lambda document, nodes: None)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["about"] = {"wide" * 1000: 0} | dict.fromkeys(map(str, range(1000)), 0)
    reseal(folder, manifest)
    assert main(["checkpoint", str(folder)]) == 0
    assert len(capsys.readouterr().out) < 20_000


def test_what_was_shared_is_read_once_and_shared_again(tmp_path, monkeypatch):
    def make():
        rt, model = halfstep.Runtime("cpu-bf16"), nn.Sequential(*[nn.Linear(3, 3)] * 50)
        return rt, *rt.prepare(model, torch.optim.SGD(model.parameters()))

    rt, model, optimizer = make()
    table = torch.randn(9)
    for parameter in model.parameters():
        optimizer.state[parameter]["table"] = table
    rt.save(tmp_path, extra=[PAYLOADS["tensor"]] * 1000 + [PAYLOADS["huge sparse"]])
    read, real = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda self: read.append(self.name) or real(self))
    rt, resumed, optimizer = make()
    *repeats, sparse = rt.load(tmp_path)
    assert len(read) == len(set(read))
    assert_same([repeats[0], sparse], [PAYLOADS["tensor"], PAYLOADS["huge sparse"]])
    assert all(each is repeats[0] for each in repeats)
    first, second = (entry["table"] for entry in optimizer.state.values())
    assert first is second and torch.equal(first, table)
    assert_same(resumed.state_dict(), model.state_dict())
