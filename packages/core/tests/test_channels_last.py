"""`channels_last=True` changes the layout of convolutions, and nothing else."""

import pytest
import safetensors.torch
import torch
from torch import nn

import halfstep

LAST = torch.channels_last
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "fused Adagrad": lambda parameters: torch.optim.Adagrad(parameters, fused=True),
}


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2)
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(50, 1))


def prepared(optimizer="AdamW", **options):
    rt, model = halfstep.Runtime("cpu-bf16", **options), network()
    return rt, *rt.prepare(model, OPTIMIZERS[optimizer](model.parameters()))


def train(backward, model, optimizer, steps):
    for step in steps:
        backward(model(torch.randn(4, 3, 6, 6, generator=torch.manual_seed(step))).square().mean())
        optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("earlier", [0, 2], ids=["new", "with state"])
def test_training_is_that_of_plain_fp32(name, earlier):
    (plain, model), rt = (
        (network(), network()),
        halfstep.Runtime("cpu-bf16", precision="fp32", channels_last=True),
    )
    theirs, ours = (OPTIMIZERS[name](each.parameters()) for each in (plain, model))
    expected = train(torch.Tensor.backward, plain, theirs, range(5))
    train(torch.Tensor.backward, model, ours, range(earlier))
    layouts = []
    model[0].register_forward_pre_hook(lambda _, x: layouts.append(x[0].stride(1)))
    found = train(rt.backward, *rt.prepare(model, ours), range(earlier, 5))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert set(layouts) == {1}
    assert all(model[at].weight.is_contiguous(memory_format=LAST) for at in (0, 2))


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_a_resume_is_exact_and_an_export_loads_into_the_plain_model(weights, tmp_path):
    (rt, *whole), (other, *resumed) = (prepared(channels_last=True, weights=weights) for _ in "ab")
    train(rt.backward, *whole, range(2))
    rt.save(tmp_path / "run")
    other.load(tmp_path / "run")
    expected = train(rt.backward, *whole, range(2, 5))
    torch.testing.assert_close(
        train(other.backward, *resumed, range(2, 5)), expected, rtol=0, atol=0
    )
    rt.export(whole[0], tmp_path / "model.safetensors")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), expected
    )


@pytest.mark.parametrize("by", ["rt.load", "load_state_dict"])
def test_a_run_can_take_the_layout_up_at_a_checkpoint(by, tmp_path):
    rt, *whole = prepared("fused AdamW", precision="fp32")
    other, *resumed = prepared("fused AdamW", precision="fp32", channels_last=True)
    train(rt.backward, *whole, range(2))
    if by == "rt.load":
        rt.save(tmp_path)
        other.load(tmp_path)
    else:
        torch.save([each.state_dict() for each in whole], tmp_path / "state")
        for each, state in zip(resumed, torch.load(tmp_path / "state"), strict=True):
            each.load_state_dict(state)
    found = train(other.backward, *resumed, range(2, 5))
    torch.testing.assert_close(found, train(rt.backward, *whole, range(2, 5)))


def test_volumes_and_single_images_work_too():
    rt = halfstep.Runtime("cpu-bf16", channels_last=True)
    volume, image = rt.prepare(nn.Conv3d(2, 3, 2), nn.Conv2d(2, 3, 2))
    assert volume(torch.ones(2, 2, 4, 4, 4)).shape == (2, 3, 3, 3, 3)
    assert volume.weight.is_contiguous(memory_format=torch.channels_last_3d)
    assert image(torch.ones(2, 4, 4)).shape == (3, 3, 3)
