"""Real architectures from transformers and peft, at a size for tests, with data for them."""

import torch
import transformers

VOCABULARY = 96


def llama(kind="Llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **{"vocab_size": VOCABULARY, "tie_word_embeddings": True, **sizes, **heads, **settings}
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, **settings):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(model, config)


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=32, num_layers=2, num_heads=4
    )
    config.decoder_start_token_id, config.dropout_rate = 0, 0.0
    return transformers.T5ForConditionalGeneration(config)


def whisper():
    torch.manual_seed(0)
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
        **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=10,
        begin_suppress_tokens=None,
    )
    return transformers.WhisperForConditionalGeneration(config)


def clip():
    torch.manual_seed(0)
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    tower["num_attention_heads"] = 2
    text = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config={**tower, **text},
        vision_config={**tower, "image_size": 8, "patch_size": 4},
        projection_dim=8,
    )
    return transformers.CLIPModel(config)


def tokens(rows, seed, length=7):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator)


def language_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss
