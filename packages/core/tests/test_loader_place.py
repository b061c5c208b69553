"""Which passes move a loader's place, as whole programs with checkpoints show it."""

import itertools

import pytest
import resumed_loops as loops
import torch
from resumed_loops import Program, check_program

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
        loops.as_many_as_it_has,
    ],
)
def test_a_program_goes_on_from_each_of_its_checkpoints(run, tmp_path):
    check_program(run, tmp_path)


@pytest.mark.filterwarnings("ignore:A second loader ran out")
@pytest.mark.parametrize("sizes", [(3, 3), (3, 5), (4, 2)])
@pytest.mark.parametrize("run", [loops.zipped, loops.zip_in_a_variable])
def test_zipped_loaders_end_their_epochs_together(run, sizes, tmp_path):
    assert check_program(run, tmp_path, sizes=sizes).second.epoch == loops.EPOCHS


@pytest.mark.parametrize("run", [loops.second_loader_runs_on, loops.second_loader_starts_anew])
def test_a_second_loader_goes_on_or_starts_anew_as_it_would_have(run, tmp_path):
    check_program(run, tmp_path, sizes=(3, 5))


@pytest.mark.parametrize("kind", ["generator", "lazy", "counting", "set_epoch"])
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


@pytest.mark.parametrize("steps", [2, 5, 7])
def test_itertools_cycle_draws_a_warning(steps, tmp_path):
    job = resumed_after(steps, tmp_path)
    with pytest.warns(UserWarning, match="itertools.cycle"):
        next(itertools.cycle(job.loader), None)


def test_a_measure_that_gets_only_the_rest_of_the_epoch_says_so_and_leaves_it(tmp_path):
    job = resumed_after(3, tmp_path)
    with pytest.warns(UserWarning, match="will come again"):
        for x in job.loader:
            torch.no_grad()(job.model)(x)
    assert job.optimizer.updates == 1
    assert len([job.train(x) for x in job.loader]) == 2


def test_a_rest_that_goes_by_without_training_draws_a_warning(tmp_path):
    job = resumed_after(2, tmp_path)
    with pytest.warns(UserWarning, match="is over"):
        assert len(list(job.loader)) == 3
    assert job.loader.epoch == 1


def test_a_look_at_an_epoch_with_nothing_left_says_why_it_fails(tmp_path):
    with pytest.raises(StopIteration, match=r"before rt\.load"):
        next(iter(resumed_after(5, tmp_path).loader))


def test_batches_that_were_drawn_ahead_are_reported_as_left_out(tmp_path, caplog):
    job = Program(0)
    job.train(list(job.loader)[1])
    job.rt.load(job.rt.save(tmp_path))
    assert "drawn ahead or kept" in caplog.text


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
