"""A backward that raises, and Ctrl-C inside a step."""

import signal

import pytest
import torch
from checkpoint_helpers import Training, assert_same
from interruptions import backward_fits, check_a_failed_backward
from loop_script import Late
from loops import assert_same_update, batches, micro_step, mlp, plain_updates, prepared

import halfstep


@pytest.mark.parametrize("then", ["continue", "step", "zero_grad and step"])
@pytest.mark.parametrize(("accumulate", "at"), [(1, 1), (3, 0), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "fp16"}, {"skip_nonfinite": False}, {"backend": Late("fp32")}]
)
def test_a_failed_backward_leaves_nothing_in_an_update(accumulate, at, then, options):
    check_a_failed_backward(at, {0}, then, accumulate, **options)


def test_a_backward_that_fails_before_any_gradient_costs_the_window_nothing():
    start, data = mlp(), batches(4, 5, 6)
    rt, model, optimizer = prepared(start, accumulate=2)
    micro_step(rt, model, optimizer, data[0])
    assert not backward_fits(rt, model, data[1], fails=True, after="none")
    optimizer.zero_grad()
    micro_step(rt, model, optimizer, data[2])
    assert_same_update(start, model, plain_updates(start, [data[::2]]))


def test_a_spoiled_window_is_still_skipped_after_a_resume(tmp_path):
    rt, model, optimizer = prepared(mlp(), accumulate=2)
    micro_step(rt, model, optimizer, batches(4)[0])
    backward_fits(rt, model, batches(4)[0], fails=True)
    rt.save(tmp_path)
    rt, model, optimizer = prepared(mlp(), accumulate=2)
    rt.load(tmp_path)
    micro_step(rt, model, optimizer, batches(4)[0])
    assert optimizer.last_step.reason == "a backward failed"


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("options", [{"accumulate": 1}, {"accumulate": 2, "precision": "fp16"}])
def test_a_save_after_ctrl_c_in_a_step_resumes_like_the_unbroken_run(when, options, tmp_path):
    options = {"scaler": {"init_scale": 64}, **options}

    def job(interrupts):
        def press(*_):
            if interrupts and training.optimizer.updates == 1:
                signal.raise_signal(signal.SIGINT)

        training = Training(**options)
        getattr(training.optimizer, f"register_step_{when}_hook")(press)
        return training

    expected, stopped = job(False).train(8).state(), job(True)
    with pytest.raises(KeyboardInterrupt):
        stopped.train(8)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    stopped.tally.state["seen"] += 1
    stopped.rt.save(tmp_path)
    resumed = job(False)
    resumed.rt.load(tmp_path)
    assert_same(resumed.train(8).state() | {"tally": expected["tally"]}, expected)


def test_an_update_that_was_cut_off_cannot_be_saved(tmp_path):
    class Interrupted(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(1)
            raise KeyboardInterrupt

    rt, model, optimizer = prepared(mlp(), make_optimizer=lambda m: Interrupted(m.parameters()))
    with pytest.raises(KeyboardInterrupt):
        micro_step(rt, model, optimizer, batches(4)[0])
    with pytest.raises(halfstep.CheckpointError, match="middle of an update"):
        rt.save(tmp_path)
    assert not list(tmp_path.iterdir())
