"""The whole of a job's state: what is saved, whether it fits, and the order of restoring it."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._checkpoint import generators, models, optimizers, settings
from halfstep._checkpoint.archive import Archive, Snapshot
from halfstep._checkpoint.files import damaged
from halfstep._checkpoint.frozen import ModelKey
from halfstep._checkpoint.placement import place_like, read_like
from halfstep._checkpoint.tensor_files import Stored
from halfstep._checkpoint.undo import Undo
from halfstep._checkpoint.values import require_list, resolve
from halfstep._job import Job
from halfstep._loop import saving as loop_saving
from halfstep._shards import is_sharded
from halfstep._step import saving as engine_saving
from halfstep._text import some
from halfstep._tree import map_tensors


def capture(
    job: Job, at_first: Mapping[Any, Any], extra: Any, left_out: Mapping[ModelKey, Any]
) -> Snapshot:
    """`at_first` has the settings of each model and optimizer as it was prepared."""
    with generators.preserved() as random:  # someone's state_dict may draw
        shared, local = _shared(job, left_out), _local(job, at_first, random, extra)
        return Snapshot(job.backend.collectives.rank, shared, local)


def _shared(job: Job, left_out: Mapping[ModelKey, Any]) -> dict[str, Any]:
    backend, names = job.backend, parameter_names(job)
    shared: dict[str, Any] = {
        "backend": backend.name,
        "precision": str(backend.precision),
        "tensor_parallel": job.loop.engine.layout.tensor,
        "models": [
            {k: v for k, v in models.capture(model).items() if (index, k) not in left_out}
            for index, model in enumerate(job.models)
        ],
        "optimizers": [optimizers.capture(each, names) for each in job.optimizers],
        "scaler": job.loop.engine.scaler.state_dict(),
    }
    if averages := job.loop.engine.averages:
        shared["averages"] = [each.by_name() for each in averages]
    if left_out:
        shared["left_out"] = [[*place, record] for place, record in left_out.items()]
    return shared


def _local(
    job: Job, at_first: Mapping[Any, Any], random: dict[str, Any], extra: Any
) -> dict[str, Any]:
    switches = {
        label: settings.capture(owner, at_first.get(owner, {}))
        for label, owner in _owners(job).items()
    }
    return {
        "buffers": [models.capture_buffers(model) for model in job.models],
        "schedulers": [
            {
                "type": type(each.scheduler).__name__,
                "state": _without_code(each.state_dict()),
                "ticked_at": each._keeper.ticked_at,
                "held_call": each._keeper.held_call,
            }
            for each in job.schedulers
        ],
        "loaders": [loader.state_dict() for loader in job.loaders],
        "engine": engine_saving.capture(job.loop.engine),
        "loop": loop_saving.capture(job.loop) | {"settings": switches},
        "registered": {name: _state_of(each) for name, each in job.registered.items()},
        "random": random,
        "device": job.backend.state_dict(),
        "extra": extra,
    }


def describe(job: Job) -> dict[str, Any]:
    """The job in a few words, for the manifest."""

    def listed(items: Any) -> str:
        return some(items) or "none"

    windows = job.loop.engine.windows
    counts = [w.ended.micro_batches + w.current.micro_batches * job.loop.manual for w in windows]
    return {
        "step": max((window.updates for window in windows), default=0),
        "backend": job.backend.name,
        "precision": str(job.backend.precision),
        "models": listed(
            f"{type(model).__name__} ({sum(map(Tensor.numel, model.parameters())):,} parameters)"
            for model in job.models
        ),
        "optimizers": listed(type(each).__name__ for each in job.optimizers),
        "open windows": listed(f"{count} of {job.loop.accumulate}" for count in counts if count),
        "schedulers": listed(type(each.scheduler).__name__ for each in job.schedulers),
        "loaders": len(job.loaders),
        "registered": listed(name[:100] for name in job.registered),
        "torch": str(torch.__version__),
    }


class _SavedStreams:
    """The ranks' own states, by the stream of data that they read."""

    def __init__(self, job: Job, archive: Archive) -> None:
        self._archive, self._peers = archive, archive.shared()["tensor_parallel"]
        if type(self._peers) is not int or self._peers < 1 or archive.world_size % self._peers:
            raise damaged(archive.folder, "its tensor parallelism does not divide its world size")
        self.count = archive.world_size // self._peers
        alike = self._peers == job.loop.engine.layout.tensor
        self._peer = job.backend.collectives.rank % self._peers if alike else 0

    def local(self, stream: int) -> dict[str, Any]:
        return self._archive.local(stream * self._peers + self._peer)


