"""The watch and keep_fp32 on a lazy device."""

import planted_faults as planted
import pytest
import torch

import halfstep

pytestmark = [pytest.mark.xla, pytest.mark.slow]
pytest.importorskip("torch_xla")


def train(middle, steps=25, **options):
    rt = halfstep.Runtime("xla", precision="fp16", skip_nonfinite=True, **options)
    model = planted.network(middle)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    inputs = planted.batch()[0].to(rt.device)
    for _ in range(steps):
        rt.backward(model(inputs).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.last_step.status


def test_a_lazy_model_gets_an_address():
    with pytest.raises(halfstep.DivergenceError) as caught:
        train(planted.Times(2e5))
    assert (caught.value.module, caught.value.phase) == ("body.middle", "forward")


def test_a_compiled_lazy_model_says_what_it_cannot_see():
    with pytest.raises(halfstep.DivergenceError, match="compile=False"):
        train(planted.Times(2e5), compile=True)


def test_keep_fp32_mends_it():
    middle = torch.nn.Sequential(planted.Times(2e5), planted.Times(5e-6))
    assert train(middle, steps=5, keep_fp32=["body.middle"]) == "applied"
