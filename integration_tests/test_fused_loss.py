"""`fuse_loss=True` on real models, against their own loss in plain fp32."""

import copy
import pickle

import pytest
import small_transformers as small
import torch
import transformers
from torch import nn

import halfstep

MOE = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def causal(kind, **settings):
    return lambda: small.llama(kind, **{"initializer_range": 0.3, **settings})


def gpt2():
    dropouts = {f"{part}_pdrop": 0.0 for part in ("embd", "resid", "attn")}
    sizes = {"vocab_size": small.VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts))


def frozen_head():
    model = causal("Llama", tie_word_embeddings=False)()
    model.lm_head.requires_grad_(False)
    return model


def normalized_head():
    model = causal("Llama", tie_word_embeddings=False)()
    nn.utils.parametrizations.weight_norm(model.lm_head)
    return model


def lora(**settings):
    untied = causal("Llama", tie_word_embeddings=False)
    return lambda: small.with_lora(untied(), init_lora_weights=False, **settings)


def prompt_tuning():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(small.llama(), config)


MODELS = {
    "tied": causal("Llama"),
    "frozen head": frozen_head,
    "parametrized head": normalized_head,
    "bias": causal("Phi", tie_word_embeddings=False),
    "soft cap": causal("Gemma2", final_logit_softcapping=2.0),
    "multiplied": causal("Cohere", logit_scale=0.25, eos_token_id=2),
    "divided": causal("Granite", logits_scaling=4.0),
    "experts": causal("Mixtral", **MOE),
    "GPT-2": gpt2,
    "T5": small.t5,
    "LoRA": lora(),
    "LoRA with a copy of the head": lora(modules_to_save=["lm_head"]),
    "prompt tuning": prompt_tuning,
}


def batch():
    tokens = small.tokens(3, 0)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_like_its_own(model, inputs, **options):
    plain = copy.deepcopy(model.train())
    (expected := plain(**inputs).loss).backward()
    rt = halfstep.Runtime("cpu-bf16", precision="fp32", fuse_loss=True, **options)
    prepared = rt.prepare(model)
    for _ in range(2):  # The first batch is checked, and the second is not.
        model.zero_grad()
        rt.backward((outputs := prepared(**inputs)).loss)
        assert outputs.logits is None
        assert "logits" not in outputs
        torch.testing.assert_close(outputs.loss, expected)
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_are_the_models_own(name):
    assert_like_its_own(MODELS[name](), batch())


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": small.tokens(3, 1), "num_items_in_batch": 7},
        {"logits_to_keep": 4, "labels": small.tokens(3, 1, length=4)},
    ],
    ids=["num_items_in_batch", "shift_labels", "logits_to_keep"],
)
def test_the_keywords_of_the_loss_count(extra):
    assert_like_its_own(MODELS["tied"](), batch() | extra)


@pytest.mark.ranks
def test_it_goes_with_a_model_that_is_compiled_whole():
    torch.compiler.reset()
    assert_like_its_own(MODELS["soft cap"](), batch(), compile={"backend": "aot_eager"})


@pytest.mark.parametrize(
    "options",
    [{"weights": "bf16"}, {"precision": "fp16"}, {"keep_fp32": "lm_head", "weights": "bf16"}],
    ids=str,
)
def test_16_bits_stay_near_fp32(options):
    (plain := small.llama())(**batch()).loss.backward()
    rt, model = halfstep.Runtime("cpu-bf16", fuse_loss=True, **options), small.llama()
    model, _ = rt.prepare(model, torch.optim.SGD(model.parameters()))
    rt.backward(model(**batch()).loss)
    rt.unscale_gradients()
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() < 0.03 * exact.grad.norm()


