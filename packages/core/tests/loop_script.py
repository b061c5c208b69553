"""A user's training script, cut into calls so that a state machine can run it piece by piece."""

import contextlib
import itertools
import warnings
from dataclasses import dataclass

import torch
from interruptions import out_of_memory
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import halfstep
from halfstep.backends import EagerBackend

ROWS = 12
# The cap keeps healthy gradients in fp16's range, so that only a spoiled loss overflows.
SCALER = {"init_scale": 1024, "growth_interval": 2, "max_scale": 4096}

# A large epsilon keeps Adam sensitive to the gradient's size, and not to rounding near zero.
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.01),
    "fused sgd": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, lr=0.02, eps=0.1),
    "fused adamw": lambda p: torch.optim.AdamW(p, lr=0.02, eps=0.1, fused=True),
    "fused adagrad": lambda p: torch.optim.Adagrad(p, lr=0.02, eps=0.1, fused=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, lr=0.005, eps=0.1),
}


class Late(EagerBackend):
    """Takes a GPU's path: tensor weights stay on the device, and verdicts arrive late."""

    name, device_type, asynchronous = "late", "cpu", True


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run."""

    precision: str = "fp32"
    late: bool = False
    optimizer: str = "sgd"
    scheduled: str | None = None  # after each "step" or "epoch"
    accumulate: int | str = 1
    clip: str | None = None
    max_norm: float = 0.1
    zero_grad_first: bool = False
    set_to_none: bool = True
    starts_frozen: bool = False
    batches: int = 1  # in an epoch, over all ranks
    loader_prepared: bool = True
    close_window: bool = True
    collated: bool = True  # or else all batches are views of one tensor
    drawing: str = "plain"
    slices: int = 1
    transformed: bool = False
    second_loader: str | None = None
    second_loss: str | None = None


@dataclass(frozen=True)
class Share:
    """One rank's part in a micro-batch."""

    weight: int | None = None
    as_tensor: bool = False
    spoiler: str | None = None
    uses_branch: bool = False


@dataclass(frozen=True)
class MicroBatch:
    shares: tuple[Share, ...] = (Share(),)
    backwards: int = 1
    repeats_weight: bool = False
    fails_first: bool = False  # and is tried again
    # These two apply under accumulate="manual".
    then: str = "step"
    hints_last: bool = False

    def share(self, rank):
        return self.shares[rank % len(self.shares)]


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.trunk = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.head = nn.Linear(16, 3)
        self.branch = nn.Linear(16, 3)

    def forward(self, x, uses_branch=False):
        hidden = self.trunk(x)
        return self.head(hidden) + self.branch(hidden) if uses_branch else self.head(hidden)


def training_data(batches):
    generator = torch.Generator().manual_seed(1)
    inputs, noise = (torch.randn(batches, ROWS, n, generator=generator) for n in (6, 3))
    return inputs, noise + 1


def other_data(batches):
    """One batch many times, so that the oracle need not follow a second loader's place."""
    generator = torch.Generator().manual_seed(2)
    return tuple(torch.randn(ROWS, n, generator=generator).repeat(batches, 1, 1) for n in (6, 3))


def slices_of(batch, count):
    return [batch] if count == 1 else list(zip(*(t.chunk(count) for t in batch), strict=True))


def loss_of(model, setup, batch, second_batch, uses_branch, second_trains=True):
    def part(x, y, *_):
        return functional.mse_loss(model(x * 1 if setup.transformed else x, uses_branch), y)

    def second():
        return part(*second_batch) if second_trains else part(*second_batch).detach()

    if setup.second_loss == "before":
        return second() + part(*batch)
    return part(*batch) + second() if setup.second_loss else part(*batch)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def endless(loader):
    while True:
        yield from loader


# Ways to draw an epoch's batches. Each takes an iterator, and a list that outlives the epoch.


def plain(batches, cache):
    yield from batches


def under_no_grad(batches, cache):
    while batch := torch.no_grad()(next)(batches, None):
        yield batch


def in_groups(batches, cache):
    while group := list(itertools.islice(batches, 3)):
        yield from group


def one_ahead(batches, cache):
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        yield batch


def cached_each_epoch(batches, cache):
    yield from list(batches)


def cached_once(batches, cache):
    if not cache:
        cache.extend(batches)
    yield from cache


IN_STEP = {way.__name__: way for way in (plain, under_no_grad)}
AHEAD = {way.__name__: way for way in (in_groups, one_ahead, cached_each_epoch, cached_once)}

