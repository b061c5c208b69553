"""A state machine that writes training loops, and checks halfstep against plain fp32 PyTorch.

Each rule runs a piece of `loop_script` on every rank, and tells `loop_oracle` what the manual
promises for it. Nothing may warn, and only a loop that the manual calls ambiguous may be refused,
before any wrong update. To add a way of drawing batches, list it in `IN_STEP` or `AHEAD` there.

Each seed makes ten runs. For a longer search, set HALFSTEP_LOOP_SEEDS=500 and pass pytest
`--timeout 0`. HALFSTEP_LOOP_FIRST_SEED chooses where the seeds begin, and shrinks a failure.
"""

import functools
import os
import sys
import tempfile
from dataclasses import replace

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from loop_oracle import Oracle
from loop_script import (
    AHEAD,
    IN_STEP,
    LOOKS,
    MISTAKES,
    OPTIMIZERS,
    MicroBatch,
    Setup,
    Share,
    slices_of,
    training_data,
)
from loops import TOLERANCE

MOST_OVERFLOWS = 8
"""Many more in a row would rightly end in a DivergenceError."""


def one_of(*values):
    """A value that is listed twice is twice as likely. Failures shrink toward the first."""
    return st.integers(0, len(values) - 1).map(values.__getitem__)


def coherent(setup):
    """Switch off what has no meaning in this setup, or what no library could get right."""
    if not setup.loader_prepared:
        setup = replace(setup, drawing="plain", transformed=False, second_loader=None)
    if not (setup.loader_prepared and setup.close_window and setup.drawing in IN_STEP):
        # In an open window, such a call looks like one of the body's, which `close_window` repeats.
        setup = replace(setup, scheduled=setup.scheduled and "step")
    if setup.drawing in AHEAD and setup.transformed and setup.second_loader == "endless":
        setup = replace(setup, second_loader="longer")  # It would be the only one in sight.
    if setup.drawing in AHEAD:  # The pass is over before the last slice, so nothing marks that.
        setup = replace(setup, slices=1)
    if setup.optimizer == "fused sgd":  # See `within_limits`.
        setup = replace(setup, starts_frozen=False)
    return setup if setup.second_loader else replace(setup, second_loss=None)


seldom, mostly = one_of(False, False, False, True), one_of(True, True, True, True, False)
accumulates = one_of(1, 2, 2, 3, 4, "manual")
setups = st.builds(
    Setup,
    precision=one_of("fp32", "fp32", "bf16", "fp16"),
    late=st.booleans(),
    optimizer=one_of(*OPTIMIZERS),
    scheduled=one_of(None, "step", "epoch"),
    accumulate=accumulates,
    clip=one_of(None, "max_grad_norm", "every step", "if sync_gradients"),
    max_norm=one_of(0.1, 0.1, 100.0),
    zero_grad_first=st.booleans(),
    set_to_none=one_of(True, False),
    starts_frozen=seldom,
    batches=one_of(3, 5, 1, 2, 4, 7),
    loader_prepared=mostly,
    close_window=mostly,
    collated=one_of(True, False),
    drawing=one_of(*["plain"] * 4, *IN_STEP, *AHEAD),
    slices=one_of(1, 1, 2, 3),
    transformed=seldom,
    second_loader=one_of(None, None, "endless", "zipped", "longer"),
    second_loss=one_of(None, "after", "before"),
).map(coherent)
shares = st.builds(
    Share,
    weight=one_of(None, 0, 1, 3, 3, 5, 100, 7_000, 5_000_000),
    as_tensor=st.booleans(),
    spoiler=one_of(*[None] * 14, "inf", "nan"),
    uses_branch=seldom,
)
micro_batches = st.builds(
    MicroBatch,
    shares=st.tuples(shares) | st.tuples(shares, shares),
    backwards=one_of(1, 1, 1, 2),
    repeats_weight=st.booleans(),
    then=one_of("step", "step", "go on", "go on", "go on", "discard"),
    hints_last=st.booleans(),
    fails_first=one_of(*[False] * 9, True),
)
some_micro_batches = st.lists(micro_batches, min_size=1, max_size=3)


class Refused(Exception):
    """The loop got an error that the manual promises, so this run is over."""


def until_refused(method):
    @functools.wraps(method)
    def guarded(self, *args, **kwargs):
        if not self.refused:
            try:
                method(self, *args, **kwargs)
            except Refused:
                self.refused = True
                self.compare_parameters()

    return guarded


