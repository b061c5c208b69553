"""PEFT's methods over a base that `load_weights` fills, QLoRA, and diffusers' pipelines."""

import copy
import functools
import pickle

import pytest
import torch
from safetensors.torch import load_file
from small_transformers import llama, tokens, with_lora

import halfstep

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
TARGETS = {"target_modules": ["v_proj", "down_proj"]}
PROMPTS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
INDEPENDENT = {
    "LORA": TARGETS,
    "LORA orthogonal": TARGETS | {"init_lora_weights": "orthogonal"},
    "LORA with a tied head": TARGETS | {"modules_to_save": ["embed_tokens", "lm_head"]},
    "ADALORA": TARGETS | {"total_step": 9},
    "IA3": TARGETS | {"feedforward_modules": []},
    "VBLORA": TARGETS | {"vector_length": 8},
    "OFT": TARGETS | {"oft_block_size": 8},
    "FOURIERFT": TARGETS | {"n_frequency": 9},
    **dict.fromkeys(("LOHA", "LOKR", "VERA", "BOFT", "HRA"), TARGETS),
    **dict.fromkeys(("PROMPT_TUNING", "PREFIX_TUNING"), PROMPTS),
    "P_TUNING": PROMPTS | {"encoder_hidden_size": 8},
}
DERIVED = {
    "LORA with DoRA": TARGETS | {"use_dora": True},
    "LORA with tokens": TARGETS | {"trainable_token_indices": [1]},
    "LORA pissa": TARGETS | {"init_lora_weights": "pissa"},
    "PSOFT": TARGETS | {"r": 4},
    "OSF": TARGETS,
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
}


def wrapped(base, name):
    torch.manual_seed(0)
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name.split()[0]](**(INDEPENDENT | DERIVED)[name])
    return peft.get_peft_model(base, config)


def another(base):
    for parameter in base.parameters():
        parameter.data.normal_()
    return base


@pytest.mark.parametrize("name", [*INDEPENDENT, *DERIVED])
def test_loading_the_base_afterwards_equals_loading_it_first_or_is_refused(name, tmp_path):
    llama().save_pretrained(tmp_path)
    rt = halfstep.Runtime("cpu-bf16", precision="fp32")
    model = rt.prepare(wrapped(another(llama()), name))
    if name in DERIVED:
        with pytest.raises(halfstep.CheckpointError, match="wrap it afterwards"):
            rt.load_weights(model, tmp_path)
    else:
        assert rt.load_weights(model, tmp_path) == []
        torch.testing.assert_close(
            model.state_dict(), wrapped(llama(), name).state_dict(), rtol=0, atol=0
        )


def test_a_conversion_finds_a_parameter_that_an_adapter_has_wrapped(tmp_path):
    def build():
        text = {
            "hidden_size": 32,
            "moe_intermediate_size": 8,
            "num_experts": 2,
            "num_experts_per_tok": 1,
        }
        text |= {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "vocab_size": 9,
        }
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 8,
            "num_heads": 2,
            "out_hidden_size": 32,
        }
        config = transformers.Qwen3VLMoeConfig(
            text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
        )
        return transformers.Qwen3VLMoeForConditionalGeneration(config)

    (saved := build()).save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    experts = (base := build()).model.language_model.layers[0].mlp.experts
    rt = halfstep.Runtime("cpu-bf16", precision="fp32")
    rt.load_weights(rt.prepare(peft.get_peft_model(base, config)), tmp_path)
    assert torch.equal(
        experts.down_proj, saved.model.language_model.layers[0].mlp.experts.down_proj
    )


@pytest.mark.parametrize("frozen", [True, False])
def test_qlora_resumes_bit_for_bit_and_hands_on_its_adapter(frozen, tmp_path):
    quantized = pytest.importorskip("trl_runs").quantized

    def job(seed=0):
        rt, model = halfstep.Runtime("cpu-bf16"), with_lora(quantized(tmp_path / "base", seed))
        return rt, *rt.prepare(model.train(), torch.optim.AdamW(model.parameters(), 1e-2))

    def train(rt, model, optimizer):
        for batch in tokens(4, 0).split(2):
            rt.backward(model(input_ids=batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        return model(input_ids=tokens(1, 1)).logits

    train(*(first := job()))
    first[0].save(tmp_path / "run", frozen=frozen)
    (second := job())[0].load(tmp_path / "run")
    assert torch.equal(train(*second), logits := train(*first))
    first[1].save_pretrained(tmp_path / "adapter")
    first[0].save(tmp_path / "best", frozen=frozen)
    for source in "adapter", "best":
        rt, fresh, _ = job()
        rt.load_weights(fresh, tmp_path / source)
        assert torch.equal(fresh(input_ids=tokens(1, 1)).logits, logits)
    rt, other, _ = job(seed=1)
    for load in rt.load, functools.partial(rt.load_weights, other):
        with pytest.raises(halfstep.CheckpointError, match="up_proj"):
            load(tmp_path / "run")


def a_pipeline_samples_and_saves_a_prepared_model(folder, **options):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(
        8, layers_per_block=1, block_out_channels=(8,), norm_num_groups=4, **blocks
    )
    expected, rt = copy.deepcopy(unet.state_dict()), halfstep.Runtime("cpu-bf16", **options)
    pipeline = diffusers.DDPMPipeline(unet=rt.prepare(unet), scheduler=diffusers.DDPMScheduler())
    assert pipeline(num_inference_steps=2, output_type="np").images.shape == (1, 8, 8, 3)
    pipeline.save_pretrained(folder)
    pipeline.unet.save_pretrained(f"{folder}/half", dtype="bf16", max_shard_size="20KB")
    rt.barrier()
    again = diffusers.DDPMPipeline.from_pretrained(folder).unet
    torch.testing.assert_close(again.state_dict(), expected, rtol=0, atol=0)
    half = diffusers.UNet2DModel.from_pretrained(f"{folder}/half").state_dict()
    torch.testing.assert_close(
        half, {k: t.bfloat16().float() for k, t in expected.items()}, rtol=0, atol=0
    )
    return pipeline.unet


def test_a_pipeline_samples_and_saves_a_prepared_model(tmp_path):
    unet = a_pipeline_samples_and_saves_a_prepared_model(tmp_path)
    assert {
        t.dtype for f in tmp_path.glob("half/*.safetensors") for t in load_file(f).values()
    } == {torch.bfloat16}
    for twin in copy.deepcopy(unet), pickle.loads(pickle.dumps(unet)):
        assert (type(twin), twin.__class__) == (type(unet), unet.__class__)
