"""Which operations compute in which dtype under autocast. CUDA's lists are the yardstick."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from halfstep._precision import AUTOCAST_DTYPES
from halfstep._protocols import Backend
from halfstep.testing._workload import Make, expect

# Each takes a 16-bit and an fp32 matrix, as a layer's output meets weights or the residual stream.
IN_16_BITS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": lambda x, wide: functional.linear(x, wide),
    "matmul": lambda x, wide: x @ wide.T,
    "bmm": lambda x, wide: torch.bmm(x[None], wide.T[None]),
    "baddbmm": lambda x, wide: torch.baddbmm(wide[:, :1], x[None], wide.T[None]),
    "einsum": lambda x, wide: torch.einsum("ik,jk->ij", x, wide),
    "conv1d": lambda x, wide: functional.conv1d(x[None], wide[:, :16, None]),
    "conv2d": lambda x, wide: functional.conv2d(x[None, None], wide[None, None, :3, :3]),
    "scaled_dot_product_attention": lambda x, wide: functional.scaled_dot_product_attention(
        wide[None, None], wide[None, None], x[None, None]
    ),
}
# Each takes a 16-bit matrix of numbers from 1 to 2. Many of the results leave fp16's range.
LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "cross_entropy": lambda x: functional.cross_entropy(x, x.new_zeros(len(x), dtype=torch.long)),
    "nll_loss": lambda x: functional.nll_loss(x, x.new_zeros(len(x), dtype=torch.long)),
    "mse_loss": lambda x: functional.mse_loss(x * 256, -x),
    "l1_loss": lambda x: functional.l1_loss(x, -x),
    "smooth_l1_loss": lambda x: functional.smooth_l1_loss(x, -x),
    "huber_loss": lambda x: functional.huber_loss(x, -x),
    "kl_div": lambda x: functional.kl_div(-x, x, reduction="batchmean"),
    "binary_cross_entropy_with_logits": lambda x: functional.binary_cross_entropy_with_logits(
        x, x / 4
    ),
}
IN_FP32: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: (x * 64).sum(),
    "sum over a dimension": lambda x: (x * 256).sum(-1),
    "cumsum": lambda x: (x * 256).cumsum(-1),
    "prod": lambda x: x[:, :48].prod(-1),
    "cumprod": lambda x: x[:, :48].cumprod(-1),
    "norm": lambda x: (x * 4096).norm(dim=-1),
    "logsumexp": lambda x: (x * 16).logsumexp(-1),
    "softmax": lambda x: (x * 16).softmax(-1),
    "log_softmax": lambda x: (x * 16).log_softmax(-1),
    "exp": lambda x: (x * 8).exp(),
    "expm1": lambda x: (x * 8).expm1(),
    "log": lambda x: (x * 2).log(),
    "log1p": lambda x: x.log1p(),
    "pow": lambda x: (x * 256).pow(2),
    "reciprocal": lambda x: x.reciprocal(),
    "rsqrt": lambda x: x.rsqrt(),
    "softplus": lambda x: functional.softplus(x),
    "cosine_similarity": lambda x: functional.cosine_similarity(x * 256, x.flip(0) * 256),
}
# Their results are small, so only the sums inside them need fp32.
NORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "layer_norm": lambda x: functional.layer_norm(x * 1024, x.shape[-1:]),
    "group_norm": lambda x: functional.group_norm(x[None] * 1024, 4),
}
# A few roundings to the result's dtype. Accelerators approximate fp32's functions too.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def operations(make: Make) -> str:
    backend = make()
    narrow = AUTOCAST_DTYPES[backend.precision]
    # The CPU's kernels compute in fp32 and round once, and bf16 has fp32's range.
    safe = narrow if backend.device.type == "cpu" and narrow is torch.bfloat16 else torch.float32
    x = (1 + torch.rand(16, 512, generator=torch.Generator().manual_seed(0))).to(narrow)
    faults = [
        *_faults(backend, IN_16_BITS, [x, x.float() / 16], {narrow}, 0.02),
        *_faults(backend, LOSSES, [x], {torch.float32}, _TOLERANCE[narrow]),
        *_faults(backend, IN_FP32, [x], {torch.float32, safe}),
        *_faults(backend, NORMS, [x], {torch.float32, narrow}),
    ]
    expect(not faults, "; ".join(faults).replace("torch.", ""))
    return f"{len({*IN_16_BITS, *LOSSES, *IN_FP32, *NORMS})} kinds, each in a safe dtype"


def _faults(
    backend: Backend,
    table: dict[str, Callable[..., Tensor]],
    inputs: list[Tensor],
    dtypes: set[torch.dtype],
    tolerance: float | None = None,
) -> Iterator[str]:
    moved = [backend.transfer(tensor) for tensor in inputs]
    results = {}
    for name, operation in table.items():
        try:
            with backend.autocast():
                results[name] = operation(*moved)
        except RuntimeError as error:
            yield f"{name} raised {str(error).splitlines()[0]!r}"
    backend.flush()
    for name, found in results.items():
        wanted = table[name](*(tensor.float() for tensor in inputs)).double()
        error_size = ((found.cpu() - wanted).norm() / wanted.norm()).item()
        if found.dtype not in dtypes:
            yield f"{name} gave {found.dtype}"
        elif not error_size <= (tolerance or _TOLERANCE[found.dtype]):
            yield f"{name} is {error_size:.2%} off fp32"
