"""Mid-run changes and awkward loops on real transformers and peft models, against plain fp32."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import halfstep

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow

QUIET = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False, "n_layer": 2}


def rows():
    """Five batches with unequal numbers of labels, so that two ranks need a filler."""
    ids = torch.randint(5000, (5, 2, 12), generator=torch.Generator().manual_seed(0))
    masks = [torch.arange(12) > 2 + 2 * at for at in range(5)]
    return [
        {"input_ids": each, "labels": each.masked_fill(mask, -100)}
        for each, mask in zip(ids, masks, strict=True)
    ]


def count(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def lora_model():
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **QUIET)
    base.train().activation_checkpointing_enable({"use_reentrant": True})
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return peft.get_peft_model(base, config)


def changes(model, optimizer, epoch, sharded):
    if epoch == 1:
        block = model.base_model.model.transformer.h[1].mlp.requires_grad_(True)
        optimizer.add_param_group({"params": block.parameters()})
    if epoch == 2 and not sharded:
        torch.manual_seed(1)
        model.resize_token_embeddings(50_300, mean_resizing=False)
        optimizer.add_param_group(
            {"params": [model.get_input_embeddings().weight.requires_grad_()]}
        )


def new_optimizer(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)


def whole(model):
    tensors = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return [tensor.detach()[:5000] for tensor in tensors]


def train(accumulate, shard):
    rt = halfstep.Runtime("cpu-bf16", precision="fp32", accumulate=accumulate, shard=shard)
    model = lora_model()
    inner = new_optimizer(model)
    loaders = [DataLoader(rows(), batch_size=None) for _ in range(2)]
    model, optimizer, loader, held_out = rt.prepare(model, inner, *loaders)
    validation, losses = (batch for _ in itertools.count() for batch in held_out), []
    for epoch in range(3):
        changes(model, inner, epoch, shard)
        drawn = iter(loader)
        while group := list(itertools.islice(drawn, 2)):
            for batch in group:
                rt.backward(model(**batch).loss, weight=count(batch))
                optimizer.step()
                optimizer.zero_grad()
                losses.append(optimizer.last_step.loss)
            with torch.no_grad():
                model(**next(validation))
    return [loss for loss in losses if loss is not None], whole(model)


@pytest.mark.parametrize(("ranks", "shard"), [(1, False), (2, False), (2, True)])
def test_lora_with_layers_unfrozen_and_resized_in_a_loop_that_draws_ahead(ranks, shard):
    model, losses = lora_model(), []
    optimizer, start = new_optimizer(model), [tensor.clone() for tensor in whole(model)]
    for epoch in range(3):
        changes(model, optimizer, epoch, shard)
        for window in (rows()[:4], rows()[4:]):
            batch = {key: torch.cat([each[key] for each in window]) for key in window[0]}
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    found_losses, found = halfstep.launch(train, ranks, (4 // ranks, shard))[-1]
    assert found_losses == pytest.approx(losses, rel=1e-3)
    for before, ours, theirs in zip(start, found, whole(model), strict=True):
        assert (ours - theirs).norm() <= 0.01 * (theirs - before).norm()
