"""Published architectures at their real sizes, with random weights, and one batch for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class RealModel(NamedTuple):
    title: str
    make: Callable[[Any], tuple[nn.Module, dict[str, Tensor]]]
    """Takes the transformers module."""


def _text(rows: int, tokens: int) -> dict[str, Any]:
    ids = torch.randint(30_000, (rows, tokens))
    return {"input_ids": ids, "labels": ids}


def _images(count: int, size: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(count, 3, size, size), "labels": torch.arange(count) % 2}


def _gpt2(hf: Any) -> tuple:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False))
    model.loss_type = "ForCausalLM"
    return model, _text(4, 128)


def _smollm2(hf: Any) -> tuple:
    config = hf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _text(2, 128)


def _distilbert(hf: Any) -> tuple:
    model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig())
    return model, _text(8, 64) | {"labels": torch.arange(8) % 2}


def _resnet(hf: Any) -> tuple:
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return hf.ResNetForImageClassification(config), _images(16, 112)


def _t5(hf: Any) -> tuple:
    config = hf.T5Config(decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config), _text(4, 64)


def _vit(hf: Any) -> tuple:
    return hf.ViTForImageClassification(hf.ViTConfig()), _images(2, 224)


def _mobilenet(hf: Any) -> tuple:
    return hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config()), _images(16, 128)


HEADLINE = {
    "gpt2": RealModel("GPT-2, 6 layers (82M), 4 x 128", _gpt2),
    "smollm2": RealModel("SmolLM2-135M, 2 x 128", _smollm2),
    "distilbert": RealModel("DistilBERT (67M), 8 x 64", _distilbert),
    "resnet": RealModel("ResNet-18 (12M), 16 x 112 x 112", _resnet),
}
# No choice in halfstep was made by measuring these.
HELD_OUT = {
    "t5": RealModel("T5-small (61M), 4 x 64", _t5),
    "vit": RealModel("ViT-base (86M), 2 x 224 x 224", _vit),
    "mobilenet": RealModel("MobileNetV2 (2M), 16 x 128 x 128", _mobilenet),
}