LOOKS = {
    "updates": lambda script: script.optimizer.updates,
    "status": lambda script: script.optimizer.last_step.status,
    "skipped": lambda script: script.optimizer.step_was_skipped,
    "loss": lambda script: script.optimizer.last_step.loss,
    "weight": lambda script: script.optimizer.last_step.weight,
    "lr": lambda script: script.optimizer.param_groups[0]["lr"],
    "ticks": lambda script: script.scheduler.last_epoch if script.scheduler else 0,
    "scale": lambda script: script.rt.scaler.get_scale(),
    "accumulate": lambda script: script.rt.accumulate,
}


MISTAKES = {
    "torch's clip": "outside rt.backward",
    "the original optimizer": "not what rt.prepare returned",
    "a second weight": "one weight",
}


class Script:
    """One rank's loop. It uses only halfstep's public names, and knows nothing of windows."""

    def __init__(self, setup, shard):
        self.setup, self.shard = setup, shard
        self.epoch = self.position = 0
        self.sets_epoch = False
        self.manual, self.frozen = setup.accumulate == "manual", setup.starts_frozen
        self.just_stepped = True
        self.build(seed=0)

    def build(self, seed):
        setup = self.setup
        self.rt = rt = halfstep.Runtime(
            Late(setup.precision) if setup.late else "cpu-bf16",
            precision=setup.precision,
            accumulate=setup.accumulate,
            max_grad_norm=setup.max_norm if setup.clip == "max_grad_norm" else None,
            scaler=SCALER,
            shard=self.shard,
        )
        model = Net(seed)
        model.trunk.requires_grad_(not setup.starts_frozen)
        optimizer = OPTIMIZERS[setup.optimizer](model.parameters())
        self.model, self.optimizer = rt.prepare(model, optimizer)
        if not self.frozen:
            self.unfreeze()
        self.scheduler = rt.prepare(make_scheduler(self.optimizer)) if setup.scheduled else None
        if setup.loader_prepared:
            options = {} if setup.close_window else {"close_window": False}
            self.loader = self.prepare_loader(training_data(setup.batches), **options)
        if setup.second_loader:
            length = {"zipped": setup.batches, "longer": setup.batches + 5}.get(
                setup.second_loader, 3
            )
            self.second_loader = self.prepare_loader(other_data(length))
            self.second_batches = endless(self.second_loader)
        self.validation = self.prepare_loader(other_data(3))
        self.validation_batches = endless(self.prepare_loader(other_data(3)))
        self.batches, self.cache = None, []

    def prepare_loader(self, tensors, **options):
        if self.setup.collated:
            loader = DataLoader(TensorDataset(*(t.flatten(0, 1) for t in tensors)), ROWS)
        else:
            loader = DataLoader(TensorDataset(*tensors), batch_size=None)
        return self.rt.prepare(loader, **options)

    def pairs(self):
        """The rest of this epoch: each batch, with the second loader's batch or None."""
        setup, rt, self.ran_out = self.setup, self.rt, False
        if setup.loader_prepared:
            self.enter_epoch(self.loader)
            batches = self.loader
        else:
            data = list(zip(*training_data(setup.batches), strict=True))
            starts = range(self.position * rt.world_size, len(data), rt.world_size)
            batches = [data[(start + rt.rank) % len(data)] for start in starts]
        seconds = self.second_batches if setup.second_loader else itertools.repeat(None)
        if setup.second_loader in ("zipped", "longer"):
            self.enter_epoch(self.second_loader)
            seconds = self.second_loader
        for batch, second in zip(batches, seconds, strict=False):
            yield batch, second and (*second, self.second_loader.is_filler)
        self.ran_out = True

    def enter_epoch(self, loader):
        if self.sets_epoch:
            loader.set_epoch(self.epoch)
        assert loader.epoch == self.epoch, f"Epoch {self.epoch} is taken for {loader.epoch}."

    def draw(self):
        if self.batches is None:
            self.batches = (IN_STEP | AHEAD)[self.setup.drawing](self.pairs(), self.cache)
        pair = next(self.batches, None)
        self.position += 1
        return pair

    def pass_over_batch(self):
        assert self.draw(), "The epoch ended early."

    def finish_epoch(self, counts):
        assert self.draw() is None, "The epoch has a batch too many."
        if self.setup.scheduled == "epoch":
            self.scheduler.step()
        self.leave_epoch(counts)

    def leave_epoch(self, counts=False):
        """`counts` says that the loaders must know by themselves that this epoch is over."""
        self.batches, self.epoch, self.position = None, self.epoch + 1, 0
        self.sets_epoch = not counts

    def train_on_batch(self, micro_batches):
        """Return what `rt.sync_gradients` said, each time that the loop asked."""
        batch, second_batch = self.draw()
        self.synced, self.second_batch = [], second_batch
        body = self.manual_body if self.manual else self.counted_body
        for piece, micro in zip(slices_of(batch, self.setup.slices), micro_batches, strict=True):
            body(piece, second_batch, micro)
        return self.synced

    def counted_body(self, batch, second_batch, micro):
        share = micro.share(self.rt.rank)
        weight = self.weight_of(share)
        self.zero_grad(first=True)
        if micro.fails_first:
            self.fail_in_a_backward(self.loss(batch, second_batch, share, share.uses_branch))
        self.rt.backward(self.loss(batch, second_batch, share, share.uses_branch), weight)
        for _ in range(1, micro.backwards):
            loss = self.loss(batch, second_batch, share, uses_branch=False)
            self.rt.backward(loss, weight if micro.repeats_weight else None)
        if self.setup.clip == "if sync_gradients":
            self.synced.append(self.rt.sync_gradients)
            self.step(clips=self.synced[-1])
        else:
            self.step(clips=self.setup.clip == "every step")

    def manual_body(self, batch, second_batch, micro):
        share = micro.share(self.rt.rank)
        if self.just_stepped:
            self.zero_grad(first=True)
        loss = self.loss(batch, second_batch, share, share.uses_branch)
        self.rt.backward(loss, self.weight_of(share), last=micro.hints_last)
        self.just_stepped = False
        if micro.then == "step":
            self.manual_step()
        elif micro.then == "discard":
            self.optimizer.zero_grad(self.setup.set_to_none)

    def manual_step(self):
        self.step(clips=self.setup.clip in ("every step", "if sync_gradients"))

    def step(self, clips):
        if clips:
            self.rt.clip_grad_norm_(self.model.parameters(), self.setup.max_norm)
        self.optimizer.step()
        if self.setup.scheduled == "step":
            self.scheduler.step()
        self.zero_grad(first=False)
        self.just_stepped = True

    def zero_grad(self, first):
        if first == self.setup.zero_grad_first:
            self.optimizer.zero_grad(self.setup.set_to_none)

    def loss(self, batch, second_batch, share, uses_branch):
        loss = loss_of(self.model, self.setup, batch, second_batch, uses_branch)
        if share.spoiler == "inf":  # an overflow in the backward alone
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss * torch.nan if share.spoiler == "nan" else loss

    def weight_of(self, share):
        wraps = share.as_tensor and share.weight is not None
        return torch.tensor(share.weight) if wraps else share.weight

    def validate(self, way):
        batches = [next(self.validation_batches)] if way == "one batch" else self.validation
        with torch.set_grad_enabled(way != "no_grad outside"):
            for x, _ in batches:
                with torch.no_grad():
                    self.model(x * 1 if self.setup.transformed else x)

    def look_at_a_batch(self):
        next(iter(self.loader))

    def measure_on_the_training_loader(self):
        with torch.no_grad():
            outputs = [self.model(x * 1 if self.setup.transformed else x) for x, _ in self.loader]
        assert len(outputs) == len(self.loader), "The measure missed some batches."

    def fail_in_a_backward(self, loss):
        hook = self.model.head.weight.register_post_accumulate_grad_hook(out_of_memory)
        with hook, contextlib.suppress(torch.OutOfMemoryError):
            self.rt.backward(loss)

    def make_a_mistake(self, mistake):
        loss = self.loss(*self.draw(), Share(), uses_branch=False)
        self.zero_grad(first=True)
        self.rt.backward(loss, weight=3, retain_graph=True)
        if mistake == "a second weight":
            self.rt.backward(loss, weight=4)
        elif mistake == "the original optimizer":
            self.optimizer.optimizer.step()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.rt.close_window()

    def has_run_out(self):
        return self.ran_out

    def second_is_filler(self):
        return self.second_batch is not None and self.second_batch[2]

    def close_window(self):
        self.rt.close_window()

    def set_accumulate(self, accumulate):
        self.rt.accumulate, self.manual = accumulate, accumulate == "manual"

    def unfreeze(self):
        self.model.trunk.requires_grad_(True)
        self.frozen = False

    def save_and_resume(self, folder):
        self.rt.save(folder)
        self.rt.close()
        self.build(seed=1)
        self.rt.load(folder)

    def look(self, name, ranks):
        return LOOKS[name](self) if self.rt.rank in ranks else None

    def parameters(self):
        """This rank's part of them. Unlike a look, this does not make a late verdict arrive."""
        return {
            name: (p.to_local() if self.shard else p).detach().numpy().copy()
            for name, p in self.model.named_parameters()
        }


class Rank:
    """Runs calls on a script, and returns each result with the text of halfstep's error."""

    def __init__(self, shard=False):
        self.shard = shard

    def call(self, name, *args):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
            try:
                if name == "start":
                    self.script = Script(*args, self.shard)
                    return None, None
                return getattr(self.script, name)(*args), None
            except (halfstep.HalfstepError, ValueError) as error:
                return None, str(error)
