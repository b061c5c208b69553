"""`weights="bf16"` on several ranks, with fp8, and on real models."""

import copy
import functools

import pytest
import torch
from bf16_helpers import BF16, Dials, Job, Normalized, in_fp32, share_of_fp32s_move, values
from torch import nn, optim

import halfstep

OPTIMIZERS = {
    "AdamW": functools.partial(optim.AdamW, lr=4e-4),
    "RMSprop": functools.partial(optim.RMSprop, lr=2e-4, foreach=True),
    "own": functools.partial(Normalized, lr=0.05),
}


def on_ranks(folder, shard):
    rank = halfstep.Runtime("cpu-bf16").rank
    torch.manual_seed(rank)
    torch.set_num_threads(1 + 2 * rank)
    found = {}
    for name, make in OPTIMIZERS.items():
        job = Job(make, shard=shard, accumulate=2).run(range(3))
        job.rt.save(folder / name)
        resumed = Job(make, shard=shard, accumulate=2)
        resumed.rt.load(folder / name)
        job.run(range(3, 100)), resumed.run(range(3, 100))
        plain = Dials()
        optimizer = make(plain.parameters())
        for step in range(0, 100, 2):
            ((plain(step) + plain(step + 1)) / 2).backward()
            optimizer.step(), optimizer.zero_grad()
        found[name] = job.state(), resumed.state(), share_of_fp32s_move(job.model, plain)

    job = Job(optim.SGD, shard=shard, accumulate=512).run(range(rank, 1024, 2))
    sum(map((plain := Dials()), range(1024))).backward()
    exact = nn.utils.get_total_norm([p.grad for p in plain.parameters()]).item() / 1024
    return found, job.optimizer.last_step.grad_norm / exact


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.ranks
def test_ranks_with_other_seeds_and_threads_stay_equal_and_resume_exactly(shard, tmp_path):
    (first, norm), (second, _) = halfstep.launch(on_ranks, 2, (tmp_path, shard))
    assert norm == pytest.approx(1, abs=0.02)
    for name, (state, resumed, share) in first.items():
        assert torch.equal(state, second[name][0]), name
        assert torch.equal(state, resumed), name
        assert share == pytest.approx(1, abs=0.03), name

    alone = Job(OPTIMIZERS["AdamW"], weights="fp32", accumulate=2)
    alone.rt.load(tmp_path / "AdamW")
    plain, _ = in_fp32(OPTIMIZERS["AdamW"], range(50))
    assert share_of_fp32s_move(alone.run(range(3, 100)).model, plain) == pytest.approx(1, abs=0.1)


def clipped_by_hand():
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", keep_fp32="2")
    torch.manual_seed(rt.rank)
    torch.set_num_threads(1 + 2 * rt.rank)
    model = nn.Sequential(nn.Linear(700, 700), nn.BatchNorm1d(700), nn.Linear(700, 300))
    model, optimizer = rt.prepare(model, optim.AdamW(model.parameters()))
    for _ in range(5):
        rt.backward(model(torch.randn(8, 700)).square().mean())
        rt.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step(), optimizer.zero_grad()
    return values(model)


def test_a_clip_by_hand_keeps_replicas_equal_too():
    assert torch.equal(*halfstep.launch(clipped_by_hand, 2))


def test_fp8_layers_train_on_bf16_weights():
    pytest.importorskip("torchao")
    from fp8_helpers import EVERY_LAYER, mlp

    rt = halfstep.Runtime("cuda-fp8", emulate=True, weights="bf16", **EVERY_LAYER)
    start, batch = mlp(64).to(BF16).float(), torch.randn(32, 64)
    plain, model = copy.deepcopy(start), copy.deepcopy(start)
    theirs, ours = (optim.SGD(each.parameters(), lr=2e-4) for each in (plain, model))
    model, ours = rt.prepare(model, ours)
    assert rt.backend.report(model).converted
    for _ in range(40):
        (plain(batch) - batch).square().sum(1).mean().backward()
        rt.backward((model(batch) - batch).square().sum(1).mean())
        for each in ours, theirs:
            each.step(), each.zero_grad()
    found, exact = values(model) - values(start), values(plain) - values(start)
    assert {parameter.dtype for parameter in model.parameters()} == {BF16}
    assert found @ exact / (exact @ exact) == pytest.approx(1, abs=0.05)


def real_model(name):
    import peft
    import transformers

    torch.manual_seed(0)
    if name == "resnet":
        config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], layer_type="basic")
        batch = {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.arange(8) % 2}
        return transformers.ResNetForImageClassification(config), batch
    quiet = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False, "n_layer": 2}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", dtype=BF16, **quiet
    )
    model.train().activation_checkpointing_enable()
    if name == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
        )
    tokens = torch.randint(5000, (2, 16))
    return model, {"input_ids": tokens, "labels": tokens}


def train_real(name, weights, shard):
    model, batch = real_model(name)
    rate = {"resnet": 2e-4, "lora": 1e-3, "full": 2e-5}[name]
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    backward, losses = torch.Tensor.backward, []
    if weights is None:
        model.float()
    else:
        kept = "*ln_f" if name != "resnet" else ()
        rt = halfstep.Runtime("cpu-bf16", weights=weights, shard=shard, keep_fp32=kept)
        (model, optimizer), backward = rt.prepare(model, optimizer), rt.backward
    for _ in range(8):
        backward(loss := model(**batch).loss)
        optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return losses[0] - losses[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "lora", "resnet"])
def test_real_models_learn_as_in_fp32_on_one_rank_and_two(name):
    pytest.importorskip("peft")
    exact = train_real(name, None, False)
    assert train_real(name, "bf16", False) == pytest.approx(exact, rel=0.1)
    for shard in False, True:
        gain, _ = halfstep.launch(train_real, 2, (name, "bf16", shard))
        assert gain == pytest.approx(exact, rel=0.1)
