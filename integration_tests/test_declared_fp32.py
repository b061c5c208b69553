"""What a model of transformers declares to need fp32 keeps it, in training and in files."""

import pytest
import small_transformers as small
import torch
from safetensors.torch import load_file

import halfstep

transformers = pytest.importorskip("transformers")
BF16, FP32 = torch.bfloat16, torch.float32
IDS = torch.randint(64, (8, 32), generator=torch.Generator().manual_seed(0))


def mixture():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "moe_intermediate_size": 16,
        "head_dim": 16,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    routing = {"n_routed_experts": 16, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    config = transformers.Glm4MoeConfig(vocab_size=64, **sizes, **heads, **routing)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.layers[0].mlp.gate.e_score_correction_bias.normal_(5, 0.02)
    return model


@torch.no_grad()
def experts(model):
    chosen = []
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(
        lambda _, a: chosen.append(a[1])
    ):
        model(IDS)
    return chosen[0].sort().values


def same_experts_as_in_fp32(folder, weights, **options):
    def require(model):
        assert (experts(model) != expected).any(1).float().mean() < 0.03

    expected, model = experts(mixture()), mixture()
    rt = halfstep.Runtime("cpu-bf16", weights=weights, **options)
    model, _ = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    require(model)
    model.save_pretrained(folder, dtype="bf16")
    rt.export(model, f"{folder}/own/model.safetensors", "bf16")
    require(again := transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert again.dtype is BF16
    wide = [k for k, t in load_file(f"{folder}/own/model.safetensors").items() if t.dtype is FP32]
    assert sorted(k.rpartition(".gate.")[2] for k in wide) == ["e_score_correction_bias", "weight"]


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_tokens_keep_their_experts(weights, tmp_path):
    same_experts_as_in_fp32(tmp_path, weights)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", FP32), ("bf16", BF16)])
def test_the_list_for_fp16_holds_in_fp16(precision, dtype):
    model, seen = halfstep.Runtime("cpu-bf16", precision=precision).prepare(small.t5()), []
    layer = model.encoder.block[0].layer[1].DenseReluDense.wo
    layer.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    model(input_ids=IDS, labels=IDS)
    assert seen == [dtype]


@pytest.mark.filterwarnings("ignore:Upcast")
def test_a_saved_config_rounds_nothing_away(tmp_path):
    model = small.llama().to(BF16)
    model.model.embed_tokens.requires_grad_(False)
    model = halfstep.Runtime("cpu-bf16").prepare(model)
    model.model.norm.weight.data += 1e-4
    model.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(again.model.norm.weight, model.model.norm.weight)
