"""Hugging Face models in emulated fp8."""

import copy

import pytest
import torch
from fp8_helpers import error

import halfstep

EMULATED = {"backend": "cuda-fp8", "emulate": True, "device": "cpu"}


def test_lora_trains_over_frozen_fp8_layers_with_gradient_checkpointing():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).train()
    rt, tokens = halfstep.Runtime(**EMULATED, min_features=32), torch.randint(50, (3, 7))

    def gradients(model):
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        assert all(p.grad is None for p in model.parameters() if not p.requires_grad)
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    direct, recomputed = rt.prepare(copy.deepcopy(plain), copy.deepcopy(plain))
    recomputed.activation_checkpointing_enable({"use_reentrant": False})
    report, attention = rt.backend.report(direct), "base_model.model.model.layers.0.self_attn"
    assert f"{attention}.v_proj.base_layer" in report.converted
    assert "32 -> 4" in report.kept[f"{attention}.v_proj.lora_A.default"]
    actual = gradients(direct)
    assert 0.015 < error(actual, gradients(plain)) < 0.2
    assert torch.equal(gradients(recomputed), actual)


REVIEWS = {
    "A warm, funny film that I would gladly see again.": 1,
    "The plot drags and the jokes fall flat.": 0,
    "Wonderful acting from start to finish.": 1,
    "I left early, bored and annoyed.": 0,
    "It is the best thing I have watched all year.": 1,
    "A clumsy script wastes a decent cast.": 0,
    "Beautiful, moving and very clever.": 1,
    "Two dull hours that I will never get back.": 0,
}


@pytest.mark.slow
def test_distilbert_in_fp8_tracks_its_bf16_loss():
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = {**tokenizer(list(REVIEWS), padding=True, return_tensors="pt")}
    batch["labels"] = torch.tensor(list(REVIEWS.values()))

    def losses(**options):
        rt, values = halfstep.Runtime(**options, max_grad_norm=1.0), []
        rt.seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        model, optimizer = rt.prepare(model, optimizer)
        for _ in range(8):
            loss = model(**batch).loss
            rt.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            values.append(loss.item())
        print(options.get("recipe", "bf16"), *(f"{value:.3f}" for value in values))
        return torch.tensor(values)

    bf16 = losses(backend="cpu-bf16")
    for recipe in "tensorwise", "rowwise":
        fp8 = losses(**EMULATED, recipe=recipe, min_features=512)
        assert fp8[-1] < 0.7 * fp8[0]
        assert 0 < (fp8 - bf16).abs().max() < 0.03
