"""A Runtime does not keep alive what the program has finished with."""

import gc
import weakref

import pytest
import torch
from loops import batches, micro_step, mlp, sgd

import halfstep


def trial(rt):
    original = mlp()
    model, optimizer = rt.prepare(original, sgd(original))
    scheduler = rt.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    micro_step(rt, model, optimizer, *batches(4))
    scheduler.step()
    return original


def only_the_last_trial_stays(**options):
    rt = halfstep.Runtime("cpu-bf16", **options)
    weights = [weakref.ref(trial(rt)[0].weight) for _ in range(4)]
    gc.collect()
    assert [each() is not None for each in weights] == [False, False, False, True]


@pytest.mark.parametrize("options", [{}, {"weights": "bf16", "recompute": True}])
def test_a_sweep_holds_only_its_last_trial(options):
    only_the_last_trial_stays(**options)


def test_a_model_whose_original_is_still_held_keeps_its_place_in_checkpoints(tmp_path):
    rt = halfstep.Runtime("cpu-bf16")
    first, second = trial(rt), trial(rt)
    rt.save(tmp_path)
    resumed, models = halfstep.Runtime("cpu-bf16"), (mlp(5), mlp(6))
    resumed.prepare(*models)
    resumed.load(tmp_path)
    for saved, loaded in zip((first, second), models, strict=True):
        torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
