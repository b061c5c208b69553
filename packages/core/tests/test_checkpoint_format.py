"""The files of a checkpoint: what they can hold, and what the reader makes of damage."""

import collections
import enum
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from checkpoint_helpers import assert_same, reseal
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from halfstep import CheckpointError
from halfstep._checkpoint import files, folders
from halfstep._checkpoint.archive import Archive, Snapshot
from halfstep._checkpoint.tensor_files import DTYPE_CODES
from halfstep._checkpoint.values import resolve


@pytest.fixture(autouse=True, scope="module")
def no_waiting_for_the_disk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def write(run, extra):
    empty = {"engine": {"windows": []}, "loop": {"optimizers": []}}
    contents = Snapshot(0, {}, {"extra": extra, **empty}).contents()
    draft, name = folders.begin(Path(run), 0)
    folders.contribute(Path(run, draft), 0, contents)
    folders.publish(Path(run, draft), Path(run, name), 1, {"step": 0})
    return Path(run, name)


def read(folder):
    (archive := Archive(folder)).verify()
    return resolve(archive.local(0).get("extra"))


@st.composite
def tensors(draw):
    odd = [torch.complex64, torch.complex128, torch.float8_e8m0fnu, torch.uint16, torch.uint64]
    dtype = draw(st.sampled_from([*DTYPE_CODES, *odd]))
    shape = torch.Size(draw(st.lists(st.integers(0, 3), max_size=3)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    size = (shape.numel() + 1, dtype.itemsize)
    bits = torch.randint(2 if dtype == torch.bool else 256, size, generator=generator).byte()
    tensor = bits.view(dtype)[1:].reshape(shape)
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


words = st.text(max_size=3) | st.sampled_from(["$", "items", "__metadata__", "\udc80"])
atoms = st.none() | st.booleans() | st.integers() | words | st.binary(max_size=3)
keys = atoms | st.tuples(atoms, atoms) | st.floats(allow_nan=False)
trees = st.recursive(
    atoms
    | st.floats()
    | st.complex_numbers()
    | tensors()
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    | st.sets(keys, max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 5))
        | st.dictionaries(words, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@given(trees)
@settings(max_examples=120)
def test_any_tree_comes_back_with_its_types_and_bits(tree):
    with tempfile.TemporaryDirectory() as run:
        assert_same(read(write(run, tree)), tree)


def test_rarer_values_come_back(tmp_path):
    sparse = torch.eye(3).to_sparse()
    tree = [
        collections.Counter({3: 1, 7: 2}),
        collections.defaultdict(list, a=[1]),
        frozenset({1}),
        -(10**5000),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("meta"),
        Path("runs/a"),
        np.float32(0.1),
        np.float64("nan"),
        np.bool_(True),
        np.array(["a", "bc"]),
        sparse,
        torch.cat([sparse, sparse]),
        torch.tensor([1j, 2]).conj(),
        torch.tensor([1j, 2]).conj().imag,
        torch.ones(1).expand(3, 2),
        torch.arange(9)[::3][:1],
    ]
    assert_same(read(write(tmp_path, tree)), tree)


def test_the_safetensors_library_reads_our_tensor_files(tmp_path):
    tree = {str(dtype): torch.arange(3.0).to(dtype) for dtype in DTYPE_CODES}
    tree |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(1.5)}
    loaded = safetensors.torch.load_file(write(tmp_path, tree) / "rank-0.safetensors")
    assert_same({key: loaded[f"extra[{key!r}]"] for key in tree}, tree)


def nested(depth):
    tree = []
    for _ in range(depth):
        tree = [tree]
    return tree


def cycle():
    tree = []
    tree.append(tree)
    return tree


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        enum.IntEnum("Phase", "a").a,
        collections.namedtuple("Point", "x")(1),
        collections.defaultdict(lambda: 1),
        np.array([object()]),
        {torch.ones(1): 1},
        torch.empty(1, device="meta"),
        torch.nn.UninitializedParameter(),
        cycle(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_name(tmp_path, value):
    with pytest.raises(CheckpointError, match=re.escape("extra['a'][1]")):
        write(tmp_path, {"a": [0, value]})
    assert not list(tmp_path.iterdir())


def test_the_writer_keeps_to_the_readers_limits(tmp_path, monkeypatch):
    assert read(write(tmp_path, nested(97))) == nested(97)
    with pytest.raises(CheckpointError, match="extra: it nests deeper than 100"):
        write(tmp_path, nested(98))
    monkeypatch.setattr(files, "MAX_STATE_BYTES", 1000)
    with pytest.raises(CheckpointError, match="extra: plain values exceed 1000"):
        write(tmp_path, list(range(1000)))


def test_every_flipped_bit_names_its_file(tmp_path):
    folder = write(tmp_path, {"w": torch.ones(3)})
    for path in folder.iterdir():
        whole = path.read_bytes()
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            with pytest.raises(CheckpointError, match=path.name):
                read(folder)
        path.write_bytes(whole)


def link_outside(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("name", ["manifest.json", "rank-0.json", "rank-0.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        link_outside,
        *([make_pipe] if hasattr(os, "mkfifo") else []),
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: os.truncate(path, 1 << 32),
        lambda path: path.write_text("[" * 100_000),
    ],
)
def test_other_damage_names_its_file(tmp_path, name, damage):
    folder = write(tmp_path, {"w": torch.ones(3)})
    damage(folder / name)
    with pytest.raises(files.DamagedError, match=name):
        read(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, absolute):
    folder = write(tmp_path, 1)
    (tmp_path / "outside").write_bytes(b"")
    document = json.loads((folder / "manifest.json").read_text())
    name = str(tmp_path / "outside") if absolute else "../outside"
    document["files"][name] = {"bytes": 0, "xxh128": xxhash.xxh3_128_hexdigest(b"")}
    reseal(folder, document)
    with pytest.raises(files.DamagedError, match="and nothing else"):
        read(folder)


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
) | st.sampled_from(["tensor", "numpy", "sparse", "|O8", "qint8", "eval", -1, 2**70])


def mutate(data, document):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], (dict, list)):
                yield from places(node[key])

    options = list(places(document))
    node, key = options[data.draw(st.integers(0, len(options) - 1))]
    if data.draw(st.booleans()):
        node[key] = data.draw(junk)
    else:
        del node[key]
    return document


@pytest.mark.parametrize("name", ["manifest.json", "rank-0.json", "rank-0.safetensors"])
@given(data=st.data())
def test_wrong_contents_under_right_hashes_are_read_or_refused(name, data):
    tree = [torch.ones(2, 2), np.ones(2), torch.eye(2).to_sparse(), {1: (b"a", 1j)}, torch.half]
    with tempfile.TemporaryDirectory() as run:
        folder = write(run, tree)
        text = (folder / name).read_bytes()
        if name == "manifest.json":
            reseal(folder, mutate(data, json.loads(text)))
        elif name == "rank-0.json":
            (folder / name).write_text(json.dumps(mutate(data, json.loads(text))))
            reseal(folder)
        else:
            end = 8 + int.from_bytes(text[:8], "little")
            header = json.dumps(mutate(data, json.loads(text[8:end]))).encode()
            (folder / name).write_bytes(len(header).to_bytes(8, "little") + header + text[end:])
            reseal(folder)
        try:
            loaded = read(folder)
        except CheckpointError as error:
            assert str(folder) in str(error)
        else:
            if name == "manifest.json":
                assert_same(loaded, tree)
