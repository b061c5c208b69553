import copy
import functools

import pytest
import torch
from bf16_helpers import Dials, Job, in_fp32, share_of_fp32s_move
from torch import optim

pytestmark = pytest.mark.xla
metrics = pytest.importorskip("torch_xla.debug.metrics")

OPTIMIZERS = {
    "AdamW": functools.partial(optim.AdamW, lr=4e-4),
    "SGD": functools.partial(optim.SGD, lr=5e-5, momentum=0.9),
    "RMSprop": functools.partial(optim.RMSprop, lr=2e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_small_updates_add_up_in_a_graph_that_compiles_once(name):
    job = Job(OPTIMIZERS[name], "xla", accumulate=2, max_grad_norm=90.0, skip_nonfinite=False).run(
        range(12)
    )
    metrics.clear_all()
    job.run(range(12, 120))
    job.rt.backend.flush(wait=True)
    assert metrics.counter_value("UncachedCompile") is None
    assert metrics.metric_data("TransferFromDeviceTime") is None
    assert metrics.executed_fallback_ops() == []
    plain = Dials()
    optimizer = OPTIMIZERS[name](plain.parameters())
    for step in range(0, 120, 2):
        ((plain(step) + plain(step + 1)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 90.0)
        optimizer.step()
        optimizer.zero_grad()
    assert share_of_fp32s_move(job.model, plain) == pytest.approx(1, abs=0.03)


def test_the_guard_skips_and_a_resume_is_exact(tmp_path):
    first, second = (Job(OPTIMIZERS["AdamW"], "xla", skip_nonfinite=True) for _ in range(2))
    first.run(range(4), spoiled=[0, 2]).rt.save(tmp_path)
    second.rt.load(tmp_path)
    assert torch.equal(first.run(range(4, 50)).state(), second.run(range(4, 50)).state())
    plain, _ = in_fp32(OPTIMIZERS["AdamW"], [1, *range(3, 50)])
    assert share_of_fp32s_move(first.model, plain) == pytest.approx(1, abs=0.03)


class Indexed(torch.nn.Embedding):
    def forward(self, tokens):
        return self.weight[tokens]


@pytest.mark.parametrize("table", [torch.nn.Embedding, Indexed])
def test_gradients_that_add_up_over_many_tokens_match_fp32s(table):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(table(2, 16), torch.nn.LayerNorm(16))
    job = Job(optim.SGD, "xla", model=copy.deepcopy(plain))
    tokens, slope = torch.randint(2, (4096,)), torch.rand(16)
    (plain(tokens) * slope).sum().backward()
    job.rt.backward((job.model(tokens.to(job.rt.device)) * slope.to(job.rt.device)).sum())
    for ours, theirs in zip(job.model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < 0.03 * theirs.grad.norm()
