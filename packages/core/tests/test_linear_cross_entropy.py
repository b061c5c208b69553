"""`halfstep.linear_cross_entropy`, against a Linear and torch's loss in fp32."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pretend_gpu import DEVICE, count_waits
from pretend_gpu_runner import on_pretend_gpu
from torch import nn
from torch.nn import functional

import halfstep
from halfstep import linear_cross_entropy


def plain(hidden, weight, target, bias=None, softcap=None, **options):
    logits = functional.linear(hidden, weight, bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(logits.reshape(-1, len(weight)), target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def operands(shape, classes=37, width=8):
    torch.manual_seed(0)
    leaves = [torch.randn(*shape, width), torch.randn(classes, width), torch.randn(classes)]
    return [each.requires_grad_() for each in leaves], torch.randint(classes, shape)


def error(found, exact):
    return ((found.float() - exact).norm() / exact.norm()).item()


@settings(max_examples=80)
@given(
    st.sampled_from([(), (1,), (3, 5), (2, 3, 200), (2600,)]),
    st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "label_smoothing": st.sampled_from([0.0, 0.2]),
            "softcap": st.sampled_from([None, 2]),
            "ignore_index": st.sampled_from([-100, 5]),
        }
    ),
    st.booleans(),
    st.sets(st.sampled_from([0, 1]), max_size=1),
)
def test_the_loss_and_its_gradients_are_torchs(shape, options, has_bias, frozen):
    (hidden, weight, bias), target = operands(shape)
    target.view(-1)[1::3] = options["ignore_index"]
    leaves = [hidden, weight] + [bias] * has_bias
    for at in frozen:
        leaves.pop(at).requires_grad_(False)
    results = []
    for function in linear_cross_entropy, plain:
        loss = function(hidden, weight, target, bias if has_bias else None, **options)
        factor = torch.linspace(0.3, 2, loss.numel()).view_as(loss)
        results.append([loss, *torch.autograd.grad(loss, leaves, factor)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-4)


def test_a_second_backward_gives_the_same_and_evaluation_none():
    (hidden, weight, _), target = operands((9,))
    loss = linear_cross_entropy(hidden, weight, target)
    first, second = (torch.autograd.grad(3 * loss, weight, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    with torch.inference_mode():
        assert linear_cross_entropy(hidden, weight, target.int()) == loss


@pytest.mark.parametrize("tokens", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_without_labels_the_loss_is_torchs_and_the_gradients_are_zero(tokens, reduction):
    (hidden, weight, _), target = operands((tokens,))
    given = hidden, weight, target.fill_(-100)
    loss = linear_cross_entropy(*given, reduction=reduction)
    torch.testing.assert_close(loss, plain(*given, reduction=reduction), equal_nan=True)
    assert not any(each.any() for each in torch.autograd.grad(loss, (hidden, weight)))


@pytest.mark.parametrize(
    ("precision", "weights", "tokens"),
    [
        ("bf16", "fp32", 600),
        ("bf16", "bf16", 600),
        ("bf16", "bf16", 2**17),
        ("fp16", "fp32", 2**15),
    ],
)
def test_16_bits_lose_nothing_to_many_chunks_or_small_gradients(precision, weights, tokens):
    class Head(nn.Linear):
        def forward(self, hidden, target):
            return linear_cross_entropy(hidden, self.weight, target, self.bias)

    (hidden, *_), target = operands((tokens,), classes=2000 if precision == "fp16" else 50)
    head, target = Head(8, int(target.max()) + 1), target % 7
    exact = torch.autograd.grad(plain(hidden, head.weight, target, head.bias), head.parameters())
    rt = halfstep.Runtime("cpu-bf16", precision=precision, weights=weights)
    model, _ = rt.prepare(head, torch.optim.SGD(head.parameters()))
    rt.backward(loss := model(hidden, target))
    rt.unscale_gradients()
    assert loss.dtype is torch.float32
    for parameter, gradient in zip(head.parameters(), exact, strict=True):
        assert error(parameter.grad, gradient) < 0.01
        assert error(parameter.grad[7:], gradient[7:]) < 0.03  # from small probabilities alone


def test_it_never_holds_the_logits():
    (hidden, weight, _), target = operands((8192,), classes=4096)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        linear_cross_entropy(hidden, weight, target).backward()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert torch.tensor(sizes).cumsum(0).max() < 0.125 * 8192 * 4096 * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.tensor([0, 37, 1])}, "label 37 is out of range for a head of 37"),
        ({"target": torch.tensor([0, -1, 1])}, "label -1 is out of range"),
        ({"target": torch.zeros(3)}, "as integers"),
        ({"target": torch.zeros(1, 3, dtype=torch.int64)}, r"target \(\.\.\.\), not"),
        ({"weight": torch.ones(8, 37)}, r"weight \(classes, width\)"),
        ({"bias": torch.ones(1)}, r"bias must be \(37,\)"),
        ({"reduction": "avg"}, "reduction must be"),
        ({"label_smoothing": 2}, "label_smoothing must be"),
        ({"softcap": 0}, "softcap must be"),
    ],
)
def test_bad_input_is_named(change, message):
    (hidden, weight, _), target = operands((3,))
    with pytest.raises((ValueError, TypeError), match=message):
        linear_cross_entropy(**{"hidden": hidden, "weight": weight, "target": target, **change})


@on_pretend_gpu
def test_on_a_device_it_checks_the_labels_without_a_wait():
    leaves, target = operands((2500,))
    exact = torch.autograd.grad(plain(*leaves[:2], target, leaves[2]), leaves)
    hidden, weight, bias, target = (each.to(DEVICE) for each in (*leaves, target))
    with count_waits() as waits:
        loss = linear_cross_entropy(hidden, weight, target, bias)
        found = torch.autograd.grad(loss, (hidden, weight, bias))
    assert waits.blocking == []
    torch.testing.assert_close(found, exact, check_device=False)
    with pytest.raises(RuntimeError, match="A label is out of range"):
        linear_cross_entropy(hidden, weight, target + 1)
