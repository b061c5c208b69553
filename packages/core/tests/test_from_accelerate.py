"""Accelerate's names get an error that says what to write here."""

import inspect
import re

import pytest

import halfstep
from halfstep._runtime import accelerate as advice
from halfstep.backends import _registry


@pytest.mark.parametrize("backend", ["cpu-bf16", "auto", None, "instance"])
def test_all_of_its_keywords_in_a_call_are_answered_at_once(backend, monkeypatch):
    monkeypatch.delenv("HALFSTEP_BACKEND", raising=False)
    backend = halfstep.get_backend("cpu-bf16") if backend == "instance" else backend
    with pytest.raises(TypeError, match="precision='bf16'") as caught:
        halfstep.Runtime(backend, mixed_precision="bf16", gradient_accumulation_steps=4)
    assert "accumulate=n" in str(caught.value)


def test_every_keyword_of_the_real_accelerator_is_answered():
    accelerator = pytest.importorskip("accelerate").Accelerator
    for keyword in inspect.signature(accelerator).parameters:
        with pytest.raises(TypeError, match=f"{keyword}= is Accelerate's"):
            halfstep.Runtime("cpu-bf16", **{keyword: None})
    assert {name for name in advice._MEMBERS if not hasattr(accelerator, name)} <= {
        *("state", "gradient_state", "native_amp", "trackers")  # set on the instance
    }


def test_a_backend_may_have_an_option_of_the_same_name(monkeypatch):
    class Own(type(halfstep.get_backend("cpu-bf16"))):
        def __init__(self, precision=None, cpu=0):
            super().__init__(precision=precision)
            self.cpu = cpu

    monkeypatch.setattr(_registry, "_load", lambda name: Own)
    assert halfstep.Runtime("own", cpu=3).backend.cpu == 3


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("is_main_process", "rt.is_main"), ("save_state", "rt.save"), ("no_sync", "accumulate=n")],
)
def test_a_member_names_ours_and_stays_free_for_the_user(theirs, ours):
    rt = halfstep.Runtime("cpu-bf16")
    with pytest.raises(AttributeError, match=ours):
        getattr(rt, theirs)
    assert not hasattr(rt, theirs)
    setattr(rt, theirs, 1)
    assert getattr(rt, theirs) == 1


def test_the_advice_names_only_what_exists():
    rt, text = halfstep.Runtime("cpu-bf16"), str([advice._KEYWORDS, advice._MEMBERS])
    assert [name for name in re.findall(r"\brt\.(\w+)", text) if not hasattr(rt, name)] == []
    assert [name for name in advice._MEMBERS if hasattr(rt, name)] == []


def test_other_attribute_errors_are_left_as_they_are():
    class Own(halfstep.Runtime):
        broken = property(lambda self: self.backend.absent)

    with pytest.raises(AttributeError, match="'Own' object has no attribute 'other'"):
        _ = Own("cpu-bf16").other
    with pytest.raises(AttributeError, match="absent"):
        _ = Own("cpu-bf16").broken


@pytest.mark.parametrize(("typed", "meant"), [("cpu", "cpu-bf16"), ("cdua", "cuda")])
def test_a_backend_that_has_the_typed_word_is_suggested_first(typed, meant):
    with pytest.raises(halfstep.BackendNotFoundError, match=f"Did you mean '{meant}'"):
        halfstep.Runtime(typed)
