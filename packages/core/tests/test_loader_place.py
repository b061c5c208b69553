"""Which passes move a loader's place, as whole programs with checkpoints show it."""

import itertools
import tempfile

import pytest
import resumed_loops as loops
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import batches, loss_of, mlp, prepared, sgd, weights
from resumed_loops import Program, check_program
from torch.utils.data import DataLoader

import halfstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "run",
    [
        loops.look_first,
        loops.look_at_both_and_keep_the_iterators,
        loops.measure_first,
        loops.measure_inside,
        loops.measure_before_each_step,
        loops.look_inside_and_keep_the_iterator,
        loops.measure_after_each_epoch,
        loops.passing_over,
        loops.one_ahead,
        loops.listed_each_epoch,
        loops.saving_first,
        loops.statistics_first,
        loops.as_many_as_it_has,
    ],
)
def test_a_program_goes_on_from_each_of_its_checkpoints(run, tmp_path):
    check_program(run, tmp_path)


@pytest.mark.parametrize("sizes", [(3, 3), (3, 5), (4, 2), (5, 3)])
@pytest.mark.parametrize("run", [loops.zipped, loops.zip_in_a_variable])
def test_zipped_loaders_end_their_epochs_together(run, sizes, tmp_path):
    assert check_program(run, tmp_path, sizes=sizes).second.epoch == loops.EPOCHS


@pytest.mark.parametrize("run", [loops.second_loader_runs_on, loops.second_loader_starts_anew])
def test_a_second_loader_goes_on_or_starts_anew_as_it_would_have(run, tmp_path):
    check_program(run, tmp_path, sizes=(3, 5))


@pytest.mark.parametrize("kind", ["generator", "lazy", "counting", "set_epoch", "in place"])
@pytest.mark.parametrize("run", [loops.look_first, loops.measure_inside, loops.zipped])
def test_the_samplers_own_state_keeps_its_place_too(run, kind, tmp_path):
    check_program(run, tmp_path, slice(4, 8), kind=kind, sizes=(3, 5))


def test_an_inner_pass_does_not_take_the_outer_ones_persistent_workers(tmp_path):
    whole = check_program(loops.measure_inside, tmp_path, slice(5, 6), kind="persistent")
    assert len(whole.seen) == loops.EPOCHS * 4


def resumed_after(steps, folder, size=5):
    job = Program(0, sizes=(size, 1))
    for x in itertools.islice(loops.endless(job.loader), steps):
        job.train(x)
        job.rt.save(folder, keep=1)
    job = Program(0, sizes=(size, 1))
    job.rt.load(folder)
    return job


def test_a_look_at_the_start_of_every_epoch_is_not_undone(tmp_path):
    def run(job):
        for _ in job.epochs():
            next(iter(job.loader))
            for x in job.loader:
                job.train(x)

    check_program(run, tmp_path, slice(1, None), sizes=(6, 1))


def test_a_break_after_a_validation_leaves_the_epoch_to_go_on(tmp_path):
    job = Program(0, sizes=(5, 2))
    for x in itertools.islice(job.loader, 2):
        job.train(x)
        job.measure(job.second)
    job.rt.load(job.rt.save(tmp_path))
    rest = [job.train(x) for x in job.loader]
    assert (len(rest), len(set(job.seen))) == (3, 5)


@pytest.mark.parametrize("steps", [2, 4, 7])
def test_a_resumed_pass_cannot_be_kept_and_repeated(steps, tmp_path):
    job = resumed_after(steps, tmp_path)
    with pytest.raises(halfstep.HalfstepError, match=r"itertools\.cycle"):
        for x in itertools.islice(itertools.cycle(each for each in job.loader), 9):
            job.train(x)
    assert len(job.seen) == -steps % 5


def test_a_save_in_the_middle_of_kept_batches_is_refused_before_it_writes(tmp_path):
    job = Program(0)
    for step, x in enumerate(itertools.islice(itertools.cycle(job.loader), 6)):
        job.train(x)
        if step in (3, 4):
            with pytest.raises(halfstep.CheckpointError, match=r"itertools\.cycle"):
                job.rt.save(tmp_path / "refused")
        else:
            job.rt.save(tmp_path / "written")
    assert [each.name for each in tmp_path.iterdir()] == ["written"]


