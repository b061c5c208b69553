import copy

import pytest
import torch
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.xla
metrics = pytest.importorskip("torch_xla.debug.metrics")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}


def llama():
    sizes = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def bert():
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**SIZES, **dropouts, num_attention_heads=4)
    return transformers.BertForMaskedLM(config)


def t5():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1}
    config = transformers.T5Config(
        **sizes, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False
    )
    return transformers.T5ForConditionalGeneration(config)


def padded_batch():
    tokens = torch.randint(1, 64, (4, 12))
    mask = torch.arange(12) < torch.randint(4, 12, (4, 1))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2)


def flat(model):
    return torch.cat([p.detach().cpu().float().flatten() for p in model.parameters()])


@pytest.mark.parametrize(
    ("make", "recomputes"), [(llama, False), (llama, True), (bert, False), (t5, False)]
)
def test_it_trains_in_bf16_as_in_plain_fp32_and_stops_compiling(make, recomputes):
    torch.manual_seed(0)
    plain, data = make(), [padded_batch() for _ in range(6)]
    start, model, expected = flat(plain), copy.deepcopy(plain), []
    optimizer = adamw(plain)
    for batch in data:
        expected.append(plain(**batch).loss)
        expected[-1].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    rt, losses = halfstep.Runtime("xla", precision="bf16", max_grad_norm=1.0), []
    model, optimizer, loader = rt.prepare(model, adamw(model), DataLoader(data, batch_size=None))
    if recomputes:
        model.activation_checkpointing_enable()
    for step, batch in enumerate(loader):
        if step == 2:
            metrics.clear_all()
        losses.append(model(**batch).loss)
        rt.backward(losses[-1], weight=batch["attention_mask"].sum())
        optimizer.step()
        optimizer.zero_grad()
    assert metrics.counter_value("UncachedCompile") is None
    assert [loss.item() for loss in losses] == pytest.approx([e.item() for e in expected], rel=0.01)
    assert (flat(model) - flat(plain)).norm() < 0.08 * (flat(plain) - start).norm()


def test_the_options_for_speed_change_nothing_and_compile_nothing_new():
    import small_transformers as small

    options = {"fuse_loss": True, "recompute": True, "compile": "blocks", "channels_last": True}
    rt, plain = halfstep.Runtime("xla", precision="fp32", **options), small.llama()
    model = small.llama()
    theirs = torch.optim.SGD(plain.parameters(), 0.1)
    model, ours = rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    compiles = []
    for seed in range(5):
        tokens = small.tokens(2, seed)
        small.language_loss(plain, [tokens]).backward()
        rt.backward(small.language_loss(model, [rt.backend.transfer(tokens)]))
        for optimizer in ours, theirs:
            optimizer.step(), optimizer.zero_grad()
        compiles.append(rt.backend.compile_count())
    assert compiles[2] == compiles[4]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)