def test_logits_come_back_in_evaluation_without_labels_and_after_release():
    rt, plain = halfstep.Runtime("cpu-bf16", precision="fp32", fuse_loss=True), small.llama()
    model, inputs, expected = rt.prepare(small.llama()), batch(), plain(**batch())
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(each(**inputs, return_dict=False)[:2], (expected.loss, None))
    assert torch.equal(model(inputs["input_ids"]).logits, expected.logits)
    assert torch.equal(model.eval()(**inputs).logits, expected.logits)
    assert type(rt.unwrap(model)) is type(plain)
    rt.release(model)
    assert torch.equal(model.train()(**inputs).logits, expected.logits)


def test_a_batch_without_labels_trains_nothing_and_a_wrong_label_is_named():
    rt, model = halfstep.Runtime("cpu-bf16", fuse_loss=True, accumulate=2), small.llama()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
    tokens = batch()["input_ids"]
    with pytest.raises(ValueError, match="label 96 is out of range"):
        model(tokens, labels=torch.full_like(tokens, 96))
    for labels, weight in (torch.full_like(tokens, -100), 0), (tokens, 18):
        rt.backward(loss := model(tokens, labels=labels).loss, weight=weight)
        optimizer.step()
    assert optimizer.last_step.status == "applied"
    assert optimizer.last_step.loss == pytest.approx(loss.item())


def test_a_nan_is_traced_and_the_audit_sees_the_model():
    rt, model = halfstep.Runtime("cpu-bf16", fuse_loss=True), MODELS["bias"]()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
    halfstep.audit(model, lambda model: model(**batch()).loss, "bf16")
    model.model.layers[1].mlp.fc1.weight.data.fill_(torch.nan)
    with pytest.raises(halfstep.DivergenceError, match=r"1\.mlp\.fc1"):
        for _ in range(30):
            rt.backward(model(**batch()).loss)
            optimizer.step(), optimizer.zero_grad()


def test_a_head_that_is_replaced_later_is_fused_too():
    model = halfstep.Runtime("cpu-bf16", fuse_loss=True).prepare(small.llama())
    model(**batch())
    model.set_output_embeddings(nn.Linear(32, small.VOCABULARY))
    assert model(**batch()).logits is None


def with_loss(function):
    model = MODELS["tied"]()
    model.loss_function = lambda logits, labels, **_: function(logits, labels)
    return model


def with_hook():
    model = MODELS["tied"]()
    model.lm_head.register_forward_hook(lambda head, args, logits: logits.clamp(max=0.5))
    return model


def with_own_head():
    class Normalized(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden / hidden.norm(dim=-1, keepdim=True))

    (model := small.llama()).lm_head = Normalized(32, small.VOCABULARY)
    return model


def with_adapter_on_the_head():
    import peft

    model = causal("Llama", tie_word_embeddings=False)()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (with_hook, "on the first batch, a token's fused loss is"),
        (with_own_head, "its head is a Normalized"),
        (with_adapter_on_the_head, "adapter"),
        (lambda: with_loss(lambda x, _: x.logsumexp(-1).mean()), "needs its logits for logsumexp"),
        (lambda: with_loss(lambda x, _: torch.cat([x, x]).mean()), "needs its logits for cat"),
        (lambda: with_loss(lambda x, _: x[..., :9].mean()), "picks among the classes"),
        (lambda: with_loss(lambda x, y: y.float().mean()), "not the cross-entropy"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused_by_name(build, reason):
    model = halfstep.Runtime("cpu-bf16", fuse_loss=True).prepare(build())
    for _ in range(2):
        with pytest.raises(halfstep.HalfstepError, match=f"serve LlamaForCausalLM: .*{reason}"):
            model(**batch())
    assert model(batch()["input_ids"]).logits.shape == (3, 7, small.VOCABULARY)


def test_a_model_without_a_head_is_refused_unless_it_comes_with_one_that_has():
    rt = halfstep.Runtime("cpu-bf16", fuse_loss=True)
    with pytest.raises(ValueError, match="cannot serve LlamaModel"):
        rt.prepare(small.llama().model)
    _, model = rt.prepare(nn.Linear(1, 1), small.llama())
    assert model(**batch()).logits is None
