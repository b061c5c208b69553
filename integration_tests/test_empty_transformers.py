"""An empty model from transformers or peft starts as its constructor would have started it."""

import pytest
import small_transformers as small
import torch

import halfstep


def lora():
    return small.with_lora(small.llama(hidden_size=64))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=48, n_layer=8, n_head=2))


@pytest.mark.parametrize("build", [small.llama, lora, gpt2, small.t5, small.whisper])
def test_each_weight_has_the_usual_spread(build):
    with halfstep.empty_weights():
        model = build()
    model = halfstep.Runtime("cpu-bf16").prepare(model)
    for (name, usual), ours in zip(build().named_parameters(), model.parameters(), strict=True):
        if usual.std() == 0 or name.endswith("encoder.embed_positions.weight"):
            assert torch.equal(ours, usual), name
        else:
            assert ours.std().item() == pytest.approx(usual.std().item(), rel=0.3), name


def test_an_adapter_on_an_empty_base_starts_as_no_change():
    with halfstep.empty_weights():
        base = small.llama()
    model = halfstep.Runtime("cpu-bf16").prepare(small.with_lora(base))
    factors = {name: p for name, p in model.named_parameters() if "lora_" in name}
    assert all(bool(p.any()) == ("lora_A" in name) for name, p in factors.items())
    assert model(small.tokens(1, 0)).logits.isfinite().all()
