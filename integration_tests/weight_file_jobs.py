"""Scenarios for weights that come from files and go back, on any number of ranks."""

import copy
import json
import resource
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import halfstep
from halfstep import CheckpointError
from halfstep._checkpoint import boxes

TOKENS = torch.arange(12).view(2, 6)
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama(seed, kind=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SIZES | {"tie_word_embeddings": True} | settings)
    return kind.from_config(config).eval()


def mixtral(seed):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    return transformers.MixtralForCausalLM(config).eval()


def lora(base, **settings):
    options = {"r": 3, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(base, peft.LoraConfig(**options))


def reload(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def whole(model):
    state = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in state}


def assert_weights(model, expected, dtype=torch.float32):
    expected = {key: value.to(dtype) for key, value in whole(expected).items()}
    torch.testing.assert_close(whole(model), expected, rtol=0, atol=0)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def make_sources(root):
    llama(0).save_pretrained(root / "single")
    llama(0).save_pretrained(root / "indexed", max_shard_size="4KB")
    llama(0).model.save_pretrained(root / "headless")
    mixtral(0).save_pretrained(root / "experts")
    lora(llama(0), modules_to_save=["norm"]).save_pretrained(root / "adapter")
    old = load_file(root / "single/model.safetensors")
    old["lm_head.weight"] = old.pop("model.embed_tokens.weight")
    old["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(2)
    save_file(old, root / "old.safetensors")


def loads(rt, root):
    for source in "single", "indexed", "headless", "old.safetensors":
        model = rt.prepare(llama(1))
        assert rt.load_weights(model, root / source) == []
        assert_weights(model, llama(0))
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, llama(0)(TOKENS).logits)

    model = rt.prepare(llama(1, transformers.AutoModel).bfloat16().requires_grad_(False))
    rt.load_weights(model, root / "indexed/model.safetensors.index.json")
    assert_weights(model, llama(0).model, torch.bfloat16)

    model = rt.prepare(llama(1, transformers.AutoModelForSequenceClassification, vocab_size=40))
    before = whole(model)
    with pytest.raises(CheckpointError, match=r"\[37, 16\] there and \[40, 16\].*score.weight"):
        rt.load_weights(model, root / "single")
    torch.testing.assert_close(whole(model), before, rtol=0, atol=0)
    kept = rt.load_weights(model, root / "single", strict=False)
    assert kept == ["model.embed_tokens.weight", "score.weight"]
    expected = {k: before[k] if k in kept else llama(0).state_dict()[k] for k in before}
    torch.testing.assert_close(whole(model), expected, rtol=0, atol=0)


def experts_go_in_and_out(rt, root):
    model = rt.prepare(mixtral(1))
    rt.load_weights(model, root / "experts")
    assert_weights(model, mixtral(0))
    model.save_pretrained(root / "experts out", dtype="fp32")
    rt.barrier()
    files = [load_file(root / name / "model.safetensors") for name in ("experts", "experts out")]
    assert any("experts.2.w3" in key for key in files[0])
    torch.testing.assert_close(*files, rtol=0, atol=0)


def adapters_go_in_and_out(rt, root):
    expected = lora(llama(0), modules_to_save=["norm"])
    model = lora(llama(1), modules_to_save=["norm"])
    for parameter in model.parameters():
        parameter.data.add_(1)
    model = rt.prepare(model)
    assert rt.load_weights(model, root / "single") == []
    assert rt.load_weights(model, root / "adapter") == []
    assert_weights(model, expected)

    for dtype in None, torch.bfloat16:
        model.save_pretrained(folder := root / f"adapter {dtype}", dtype=dtype)
        rt.barrier()
        assert names(folder) == names(root / "adapter")
        saved, own = (
            load_file(f / "adapter_model.safetensors") for f in (folder, root / "adapter")
        )
        torch.testing.assert_close(saved, {k: v.to(dtype) for k, v in own.items()}, rtol=0, atol=0)
    assert_weights(peft.PeftModel.from_pretrained(llama(0), root / "adapter None"), expected)

    rt.export(model, root / "wrapped.safetensors")
    other = rt.prepare(lora(llama(2), modules_to_save=["norm"]))
    rt.load_weights(other, root / "wrapped.safetensors")
    assert_weights(other, expected)


def saves(rt, root):
    model, folder = rt.prepare(llama(0)), root / "out"
    model.save_pretrained(folder, max_shard_size="4KB")
    rt.barrier()
    assert "model.safetensors.index.json" in names(folder)
    assert_weights(reload(folder), llama(0))
    rt.barrier()

    model.save_pretrained(folder, dtype=torch.bfloat16)
    rt.barrier()
    assert names(folder) == names(root / "single")
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    assert_weights(reload(folder), llama(0), torch.bfloat16)
    assert_weights(model, llama(0))

    rt.export(model, root / "half.safetensors", dtype="fp16")
    expected = llama(0).half().state_dict()
    torch.testing.assert_close(load_file(root / "half.safetensors"), expected, rtol=0, atol=0)


def failures_leave_the_earlier_files(rt, root):
    model, folder = rt.prepare(llama(1)), root / "out"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    with pytest.raises(CheckpointError, match="File too large"):
        model.save_pretrained(folder)
    with pytest.raises(CheckpointError, match="File too large"):
        rt.export(model, folder / "model.safetensors")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rt.barrier()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def weights_that_torchao_gathers_in_fp8_count_as_plain(root):
    from torchao import float8

    def converted(seed):
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = llama(seed)
        float8.convert_to_float8_training(model.model.layers, config=config)
        return model

    saver = halfstep.Runtime("cpu-bf16", shard=True)
    model = saver.prepare(converted(1))
    assert type(model.model.layers[0].mlp.up_proj.weight._local_tensor) is not torch.Tensor
    saver.load_weights(model, root / "single")
    saver.save(root / "fp8")
    plain = (loader := halfstep.Runtime("cpu-bf16")).prepare(llama(2))
    loader.load(root / "fp8")
    assert_weights(plain, llama(0))
    model = (loader := halfstep.Runtime("cpu-bf16", shard=True)).prepare(converted(2))
    loader.load(root / "fp8")
    model.save_pretrained(root / "fp8 out")
    assert_weights(reload(root / "fp8 out"), llama(0))


def run(root, shards):
    boxes.BLOCK = 50  # so that rows are split, and blocks cross shards
    for number, shard in enumerate(shards):
        rt, own = halfstep.Runtime("cpu-bf16", precision="fp32", shard=shard), root / str(number)
        if rt.is_main:
            make_sources(own)
        rt.barrier()
        for scenario in loads, experts_go_in_and_out, adapters_go_in_and_out, saves:
            scenario(rt, own)
        if shard:
            failures_leave_the_earlier_files(rt, own)
            weights_that_torchao_gathers_in_fp8_count_as_plain(own)
            continue
        average = copy.deepcopy(rt.prepare(llama(0)))
        if rt.is_main:
            average.save_pretrained(own / "alone")
            assert_weights(reload(own / "alone"), llama(0))
            average.save_pretrained(own / "alone", dtype="bf16")
            assert_weights(reload(own / "alone"), llama(0), torch.bfloat16)
        rt.barrier()
