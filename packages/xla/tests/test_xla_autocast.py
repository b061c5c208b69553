"""XLA's autocast beside CUDA's, whose real rules run on fake tensors."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import halfstep

pytestmark = pytest.mark.xla
torch_xla = pytest.importorskip("torch_xla")

# Each takes one tensor of 16 bits and one of 32, both of shape (2, 2, 4, 4).
CALLS = {
    "attention": lambda h, f: F.scaled_dot_product_attention(f, f, h, is_causal=True),
    "masked attention": lambda h, f: F.scaled_dot_product_attention(f, f, h, attn_mask=f),
    "grouped attention": lambda h, f: F.scaled_dot_product_attention(
        f, f.narrow(1, 0, 1), h.narrow(1, 0, 1), enable_gqa=True
    ),
    "mv": lambda h, f: torch.mv(f.view(1, 64), h.view(64)),
    "multi_dot": lambda h, f: torch.linalg.multi_dot([t.view(8, 8) for t in (f, h, f)]),
    "sum": lambda h, f: h.sum(),
    "sum over a dimension": lambda h, f: h.sum(1, keepdim=True),
    "sum in a given dtype": lambda h, f: h.sum(1, dtype=h.dtype),
    "sum of bools": lambda h, f: (h > 0).sum(),
    "cumsum": lambda h, f: h.cumsum(-1),
    "exp": lambda h, f: h.exp(),
    "log": lambda h, f: h.log(),
    "rsqrt": lambda h, f: h.rsqrt(),
    "power of a number": lambda h, f: 2**h,
    "power of a tensor": lambda h, f: h**h,
    "logsumexp": lambda h, f: h.logsumexp(-1),
    "softplus": lambda h, f: F.softplus(h),
    "layer_norm": lambda h, f: F.layer_norm(h, h.shape, f),
    "group_norm": lambda h, f: F.group_norm(h, 1),
    "norm": lambda h, f: h.norm(),
    "norm in a given dtype": lambda h, f: torch.linalg.vector_norm(h, dtype=h.dtype),
    "normalize": lambda h, f: F.normalize(h),
    "cosine_similarity": lambda h, f: F.cosine_similarity(h, h.flip(0)),
    "huber_loss": lambda h, f: F.huber_loss(h, h.flip(0)),
    "interpolate": lambda h, f: F.interpolate(h, scale_factor=2),
    "addcmul": lambda h, f: torch.addcmul(h, h, f),
    "dot": lambda h, f: torch.dot(h.flatten(), f.flatten()),
    "index_put": lambda h, f: f.index_put((h.new_zeros(1).long(),), h.mean(0)),
    "scatter_add": lambda h, f: f.scatter_add(0, torch.zeros_like(h).long(), h),
    "relu": lambda h, f: f.relu(),
    "max_pool2d": lambda h, f: F.max_pool2d(f, 2),
    "avg_pool2d": lambda h, f: F.avg_pool2d(h, 2),
}


def under_cudas_autocast(call, *tensors):
    with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH):
        fakes = [torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors]
        # `torch.autocast` would look for a GPU.
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_dtype("cuda", tensors[0].dtype)
        torch.set_autocast_enabled("cuda", True)
        try:
            return call(*fakes)
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("name", CALLS)
def test_an_op_has_cudas_dtype_and_fp32s_values_and_gradients(name):
    def run(half, full):
        inputs = half.requires_grad_(), full.requires_grad_()
        with backend.autocast():
            result = CALLS[name](*inputs)
        if result.requires_grad:
            result.float().square().sum().backward()
        return [result.detach(), *(t.grad for t in inputs if t.grad is not None)]

    backend = halfstep.get_backend("xla", precision="bf16")
    half, full = torch.rand(2, 2, 2, 4, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    half = half.bfloat16()
    expected_dtype = under_cudas_autocast(CALLS[name], half, full).dtype
    ours = run(half.to(backend.device), full.to(backend.device))
    backend.flush()
    assert ours[0].dtype == expected_dtype
    for one, plain in zip(ours, run(half.float(), full.clone()), strict=True):
        assert (one.cpu().float() - plain).norm() <= 0.03 * plain.float().norm() + 1e-3


def test_every_op_that_cuda_casts_has_a_rule():
    halfstep.get_backend("xla")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = torch._C._dispatch_get_all_op_names()
    missing = [op for op in ops if has(op, "AutocastCUDA") and not has(op, "AutocastXLA")]
    unreachable = ("cudnn", "_thnn", "flash", "::_convolution", "imname", "names_")
    assert [op for op in missing if not any(word in op for word in unreachable)] == []


def test_a_wide_average_does_not_stall_in_bf16():
    rt, image = halfstep.Runtime("xla"), torch.rand(1, 2, 64, 64).add(1).bfloat16()
    with rt.autocast():
        pooled = F.adaptive_avg_pool2d(image.to(rt.device), 1)
    torch.testing.assert_close(pooled.cpu(), F.adaptive_avg_pool2d(image.float(), 1).bfloat16())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        value = self.project(x)
        rotated = value * x.cos()  # fp32, as after a rotary embedding
        return F.dropout(F.scaled_dot_product_attention(rotated, rotated, value), 0.5).exp()


@pytest.mark.parametrize("way", ["rt", "torch", "torch, reentrant"])
def test_a_recomputation_repeats_the_casts_and_the_dropout_behind_a_barrier(way):
    def gradient(call):
        rt.seed(0)
        layer.zero_grad()
        with rt.autocast():
            loss = call(layer, call(layer, x)).sum()
        rt.backward(loss)
        graph = torch_xla._XLAC._get_xla_tensors_hlo([layer.project.weight.grad])
        after = torch.rand(3, device=rt.device)
        rt.backend.flush()
        return layer.project.weight.grad.cpu(), after.cpu(), graph.count(" opt-barrier(")

    rt = halfstep.Runtime("xla", precision="bf16")
    layer, x = Attention().to(rt.device), torch.randn(2, 4, 8).to(rt.device).requires_grad_()
    *plain, none = gradient(lambda layer, x: layer(x))
    if way == "rt":
        *ours, barriers = gradient(rt.checkpoint)
    else:
        *ours, barriers = gradient(lambda *a: checkpoint(*a, use_reentrant="reentrant" in way))
    torch.testing.assert_close(ours, plain, rtol=0.02, atol=0.02)
    assert none == 0
    assert barriers >= 2
