"""Which modules gather their weights apart, by default."""

import pytest
import small_transformers as small
import torch
import transformers
from torch import nn

from halfstep.backends._shard_options import ShardOptions
from halfstep.backends._sharding.units import choose_units


def units_of(model):
    units = choose_units(model, ShardOptions(), ())
    return [name for name, module in model.named_modules() if name and module in units]


def wav2vec2(layerdrop):
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, layerdrop=layerdrop)
    with torch.device("meta"):
        return transformers.Wav2Vec2Model(config).encoder


@pytest.mark.parametrize(
    ("build", "stacks"),
    [
        (lambda: small.with_lora(small.llama()), ["base_model.model.model.layers"]),
        (small.t5, ["encoder.block", "decoder.block"]),
        (small.whisper, ["model.encoder.layers", "model.decoder.layers"]),
    ],
)
def test_the_blocks_of_transformers(build, stacks):
    assert units_of(build()) == [f"{stack}.{index}" for stack in stacks for index in (0, 1)]


def test_layers_that_may_be_dropped_are_no_units():
    assert (units_of(wav2vec2(0.0)), units_of(wav2vec2(0.1))) == (["layers.0"], [])


def test_a_stack_may_have_any_name():
    model = nn.Linear(1, 1)
    model.encoders = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    model.net = nn.Sequential(nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 9))
    assert units_of(model) == ["encoders.0", "encoders.1", "net.0", "net.2"]
    assert list(choose_units(model, ShardOptions(wrap=()), ())) == [model]


def test_a_large_model_without_units_is_told_of(caplog):
    model = nn.Linear(1, 1)
    model.parts = nn.ModuleDict({key: nn.Linear(2**13, 2**13, device="meta") for key in "ab"})
    assert units_of(model) == []
    assert "Name its blocks in shard={'wrap': ...}" in caplog.text
