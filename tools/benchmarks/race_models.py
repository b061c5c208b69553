"""The models of the race for a GPU, with random weights, and one batch for each."""

import torch
from torch import Tensor, nn

# Kind, layers, width, inner width, heads, key and value heads, a head's width, vocabulary.
_CAUSAL = {
    "smollm2": ("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "qwen3": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "llama": ("llama", 16, 2048, 8192, 32, 8, 64, 128256),
}


def build(
    name: str, batch: tuple[int, int], small: bool = False
) -> tuple[nn.Module, dict[str, Tensor]]:
    """`batch` is rows and tokens, or images and their side. A `small` model only has to run."""
    import transformers

    torch.manual_seed(0)
    rows, length = batch
    if name == "resnet":
        sizes = {"depths": [1], "hidden_sizes": [32], "embedding_size": 8} if small else {}
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000, **sizes)
        )
        images = torch.randn(rows, 3, length, length)
        return model.train(), {"pixel_values": images, "labels": torch.randint(1000, (rows,))}
    if name == "bert":
        sizes = (
            {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 64} if small else {}
        )
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        tokens = torch.randint(1, 30_000, batch)
        return model.train(), {"input_ids": tokens, "labels": tokens[:, 0] % 2}
    kind, *sizes = _CAUSAL[name]
    layers, width, inner, heads, groups, head, vocabulary = (
        (2, 64, 128, 4, 2, 16, 512) if small else sizes
    )
    config = transformers.AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        head_dim=head,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    tokens = torch.randint(1, vocabulary, batch)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model.train(), {"input_ids": tokens, "labels": tokens}