@pytest.mark.parametrize(("order", "transform"), [([2, 0, 1], False), ([0, 1, 2], True)])
def test_a_save_that_cannot_tell_what_is_left_of_a_list_is_refused(order, transform, tmp_path):
    job = Program(0)
    job.rt.accumulate, kept = 1, list(job.loader)
    for at in order:
        job.train(kept[at] * 1 if transform else kept[at])
        if at == order[1]:
            with pytest.raises(halfstep.CheckpointError, match="The loop"):
                job.rt.save(tmp_path)
    assert job.rt.save(tmp_path).exists()


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_measure_that_got_only_the_rest_of_the_epoch_is_refused_and_leaves_it(
    evaluates, tmp_path
):
    job = resumed_after(3, tmp_path)
    with pytest.raises(halfstep.HalfstepError, match="did not train on it"):
        for x in job.loader:
            torch.no_grad()(job.model if evaluates else torch.sum)(x)
    assert job.optimizer.updates == 1
    assert len([job.train(x) for x in job.loader]) == 2


def test_a_checkpoint_that_took_a_batch_for_skipped_is_reported_if_it_trains(tmp_path):
    job = Program(0)
    with pytest.raises(halfstep.HalfstepError, match="end of the loop's body"):
        for x in job.loader:
            job.rt.save(tmp_path)
            job.train(x)


def test_a_batch_that_a_break_left_untrained_comes_again(tmp_path):
    job = Program(0, sizes=(5, 1))
    for x in job.loader:
        if len(job.seen) == 2:
            break
        job.train(x)
    job.rt.load(job.rt.save(tmp_path))
    assert len([job.train(x) for x in job.loader]) == 3
    assert len(set(job.seen)) == 5


@pytest.mark.parametrize("looks", [False, True])
def test_the_epoch_after_a_last_batch_does_not_depend_on_a_look_or_a_read(looks, tmp_path):
    whole = Program(0)
    whole.folder = tmp_path
    loops.look_first(whole)
    job = Program(7)
    job.rt.load(whole.saved[2][0])
    if looks:
        next(iter(job.loader))
    for x in job.loader:
        job.train(x)
    assert (job.loader.epoch, job.optimizer.updates) == (1, 2)


def test_a_look_at_an_epoch_with_nothing_left_says_why_it_fails(tmp_path):
    with pytest.raises(StopIteration, match=r"before rt\.load"):
        next(iter(resumed_after(5, tmp_path).loader))


def test_a_pass_that_is_drawn_ahead_to_its_end_is_an_epoch():
    job = Program(0, sizes=(9, 2))
    drawn = zip(job.loader, loops.endless(job.second), strict=False)
    while group := list(itertools.islice(drawn, 5)):
        for x, other in group:
            job.train(x, job.model(other))
    assert job.second.epoch == 4


def test_is_last_is_about_the_outer_pass_again_after_an_inner_one():
    job, flags = Program(0), []
    assert not (job.loader.is_last or job.loader.is_filler)
    for x in job.loader:
        job.train(x)
        job.measure(job.loader)
        flags.append((job.loader.is_last, job.loader.is_filler))
    assert flags == [(False, False), (False, False), (True, False)]


@settings(max_examples=6)
@given(st.integers(3, 6), st.integers(1, 4), st.booleans(), st.data())
def test_skips_weights_and_a_tick_for_each_epoch_resume_bit_for_bit(size, count, to_none, data):
    empty = data.draw(st.integers(1, size - 2))

    def run(folder, checkpoint=None):
        rt, model, optimizer = prepared(
            mlp(), "fp16", lambda m: sgd(m, momentum=0.9), accumulate=count
        )
        rt.seed(0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scheduler, loader = rt.prepare(scheduler, DataLoader(batches(*[4] * size), None, True))
        start, saved = rt.load(checkpoint)["next"] if checkpoint else 0, []
        for _ in range(loader.epoch, 2):
            for at, batch in enumerate(loader, start):
                optimizer.zero_grad(to_none)
                if 0 < at < size - 1:
                    rt.backward(loss_of(model, batch), torch.tensor((at != empty) * (at + 99)))
                    optimizer.step()
                saved += [] if checkpoint else [rt.save(folder, extra={"next": at + 1})]
            start = 0
            scheduler.step()
        return weights(model), saved

    with tempfile.TemporaryDirectory() as folder:
        expected, saved = run(folder)
        for checkpoint in saved:
            assert torch.equal(run(folder, checkpoint)[0], expected), checkpoint


def test_a_batch_that_a_broken_off_epoch_left_does_not_hold_the_next_one_back():
    rt, model, optimizer = prepared(mlp())
    loader = rt.prepare(DataLoader(batches(1, 1, 1, 1), batch_size=None))
    for index, batch in enumerate(loader):
        if index == 3:
            break
        if index != 1:
            rt.backward(loss_of(model, batch))
            optimizer.step()
    loader.set_epoch(1)
    for _ in loader:  # This loop has skipped before, so the batch in hand counts as skipped.
        assert loader.state_dict()["pass"]["position"] == 1
        break