class _SavedEngine:
    def __init__(self, saved: _SavedStreams) -> None:
        self._saved, self.streams = saved, saved.count

    def state(self, stream: int) -> Any:
        return self._saved.local(stream)["engine"]

    def read(self, value: Any, device: Any = "cpu") -> Any:
        return resolve(value, lambda stored, _: stored.read().to(device))

    def place(self, gradient: Any, parameter: Tensor) -> Tensor:
        if isinstance(gradient, Stored):
            return read_like(gradient, parameter, parameter.device).to(parameter.dtype)
        placed = gradient if is_sharded(gradient) else place_like(gradient, parameter)
        return placed.to(parameter.dtype)


class Restoration:
    """One checkpoint on its way into one rank's job. `notes` lists what does not carry over."""

    def __init__(self, job: Job, archive: Archive) -> None:
        self.job, self.archive = job, archive
        self.shared, self._saved = archive.shared(), _SavedStreams(job, archive)
        self._streams = job.loop.engine.streams
        self._same_streams = self._saved.count == self._streams.world_size
        self.local = self._saved.local(self._streams.rank if self._same_streams else 0)
        self.notes: list[str] = []

    @functools.cached_property
    def left_out(self) -> dict[ModelKey, Any]:
        """The records of the frozen parameters that it lacks, in the models that are prepared."""
        indices = range(len(self.job.models))
        return {
            (at, key): each for at in indices for key, each in self.archive.left_out(at).items()
        }

    def repeat_changes(self, undo: Undo) -> None:
        """Do what the saved run did to its models and optimizers after it had prepared them."""
        names = parameter_names(self.job)
        for _, owner, saved in self._settings():
            settings.restore(owner, saved, undo)
        for each, saved in zip(self.job.optimizers, self.shared["optimizers"], strict=False):
            optimizers.add_saved_groups(each, saved, names, undo)

    def unrestored_settings(self) -> list[str]:
        """After `apply`, how this job is still set otherwise than the saved run was."""
        found = [
            f"{label}'s {difference}"
            for label, owner, saved in self._settings()
            for difference in settings.differences(owner, saved)
        ]
        saved, here = self.local["loop"], self.job.loop.accumulate
        if self.job.optimizers and saved["accumulate"] not in (saved["first_accumulate"], here):
            found.append(f"rt.accumulate is {saved['accumulate']} there and {here} here")
        return found

    def check(self) -> None:
        """Raise ValueError if the checkpoint does not fit. Changes nothing."""
        job, shared, local = self.job, self.shared, self.local
        if shared["models"] and not job.models:
            raise ValueError("It holds a model, and none is prepared. Call rt.prepare first.")
        for index, model, saved in self._pair("model", job.models, shared["models"]):
            whole = saved | local["buffers"][index]
            left_out = [key for at, key in self.left_out if at == index]
            label = f"Model {index} ({type(model).__name__})"
            self.notes += models.check(model, whole, label, left_out)
        for label, owner, saved in self._settings():
            if saved["changed"].get("training") is False and getattr(owner, "training", False):
                self.notes.append(f"{label} was in eval mode, and stays in train mode here")
        names = parameter_names(job)
        for index, each, saved in self._pair("optimizer", job.optimizers, shared["optimizers"]):
            optimizers.check(each, saved, names, f"Optimizer {index}")
        averages = job.loop.engine.averages, shared["averages"]
        for index, means, saved in self._pair("average", *averages):
            shapes = {key: p.shape for key, p in means.model.named_parameters()}
            if misfits := [key for key in saved if saved[key].shape != shapes.get(key)]:
                raise ValueError(f"Average {index} is of another model: {some(misfits)}.")
        for index, each, saved in self._pair("scheduler", job.schedulers, local["schedulers"]):
            if saved["type"] != (kind := type(each.scheduler).__name__):
                raise ValueError(f"Scheduler {index} is {saved['type']} there and {kind} here.")
            if (stepper := each._keeper.stepper) is not None:
                window = local["engine"]["windows"][job.loop.steppers.index(stepper)]
                if window["updates"] == saved["ticked_at"] + 1:
                    self.notes.append(f"scheduler {index} has not yet stepped for the last update")
        if local["loop"]["batches_held"]:
            self.notes.append("the release that saved it left out batches that were drawn ahead")
        if len(job.loaders) > (count := len(local["loaders"])):
            self.notes.append(f"it has no state for loader {count} or later, which start afresh")
        for index, loader, saved in self._pair("loader", job.loaders[:count], local["loaders"]):
            self.notes += [f"loader {index}: {n}" for n in loader.check_state(resolve(saved))]
        for name, each in job.registered.items():
            if name not in local["registered"]:
                raise ValueError(
                    f"It has nothing registered as {name!r}. Register that after load."
                )
            if isinstance(each, nn.Module):
                self.notes += models.check(each, local["registered"][name], f"{name!r}")
        if unknown := [repr(name) for name in local["registered"] if name not in job.registered]:
            self.notes += _passed_over(unknown, "registered")

    def apply(self, undo: Undo, seeded_like_main: bool) -> Any:
        """Change the live objects, each after its way back is on `undo`. Returns `extra`."""
        job, shared, local = self.job, self.shared, self.local
        undo.by(generators.restore, generators.capture())
        undo.by(job.backend.load_state_dict, job.backend.state_dict())
        # The user's own code is the likeliest to fail, and costs the least to take back.
        for name, each in job.registered.items():
            try:
                self._restore_object(each, local["registered"][name], undo)
            except Exception as error:
                raise ValueError(f"{name!r} refused its state: {error!r}") from error
        for index, model in enumerate(job.models):
            models.restore(model, shared["models"][index] | local["buffers"][index], undo)
        for each, saved in zip(job.optimizers, shared["optimizers"], strict=False):
            optimizers.restore(each, saved, undo)
        for means, saved in zip(job.loop.engine.averages, shared["averages"], strict=False):
            undo.by(means.load(saved, lambda mean, p: read_like(mean, p, p.device)))
        self._restore_step(undo)
        for scheduler, saved in zip(job.schedulers, local["schedulers"], strict=False):
            self._restore_object(scheduler, saved["state"], undo)
            undo.by(scheduler._keeper.resume(saved["ticked_at"], resolve(saved["held_call"])))
        for loader, saved in zip(job.loaders, local["loaders"], strict=False):
            undo.by(loader._way_back())
            loader.load_state_dict(resolve(saved))
        extra = resolve(
            self.archive.local(0)["extra"] if local["extra"] is None else local["extra"]
        )
        job.backend.flush()  # or the copies would become part of the first step's graph
        self._restore_generators(seeded_like_main)
        return {} if extra is None else extra

    def _pair(self, kind: str, live: list[Any], saved: list[Any]) -> list[tuple[int, Any, Any]]:
        if len(live) > len(require_list(saved)):
            raise ValueError(
                f"It has no state for {kind} {len(saved)}. To start that afresh, prepare it after "
                "the load."
            )
        if unknown := [f"{kind} {index}" for index in range(len(live), len(saved))]:
            self.notes += _passed_over(unknown, "prepared")
        return [(index, each, saved[index]) for index, each in enumerate(live)]

    def _settings(self) -> Iterator[tuple[str, settings.Owner, Any]]:
        """Nothing for a job that does not train."""
        saved = self.local["loop"]["settings"] if self.job.optimizers else {}
        for label, owner in _owners(self.job).items():
            if label in saved:
                yield label, owner, saved[label]

    def _restore_object(self, target: Any, saved: Any, undo: Undo) -> None:
        if isinstance(target, nn.Module):
            models.restore(target, saved, undo)
            return
        if isinstance(target, torch.Generator):
            undo.by(target.set_state, target.get_state())
            target.set_state(resolve(saved))
            return
        live = target.state_dict()
        undo.by(target.load_state_dict, copy.deepcopy(map_tensors(Tensor.detach, live)))
        read: Callable[..., Tensor] = functools.partial(read_like, device=self.job.backend.device)
        target.load_state_dict(resolve(saved, read, live))

    def _restore_step(self, undo: Undo) -> None:
        loop, engine = self.job.loop, _SavedEngine(self._saved)
        scaler, saved = loop.engine.scaler, self.shared["scaler"]
        if saved and scaler.is_enabled():
            self._restore_object(scaler, saved, undo)
        elif saved:
            self.notes.append("its loss scale is dropped, as this precision needs none")
        elif scaler.is_enabled():
            self.notes.append("it has no loss scale, so that starts afresh")
        undo.by(loop_saving.way_back(loop))
        self.notes += loop_saving.restore(loop, self.local["loop"], engine)

    def _restore_generators(self, seeded_like_main: bool) -> None:
        backend, source = self.job.backend, self._streams.rank
        there = self.shared["backend"], self.shared["precision"]
        here = backend.name, str(backend.precision)
        # fp8 scales mean nothing at another precision, and only the backend knows its own keys.
        same_device = there == here or (there[0] == here[0] and "fp8" not in (there[1], here[1]))
        if there != here:
            note = f"it was saved on {' at '.join(there)}, and resumes on {' at '.join(here)}"
            lost = [] if same_device else self.local["device"].keys()
            self.notes.append(note + f", without the device's {some(lost)}" * bool(lost))
        if not self._same_streams:
            counts = self._saved.count, self._streams.world_size
            plain = counts == (self.archive.world_size, backend.collectives.world_size)
            self.notes.append(
                f"the {'' if plain else 'data '}world size was {counts[0]} and is {counts[1]}, so "
                "random numbers will differ, and buffers, registered state and extra are rank 0's"
            )
            # Ranks that were seeded alike stay alike, and others must not become so.
            if seeded_like_main:
                source = 0
            elif source >= self._saved.count:
                return
        saved = self._saved.local(source)
        if same_device:
            backend.load_state_dict(resolve(saved["device"]))
        generators.restore(resolve(saved["random"]))  # last: some devices reseed the CPU too


