"""The models that the benchmarks train. Each factory returns `(model, run)`, and `run(model)`
returns the loss on one fixed batch, so they serve `halfstep bench` and `halfstep audit` too."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, Callable[[nn.Module], Tensor]]

_VOCABULARY, _WIDTH, _LAYERS, _HEADS, _BATCH, _TOKENS = 1024, 256, 4, 4, 8, 128


def gpt2() -> Workload:
    """transformers' GPT-2, with its default dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=_VOCABULARY,
        n_positions=_TOKENS,
        n_embd=_WIDTH,
        n_layer=_LAYERS,
        n_head=_HEADS,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return _language_model(model)


def llama(width: int = _WIDTH) -> Workload:
    """transformers' Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_hidden_layers=_LAYERS,
        num_attention_heads=_HEADS,
        num_key_value_heads=_HEADS // 2,
    )
    return _language_model(LlamaForCausalLM(config))


def convnet() -> Workload:
    """Three stages of convolution, batch norm, ReLU and pooling, on 32 images of 32 by 32."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in (3, 32), (32, 64), (64, 128):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))

    def run(model: nn.Module) -> Tensor:
        device = _device(model)
        return nn.functional.cross_entropy(model(images.to(device)), labels.to(device))

    return model, run


def lstm(width: int = _WIDTH) -> Workload:
    """Two layers, on 32 sequences of 64 steps."""
    torch.manual_seed(0)
    inputs = torch.randn(32, 64, width)

    def run(model: nn.Module) -> Tensor:
        return model(inputs.to(_device(model)))[0].square().mean()

    return nn.LSTM(width, width, 2, batch_first=True), run


def _language_model(model: nn.Module) -> Workload:
    tokens = torch.randint(_VOCABULARY, (_BATCH, _TOKENS))

    def run(model: nn.Module) -> Tensor:
        batch = tokens.to(_device(model))
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    return model.train(), run


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


MODELS: dict[str, Callable[[], Workload]] = {
    "gpt2": gpt2,
    "llama": llama,
    "llama-512": functools.partial(llama, 512),
    "convnet": convnet,
    "lstm": lstm,
    "lstm-64": functools.partial(lstm, 64),
}
