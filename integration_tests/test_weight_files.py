"""`rt.load_weights`, `rt.export` and `save_pretrained`, against the libraries themselves."""

import json
import logging

import pytest
import torch
from torch import nn

import halfstep
from halfstep import CheckpointError
from halfstep._checkpoint import boxes

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

import weight_file_jobs as jobs  # noqa: E402
from safetensors.torch import save_file  # noqa: E402


@pytest.fixture
def rt():
    return halfstep.Runtime("cpu-bf16", precision="fp32")


def test_on_one_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK", boxes.BLOCK)
    jobs.run(tmp_path, [False])


@pytest.mark.ranks
def test_on_two_ranks_replicated_and_sharded(tmp_path):
    pytest.importorskip("torchao")
    halfstep.launch(jobs.run, 2, (tmp_path, [False, True]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm_head.weight": torch.ones(37, 16)}, "Tied here.*lm_head.weight and model.embed"),
        ({"model.norm.weight": torch.ones(16).to(torch.float8_e4m3fn)}, "quantized.*norm.weight"),
        ({"model.norm.weight": torch.ones(16, dtype=torch.int8)}, "quantized.*norm.weight"),
    ],
)
def test_a_file_that_would_give_another_model_changes_nothing(rt, tmp_path, change, message):
    save_file(jobs.whole(jobs.llama(0)) | change, tmp_path / "weights.safetensors")
    model = rt.prepare(jobs.llama(1))
    with pytest.raises(CheckpointError, match=message):
        rt.load_weights(model, tmp_path, strict=False)
    jobs.assert_weights(model, jobs.llama(1))


def test_bad_paths_are_explained(rt, tmp_path):
    model, folder = rt.prepare(nn.Linear(2, 2, bias=False)), tmp_path / "folder"
    save_file({"weight": torch.ones(2, 2)}, outside := tmp_path / "outside.safetensors")
    with pytest.raises(CheckpointError, match="snapshot_download"):
        rt.load_weights(model, folder)
    folder.mkdir()
    with pytest.raises(CheckpointError, match="no safetensors file"):
        rt.load_weights(model, folder)
    for name, message in (
        ("../outside.safetensors", "outside its folder"),
        (str(outside), "outside its folder"),
        ("absent.safetensors", "missing"),
    ):
        index = json.dumps({"weight_map": {"weight": name}})
        (folder / "model.safetensors.index.json").write_text(index)
        with pytest.raises(CheckpointError, match=message):
            rt.load_weights(model, folder)
    with pytest.raises(CheckpointError, match="none of the model's tensors"):
        rt.load_weights(rt.prepare(nn.Sequential(nn.Linear(2, 2))), outside, strict=False)
    outside.write_bytes(outside.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="damaged"):
        rt.load_weights(model, outside)


def test_tensors_that_have_no_place_are_logged(rt, tmp_path, caplog):
    jobs.make_sources(tmp_path)
    with caplog.at_level(logging.WARNING, "halfstep"):
        rt.load_weights(rt.prepare(jobs.llama(1)), tmp_path / "old.safetensors")
        assert "Loading" not in caplog.text
        rt.load_weights(rt.prepare(jobs.llama(1, num_hidden_layers=1)), tmp_path / "single")
    assert "no place for these: model.layers.1." in caplog.text


def test_adapters_that_would_compute_something_else_are_refused(rt, tmp_path):
    jobs.make_sources(tmp_path)
    for settings, source, message in (
        ({"modules_to_save": ["norm"], "lora_alpha": 1}, "adapter", "lora_alpha is 8 there and 1"),
        ({"target_modules": ["layers.0.self_attn.q_proj"]}, "adapter", "Only in the file: .*1"),
        ({"init_lora_weights": "pissa"}, "single", "made from the base.s present weights"),
    ):
        with pytest.raises(CheckpointError, match=message):
            rt.load_weights(rt.prepare(jobs.lora(jobs.llama(1), **settings)), tmp_path / source)
    with pytest.raises(CheckpointError, match="an adapter that this model does not have"):
        rt.load_weights(rt.prepare(jobs.llama(1)), tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="use_dora"):
        rt.load_weights(rt.prepare(jobs.lora(jobs.llama(1), use_dora=True)), tmp_path / "single")


def test_an_adapter_that_transformers_added_goes_out_and_in(rt, tmp_path):
    def adapted(seed):
        model = jobs.llama(0)
        torch.manual_seed(seed)
        model.add_adapter(jobs.peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        return rt.prepare(model)

    adapted(0).save_pretrained(tmp_path, dtype="fp32")
    rt.load_weights(model := adapted(1), tmp_path)
    jobs.assert_weights(model, adapted(0))


def test_a_dtype_that_cannot_hold_the_weights_is_refused(rt, tmp_path):
    model = rt.prepare(jobs.llama(0))
    with pytest.raises(ValueError, match="dtype must be"):
        rt.export(model, tmp_path / "model.safetensors", torch.int8)
    with pytest.raises(TypeError, match="push_to_hub"):
        model.save_pretrained(tmp_path, dtype="bf16", push_to_hub=True)
    model.model.norm.weight.data[3] = 1e6
    with pytest.raises(CheckpointError, match=r"norm\.weight.*too large for torch\.float16"):
        model.save_pretrained(tmp_path, dtype="fp16")
    assert not jobs.names(tmp_path)


def test_a_model_card_keeps_its_text(rt, tmp_path):
    (tmp_path / "README.md").write_text("My notes.")
    rt.prepare(jobs.lora(jobs.llama(0))).save_pretrained(tmp_path)
    assert "My notes." in (tmp_path / "README.md").read_text()


def fill_real_models():
    rt = halfstep.Runtime("cpu-bf16", shard=True)
    for name, kind in (
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        ("distilbert/distilgpt2", transformers.AutoModel),
        ("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM),
        ("distilbert/distilbert-base-uncased", transformers.AutoModel),
        ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM),
    ):
        with rt.main_first():
            expected = kind.from_pretrained(name)
            file = transformers.utils.cached_file(name, "model.safetensors")
        model = kind.from_config(expected.config)
        if "flan" in name:  # whose head from_pretrained unties, on seeing the file
            model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        model = rt.prepare(model.requires_grad_(False))  # which keeps its dtype
        assert rt.load_weights(model, file) == []
        jobs.assert_weights(model, expected, expected.dtype)
        rt.release(model)


@pytest.mark.slow
def test_real_models_get_the_weights_that_from_pretrained_gives():
    halfstep.launch(fill_real_models, 2)