def _owners(job: Job) -> dict[str, settings.Owner]:
    """The models, and the optimizers that have parameters of their own."""
    in_models = {parameter for model in job.models for parameter in model.parameters()}
    return {f"model {index}": model for index, model in enumerate(job.models)} | {
        f"optimizer {index}": window.optimizer
        for index, window in enumerate(job.loop.engine.windows)
        if not in_models.issuperset(window.parameters())
    }


def _passed_over(names: list[str], verb: str, limit: int = 20) -> list[str]:
    notes = [
        f"{name} is not restored, as it was not {verb} before the load" for name in names[:limit]
    ]
    return notes + [f"nor are {len(names) - limit} more"] * (len(names) > limit)


def parameter_names(job: Job) -> dict[Tensor, str]:
    """Such as "0:head.weight", after the model's place in the order of preparation."""
    for model in job.models:
        model.state_dict()  # after an evaluation, this makes FSDP put its shards back
    return {
        parameter: f"{index}:{name}"
        for index, model in reversed(list(enumerate(job.models)))
        for name, parameter in model.named_parameters()
    }


def _state_of(registered: Any) -> Any:
    if isinstance(registered, torch.Generator):
        return registered.get_state()
    if isinstance(registered, nn.Module):
        return models.capture(registered)
    return registered.state_dict()


def _without_code(state: Any) -> Any:
    """A scheduler's functions come from its constructor, so the live one has them already."""
    if type(state) is list:
        return [_without_code(item) for item in state]
    if type(state) is dict:
        return {key: _without_code(item) for key, item in state.items() if not _is_code(item)}
    return state


def _is_code(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_code, value))
    return inspect.isroutine(value) or isinstance(value, functools.partial)
