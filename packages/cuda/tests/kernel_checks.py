"""What the Triton kernels must do, on a GPU or in Triton's interpreter.

`python kernel_checks.py` runs every check in the interpreter, which must be chosen before Triton is
imported.
"""

import functools
import itertools

import torch
from bf16_helpers import Dials, Job
from torch import optim

from halfstep._bf16 import rules
from halfstep.backends import Bf16Kernels, EagerBackend, cross_entropy_rows

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def triton_kernels(device):
    from halfstep_cuda._updates import TritonKernels

    return TritonKernels(device, lambda table: table.to(device))


def assert_nearly_identical(ours, plain):
    """A square root can be off by one bit, which rarely moves a result by a step."""
    ours, plain = (torch.cat([t.cpu().float().flatten() for t in each]) for each in (ours, plain))
    torch.testing.assert_close(ours, plain, rtol=2**-7, atol=1e-6, equal_nan=True)
    assert (ours.nan_to_num() != plain.nan_to_num()).sum() <= 1 + len(ours) // 10_000


LAYOUTS = [
    lambda values, first: values[:0],
    lambda values, first: values[7],
    lambda values, first: values[:4096],
    lambda values, first: values[:4500].view(9, 500),
    lambda values, first: values[3:4203],
    lambda values, first: values[:120].view(2, 3, 4, 5).permute(0, 3, 1, 2),
    lambda values, first: values[:24].view(4, 6).T if first else values[:24].view(6, 4),
    lambda values, first: values[:60].view(6, 10)[:, 2:7],
]


@check
def every_rule_is_the_plain_one_in_every_layout(device):
    for (rule, scalars, dtypes), key in zip(rules.SAMPLES, itertools.cycle([0, 2**31 - 99, -5])):
        start = torch.rand(len(LAYOUTS), len(dtypes), 4608, generator=torch.manual_seed(0))
        start[:, :2] -= 0.5
        start[3, min(1, len(dtypes) - 1), :3] = torch.tensor([torch.nan, torch.inf, 0.0])
        results = []
        for kernels, place in (triton_kernels(device), device), (Bf16Kernels(), "cpu"):
            memory = [
                [v.to(place, kind) for v, kind in zip(row, dtypes, strict=True)] for row in start
            ]
            rows = [
                [layout(values, at == 0) for at, values in enumerate(row)]
                for layout, row in zip(LAYOUTS, memory, strict=True)
            ]
            rows.insert(2, [torch.ones(9, device=place) for _ in dtypes])  # not bf16
            kernels.apply(rule, rows, scalars, key)
            results.append([*itertools.chain(*memory), *rows[2]])  # with what lies around them
        assert_nearly_identical(*results)


@check
def the_probes_pass(device):
    from halfstep_cuda import _loss

    triton_kernels(device).check(device)
    _loss.probe(lambda tensor: tensor.to(device))


@check
def training_is_the_same_as_in_plain_torch(device):
    class Plain(EagerBackend):
        name, device_type = "plain", device.type

    class InTriton(Plain):
        def bf16_kernels(self):
            return triton_kernels(self.device)

    for make in (
        functools.partial(optim.AdamW, lr=torch.tensor(1e-2), maximize=True),
        functools.partial(optim.Adam, amsgrad=True, weight_decay=0.3),
        functools.partial(optim.SGD, momentum=0.9, dampening=0.5, weight_decay=0.1),
        functools.partial(optim.SGD, momentum=0.5, nesterov=True),
    ):
        jobs = [
            Job(make, kind(), Dials(shapes=[(50, 64), (7,)]), accumulate=2, max_grad_norm=9.0)
            for kind in (InTriton, Plain)
        ]
        assert_nearly_identical(*([job.run(range(8), spoiled=[2]).state()] for job in jobs))
        assert jobs[0].optimizer.updates == 3


@check
def an_update_tells_autograd_that_the_weights_have_changed(device):
    weight, term = torch.ones(2, 5, dtype=torch.bfloat16, device=device).unbind()
    before = weight._version
    triton_kernels(device).apply(rules.add, [(weight, term)], (), 0)
    assert weight._version > before


@check
def the_loss_is_the_plain_one(device):
    from halfstep_cuda import _loss

    dtypes = torch.float32, torch.bfloat16, torch.float16
    options = [(1.0, None, 0.0), (0.25, None, 0.2), (1.5, 4.0, 0.0), (1.0, 30.0, 0.1)]
    for dtype, settings, classes in itertools.product(dtypes, options, (5, 8192 + 33)):
        plain = (6 * torch.randn(3, classes, generator=torch.manual_seed(0))).to(dtype)
        if not settings[2]:
            plain[1, : classes - 2] = -torch.inf  # as a bias that masks classes gives
        given = torch.tensor([0, classes - 1, 3]), torch.tensor([512.0, 0.3, 0.0])
        ours, labels, shares = (each.to(device, copy=True) for each in (plain, *given))
        untouched = _loss.cross_entropy_rows(ours, labels, None, *settings)
        assert torch.equal(ours.cpu(), plain)
        losses = _loss.cross_entropy_rows(ours, labels, shares, *settings)
        expected = cross_entropy_rows(plain, *given, *settings)
        for found in losses, untouched:
            torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=2e-5)
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(ours.cpu(), plain, rtol=max(step, 1e-4), atol=2e-4)


if __name__ == "__main__":
    for name, function in CHECKS.items():
        print(name, flush=True)
        function(torch.device("cpu"))