class LoopMachine(RuleBasedStateMachine):
    """`ranks` has `world_size`, `shard`, and a `call` that answers with a list by rank."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks, self.oracle = ranks, None
        self.position = 0  # how many batches the loop's body has had in this epoch
        self.trained_in_epoch = self.has_trained = self.resumed_at_end = self.refused = False
        self.has_stepped = self.has_clipped = self.resumed_midway = False
        self.skipped_in_epoch = self.skipped_last = self.listed = self.known_to_skip = False
        self.allowed_errors = []

    # Hypothesis leaves some rules out of each run, so the start and the end both train.
    @initialize(setup=setups, micros=st.lists(micro_batches, max_size=2))
    @until_refused
    def start(self, setup, micros):
        if self.ranks.shard and "fused" in setup.optimizer:
            setup = replace(setup, optimizer="fused adamw")  # torch can shard no other fused one.
        self.setup, self.accumulate, self.oracle = setup, setup.accumulate, Oracle(setup)
        self.data = list(zip(*training_data(setup.batches), strict=True))
        self.epoch_length = -(-setup.batches // self.ranks.world_size)
        # Transformed batches are told apart by the order of drawing alone.
        two_loaders = setup.second_loader and self.ranks.world_size > 1
        if setup.transformed and (setup.drawing in AHEAD or two_loaders):
            self.allowed_errors += ["cannot tell which", "no optimizer.step() between"]
        self.parameters = self.oracles_parameters()
        self.run("start", setup)
        self.train(micros)

    def teardown(self):
        if self.oracle is None or sys.exc_info()[0]:
            return
        self.train_to_the_end([MicroBatch()])
        self.finish_epoch()
        self.close_window()
        for name in LOOKS:
            self.look(name, ranks=(0, 1))

    @property
    def manual(self):
        return self.accumulate == "manual"

    @property
    def loader_closes(self):
        # A list of which the loop leaves something out closes nothing.
        closes = self.setup.close_window and not (self.listed and self.skipped_in_epoch)
        return self.setup.loader_prepared and closes and not self.manual

    @property
    def on_last_batch(self):
        return self.position == self.epoch_length

    @property
    def between_windows(self):
        return not self.oracle.micro_batches

    @property
    def can_save(self):
        """The first batch that a loop skips would come again, as after a save before a loss."""
        if not self.position or self.setup.drawing in IN_STEP:
            return not self.skipped_last or (self.position and self.known_to_skip)
        # A list that outlives its epoch cannot be saved half way.
        midway = self.setup.drawing != "cached_once" and not self.on_last_batch
        return midway and not self.skipped_last

    @property
    def can_look(self):
        """After a load, an epoch with nothing left has no batch to look at."""
        in_step = self.setup.loader_prepared and self.setup.drawing in IN_STEP
        return in_step and self.has_trained and not self.resumed_at_end

    # The loop

    @rule(micros=some_micro_batches)
    @until_refused
    def train(self, micros):
        for index in range(len(micros)):
            self.train_on_batch(micros[index:] + micros[:index])

    @rule(micros=some_micro_batches)
    @until_refused
    def train_to_the_end(self, micros):
        for index in range(self.epoch_length - self.position):
            turn = index % len(micros)
            self.train_on_batch(micros[turn:] + micros[:turn])

    @rule()
    @until_refused
    def pass_over_batch(self):
        if self.on_last_batch:
            self.next_epoch()
        # If the last batch was drawn ahead, nothing tells that the loop passes over it. Nor is a
        # pass without any step one of training, which could close what a `break` left open.
        tells = self.setup.drawing in IN_STEP and (self.trained_in_epoch or self.between_windows)
        if self.setup.drawing == "cached_once" and not self.position:
            return  # That would look like a shuffled list, or like two steps on one batch.
        if (tells and self.has_trained) or self.position + 1 < self.epoch_length:
            self.position, self.resumed_at_end = self.position + 1, False
            self.skipped_in_epoch = self.skipped_last = True
            if self.resumed_midway and self.setup.second_loader == "endless":
                # The skipped batch may be all that the second loader's resumed epoch has left.
                self.allowed_errors.append("did not train on it")
            self.run("pass_over_batch")

    @precondition(lambda self: self.on_last_batch)
    @rule()
    @until_refused
    def finish_epoch(self):
        self.next_epoch()

    def next_epoch(self):
        # To skip all that was left after a resume looks like a measure.
        measures = ["did not train on it"] * (self.resumed_midway and self.skipped_last)
        counts = self.trained_in_epoch and self.setup.drawing in IN_STEP
        self.run("finish_epoch", counts, may=measures)
        if self.loader_closes and self.oracle.micro_batches:
            self.close_oracles_window()
        self.oracle.end_epoch()
        self.begin_epoch()

    def begin_epoch(self):
        self.position = 0
        self.trained_in_epoch = self.resumed_midway = self.skipped_in_epoch = False
        self.compare_parameters()

    @precondition(lambda self: self.position)
    @rule()
    @until_refused
    def break_off_epoch(self):
        self.run("leave_epoch")
        self.begin_epoch()

    @rule(way=one_of("one batch", "one batch", "no_grad outside", "no_grad inside"))
    @until_refused
    def validate(self, way):
        # Before the first step, a kept iterator looks like the loader that the loop trains on.
        if way != "one batch" or self.setup.loader_prepared or self.has_stepped:
            self.run("validate", way)
        self.compare_parameters()

    @precondition(lambda self: self.can_look)
    @rule()
    @until_refused
    def look_at_a_batch(self):
        self.run("look_at_a_batch")

    # Only its grad mode tells a measure from the pass that resumes.
    @precondition(lambda self: self.can_look and self.setup.drawing == "plain")
    @rule()
    @until_refused
    def measure_on_the_training_loader(self):
        self.run("measure_on_the_training_loader")
        self.compare_parameters()

    @rule()
    @until_refused
    def close_window(self):
        if not self.manual:
            self.run("close_window")
        elif self.oracle.micro_batches:
            self.has_clipped = True
            self.run("manual_step")
        if self.oracle.micro_batches:
            self.close_oracles_window()
        self.compare_parameters()

    @precondition(lambda self: self.between_windows)
    @rule(accumulate=accumulates)
    @until_refused
    def set_accumulate(self, accumulate):
        self.accumulate = accumulate
        self.run("set_accumulate", accumulate)

    @precondition(lambda self: self.between_windows and self.setup.starts_frozen)
    @rule()
    @until_refused
    def unfreeze(self):
        self.oracle.model.trunk.requires_grad_(True)
        self.run("unfreeze")

    @precondition(lambda self: self.can_save)
    @rule(then=one_of(None, None, "look"))
    @until_refused
    def save_and_resume(self, then):
        in_doubt = ["a list of batches"] * (self.setup.drawing in AHEAD and self.skipped_in_epoch)
        in_doubt += ["has kept"] * (self.setup.drawing == "cached_once")
        with tempfile.TemporaryDirectory() as folder:
            self.run("save_and_resume", folder, may=in_doubt)
        self.resumed_at_end |= self.on_last_batch
        self.resumed_midway = bool(self.position)
        self.skipped_in_epoch = False
        if then == "look" and self.can_look:
            self.run("look_at_a_batch")
        self.compare_parameters()

    @precondition(lambda self: self.setup.precision == "fp16" and not self.manual)
    @precondition(lambda self: self.position > 1 and not self.oracle.spoiled)
    @rule(mistake=one_of(*MISTAKES))
    @until_refused
    def make_a_mistake(self, mistake):
        if self.position + 1 < self.epoch_length:
            self.run("make_a_mistake", mistake, may=[MISTAKES[mistake]])
            raise AssertionError(f"{mistake} was not refused.")

    # A look makes a late verdict arrive, so an invariant would hide the faults of lateness.
    @rule(name=one_of(*LOOKS), ranks=one_of((0, 1), (0,), (1,)))
    @until_refused
    def look(self, name, ranks):
        ranks = {rank % self.ranks.world_size for rank in ranks}
        seen = self.run("look", name, ranks)
        promised = self.oracle.looks() | {"accumulate": self.accumulate}
        if name in promised:
            expected = promised[name]
            if name in ("loss", "weight", "lr"):
                precision = self.setup.precision if name == "loss" else "fp32"
                expected = pytest.approx(expected, rel=TOLERANCE[precision])
            for rank in ranks:
                assert seen[rank] == expected, f"{name} is {seen[rank]}, not {expected}."

    # What the manual promises

    def train_on_batch(self, micros):
        """The batch's slices take turns of `micros`."""
        if self.on_last_batch:
            self.next_epoch()
        setup, size = self.setup, self.ranks.world_size
        micros = [self.within_limits(micros[i % len(micros)]) for i in range(setup.slices)]
        indices = range(self.position * size, (self.position + 1) * size)
        batches = [
            slices_of(self.data[index % setup.batches], setup.slices)
            for index in indices
            if index < setup.batches or not setup.loader_prepared
        ]
        first_loss = not self.trained_in_epoch or self.resumed_midway
        self.position, self.trained_in_epoch = self.position + 1, True
        self.has_trained, self.resumed_at_end = True, False
        self.known_to_skip |= self.skipped_last and self.position > 1
        self.resumed_midway = self.skipped_last = False
        # Once the loop has taken several steps on a batch, none is known to be its last.
        first = not self.has_stepped
        ends = [False] * (setup.slices - 1) + [setup.slices <= 1 + first]
        if first and setup.transformed and setup.slices > 1 and self.on_last_batch:
            raise Refused  # as it may be, once its first slice has closed the window
        answers = self.run("train_on_batch", micros)
        self.listed = self.run("has_run_out")[0] if first_loss else self.listed
        self.second_fillers = self.run("second_is_filler")
        add = self.add_manually if self.manual else self.add_counted
        closes = [add(*each) for each in zip(zip(*batches, strict=True), micros, ends, strict=True)]
        if setup.clip == "if sync_gradients" and not self.manual:
            assert answers == [closes] * size, f"sync_gradients was {answers}, not {closes}."
        self.compare_parameters()

    def add_counted(self, batches, micro, ends_batch):
        self.oracle.add(batches, micro, micro.backwards, self.second_fillers)
        self.oracle.last_step = {"status": "accumulating"}
        ends_epoch = self.loader_closes and self.on_last_batch and ends_batch
        closes = ends_epoch or self.oracle.micro_batches == self.accumulate
        self.has_stepped = True
        if closes:
            self.has_clipped = True
            self.close_oracles_window()
        return closes

    def add_manually(self, batches, micro, ends_batch):
        self.oracle.add(batches, micro, 1, self.second_fillers)
        self.has_stepped = True
        if micro.then == "step":
            self.has_clipped = True
            self.close_oracles_window()
        elif micro.then == "discard":
            self.oracle.discard()

    def close_oracles_window(self):
        # A loop that clips only if sync_gradients shows its clip when a step first closes a window.
        clip = self.setup.clip
        self.oracle.close(clipped=self.has_clipped if clip == "if sync_gradients" else bool(clip))

    def within_limits(self, micro):
        changes = {"spoiler": None} if self.oracle.overflows >= MOST_OVERFLOWS else {}
        # torch's fused SGD fails if some parameters have momentum and others have none yet.
        if self.setup.optimizer == "fused sgd":
            changes["uses_branch"] = False
        shares = tuple(replace(share, **changes) for share in micro.shares)
        # In mid-window, or while the ranks reduce, a failed backward costs its window.
        retries = self.between_windows and self.ranks.world_size == self.setup.slices == 1
        retries &= self.setup.set_to_none
        return replace(micro, shares=shares, fails_first=micro.fails_first and retries)

    # Checks

    def run(self, name, *args, may=()):
        """`may` has a part of each error message that the manual allows here."""
        results, errors = zip(*self.ranks.call(name, *args), strict=True)
        if any(errors):
            for error in errors:
                assert any(part in (error or "") for part in (*may, *self.allowed_errors)), errors
            raise Refused
        return list(results)

    def oracles_parameters(self):
        return {name: p.detach().clone() for name, p in self.oracle.model.named_parameters()}

    def compare_parameters(self):
        """Compare how far they moved, since their values would hide a wrong update."""
        first, *others = (
            {name: torch.from_numpy(array) for name, array in arrays.items()}
            for arrays in self.run("parameters")
        )
        if self.ranks.shard:
            first = {name: torch.cat([part[name] for part in (first, *others)]) for name in first}
            others = []
        before, expected = self.parameters, self.oracles_parameters()
        assert all(distance(first, other) == 0 for other in others), "The ranks differ."
        if self.refused and self.setup.slices > 1:
            return  # The slices before the error may have made their updates.
        for name, value in before.items():
            if torch.equal(expected[name], value):
                assert torch.equal(first[name], value), f"{name} should not have moved."
        move, error = distance(expected, before), distance(first, expected)
        allowed = TOLERANCE[self.setup.precision] * move + 1e-6
        assert error < allowed, f"A move of {move:.3g} is off by {error:.3g}."
        # Going on from halfstep's values keeps rounding from adding up over the updates.
        for name, parameter in self.oracle.model.named_parameters():
            parameter.data.copy_(first[name])
        self.parameters = first


def distance(these, those):
    return torch.cat([(these[name] - those[name]).flatten() for name in these]).norm().item()


def check_loops(ranks, seeds):
    # After ten runs, Hypothesis mostly varies earlier ones. New seeds reach three times the setups.
    settings = hypothesis.settings(
        max_examples=10,
        stateful_step_count=16,
        report_multiple_bugs=False,
        # Shrinking takes minutes, so it waits until someone asks for the failing seed.
        phases=["generate", *["shrink"] * ("HALFSTEP_LOOP_FIRST_SEED" in os.environ)],
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    first = int(os.environ.get("HALFSTEP_LOOP_FIRST_SEED", 0))
    for seed in range(first, first + int(os.environ.get("HALFSTEP_LOOP_SEEDS", seeds))):
        machine = hypothesis.seed(seed)(lambda: LoopMachine(ranks))
        run_state_machine_as_test(machine, settings=settings)
