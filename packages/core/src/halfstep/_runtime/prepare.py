"""`rt.prepare` and `rt.release`: objects join a job, in whatever order they come, and leave it."""

import gc
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.utils.data import DataLoader

from halfstep._checkpoint.as_prepared import AsPrepared
from halfstep._data.loader import PreparedLoader
from halfstep._job import Job
from halfstep._loop.adapter import Accumulate
from halfstep._loop.closure import cannot_accumulate
from halfstep._loop.in_backward import refuse_what_it_cannot_do, updates_in_backward
from halfstep._loop.scheduler import PreparedScheduler, is_scheduler
from halfstep._ranks.exchange import exchange
from halfstep._runtime.keep_fp32 import check_patterns
from halfstep._runtime.model import Link, PreparedModel, link_to, unwrap
from halfstep._runtime.optimizer import PreparedOptimizer
from halfstep._runtime.peers import Peers
from halfstep._runtime.tracker import ModelTracker
from halfstep._runtime.weights import Weights, refuse_fp16, refuse_narrow_average
from halfstep._speed.options import Speed
from halfstep._speed.passes import SpeedPasses
from halfstep._step.average import Average, Means


@dataclass(frozen=True)
class ModelOptions:
    keep_fp32: tuple[str, ...]
    speed: Speed
    shard: Any
    weights: Weights
    upcast_outputs: bool


class Preparer:
    def __init__(self, job: Job, options: ModelOptions, guard_was_asked: bool) -> None:
        self.job, self.options, self._guard_was_asked = job, options, guard_was_asked
        passes = SpeedPasses(options.speed, job.backend, options.shard, job.loop.engine.watch)
        self.tracker = ModelTracker(job, options.keep_fp32, options.shard, options.weights, passes)
        self.as_prepared = AsPrepared(job)
        # Keyed by id, and each entry keeps its original alive.
        self._prepared: dict[int, tuple[Any, Any]] = {}
        self._wrappers: weakref.WeakValueDictionary[Link, PreparedModel] = (
            weakref.WeakValueDictionary()
        )

    def prepare(
        self, objects: Sequence[Any], close_window: bool | None, split: bool | None
    ) -> list[Any]:
        originals = [_original(each) for each in objects]
        new = {id(each): each for each in originals if id(each) not in self._prepared}
        new.pop(id(None), None)
        if any(isinstance(each, nn.Module) for each in new.values()):
            self._release_dropped_models()
        self._check(list(new.values()))
        loaders = [each for each in originals if isinstance(each, DataLoader)]
        for name, value in ("close_window", close_window), ("split", split):
            if value is not None and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
            if value is not None and not loaders:
                raise ValueError(f"{name} is an option for loaders, and this call has none.")
        earlier = (self._prepared[id(each)][1] for each in loaders if id(each) not in new)
        if split is not None and any(each._parts.split is not split for each in earlier):
            raise ValueError(
                f"This loader is already prepared, without split={split}. Pass that the first "
                "time, or call rt.release on the loader."
            )
        if (size := self.job.loop.engine.layout.tensor) > 1 and loaders:
            Peers(self.job.backend, size).align()  # since a sample may draw random numbers
        # Optimizers first, so that a model is known to train before it is moved or sharded.
        for original in sorted(new.values(), key=lambda each: not isinstance(each, Optimizer)):
            self._prepared[id(original)] = (original, self._wrap(original, split))
        prepared = [None if each is None else self._prepared[id(each)][1] for each in originals]
        prepared = [self._wrapper(each) if isinstance(each, Link) else each for each in prepared]
        for each in prepared:
            if close_window is not None and isinstance(each, PreparedLoader):
                each._close_windows(close_window)
        made = [self._prepared[key][1] for key in new]
        modules = [each.module for each in made if isinstance(each, Link)]
        windows = [each._stepper.window for each in made if isinstance(each, PreparedOptimizer)]
        self._follow_optimizers()
        self.tracker.take_in(modules, windows)
        self.as_prepared.note([*modules, *(window.optimizer for window in windows)])
        return prepared

    def add_average(self, module: nn.Module, decay: float) -> Average:
        if not self._is_in_a_model(module):
            raise ValueError("rt.average takes a model that rt.prepare returned, or a part of one.")
        means = Means(module, decay, self.tracker.drop_copies)
        self.job.loop.engine.averages.append(means)
        return means.public

    def _is_in_a_model(self, module: nn.Module) -> bool:
        return any(layer is module for model in self.job.models for layer in model.modules())

    def release(self, objects: Sequence[Any]) -> None:
        job, leaving, averages = self.job, {}, self.job.loop.engine.averages
        known = {key: own for key, (_, own) in self._prepared.items()}
        known |= {id(own): own for own in known.values()}
        known |= {id(wrapper): link for link, wrapper in self._wrappers.items()}
        known |= {id(means.public): means for means in averages}
        for each in objects:
            if each is not None and id(each) not in known:
                raise ValueError(
                    f"This {type(each).__name__} is not prepared by this Runtime. Pass what "
                    "rt.prepare returned or was given, each as its own argument, and only once."
                )
            if each is not None:
                leaving[id(known[id(each)])] = known[id(each)]
        gone = [each.optimizer for each in leaving.values() if isinstance(each, PreparedOptimizer)]
        staying = [w for w in job.loop.engine.windows if w.optimizer not in gone]
        trained = {parameter for window in staying for parameter in window.parameters()}
        for each in leaving.values():
            sharded = isinstance(each, Link) and self.tracker.is_sharded(each.module)
            if sharded and not trained.isdisjoint(each.module.parameters()):
                raise ValueError(
                    "A prepared optimizer still trains this sharded model. Release both at once."
                )
        # A scheduler cannot tick without its optimizer, and would keep it alive.
        leaving |= {id(s): s for s in job.schedulers if _original(s.optimizer) in gone}
        for each in leaving.values():
            self._unwrap(each)
        self._prepared = {k: v for k, v in self._prepared.items() if id(v[1]) not in leaving}
        averages[:] = [each for each in averages if self._is_in_a_model(each.model)]
        self.tracker.join()

    def check_optimizers(self, accumulate: Accumulate, new: Sequence[Optimizer] = ()) -> None:
        engine = self.job.loop.engine
        # One that updates during backward is alone, so new ones can only clash with the first.
        for optimizer in [*new, *(w.optimizer for w in engine.windows[: 1 if new else None])]:
            if updates_in_backward(optimizer):
                others, asked = len(new) + len(engine.windows) - 1, self._guard_was_asked
                refuse_what_it_cannot_do(optimizer, engine, accumulate != 1, others, asked)
            elif isinstance(optimizer, LBFGS) and accumulate not in (1, "manual"):
                raise cannot_accumulate(optimizer)
            elif isinstance(optimizer, LBFGS) and engine.settings.bf16_weights:
                raise ValueError(
                    "LBFGS learns curvature from small differences of weights, which bf16 cannot "
                    "hold. Leave weights='bf16' out."
                )

    def _check(self, objects: list[Any]) -> None:
        """Refuse what cannot work, before anything is changed."""
        job = self.job
        for each in objects:
            if not (isinstance(each, (nn.Module, Optimizer, DataLoader)) or is_scheduler(each)):
                raise TypeError(
                    "prepare takes models, optimizers, schedulers and data loaders, each as its "
                    f"own argument, not {type(each).__name__}. Wrap other sources of batches in "
                    "DataLoader(batches, batch_size=None)."
                )
        modules = [each for each in objects if isinstance(each, nn.Module)]
        several_ranks = job.backend.collectives.world_size > 1
        for module in modules:
            if self.options.weights != "fp32" or not any(
                p.requires_grad for p in module.parameters()
            ):
                refuse_narrow_average(module)
            if isinstance(module, nn.parallel.DistributedDataParallel):
                raise ValueError("prepare applies DDP by itself. Pass it the bare model.")
            if several_ranks and any(map(nn.parameter.is_lazy, module.parameters())):
                raise ValueError("Run one batch through a model with lazy layers before prepare.")
        if modules and not job.models:
            check_patterns(modules, self.options.keep_fp32)
            self.tracker.passes.check(modules)
        optimizers = [each for each in objects if isinstance(each, Optimizer)]
        if optimizers:
            self.check_optimizers(job.loop.accumulate, optimizers)
        if self.options.weights == "keep" and job.loop.engine.units.scaling:
            refuse_fp16(p for each in optimizers for g in each.param_groups for p in g["params"])

    def _wrap(self, original: Any, split: bool | None) -> Any:
        job, options = self.job, self.options
        if isinstance(original, nn.Module):
            job.models.append(module := self.tracker.add_model(original))
            job.loop.engine.watch.add_model(module, options.speed.compile is not None)
            link = link_to(module, job, self.tracker, options.upcast_outputs)
            self._prepared[id(module)] = (module, link)
            return link
        if isinstance(original, Optimizer):
            optimizer = PreparedOptimizer(original, job.loop, self.tracker.join)
            self.tracker.add_windows([optimizer._stepper.window])
            return optimizer
        if is_scheduler(original):
            job.schedulers.append(PreparedScheduler(original))
            return job.schedulers[-1]
        loader = PreparedLoader(
            original, job.backend, job.loop.draws, split, job.loop.engine.layout
        )
        loader._agree_on_length()  # now, since a schedule may be sized by it
        job.loaders.append(loader)
        return loader

    def _unwrap(self, prepared: Any) -> None:
        job = self.job
        if isinstance(prepared, Link):
            module = prepared.module
            job.models[:] = [each for each in job.models if each is not module]
            job.loop.engine.watch.remove_model(module)
            self.tracker.remove_model(module)
            prepared.leave_job()
            self._wrappers.pop(prepared, None)
        elif isinstance(prepared, PreparedOptimizer):
            prepared._release()
        elif isinstance(prepared, Means):
            job.loop.engine.averages.remove(prepared)
        elif isinstance(prepared, PreparedScheduler):
            job.schedulers.remove(prepared)
            prepared._keeper.leave()
        else:
            job.loaders.remove(prepared)
            prepared._release()

    def _wrapper(self, link: Link) -> PreparedModel:
        if (wrapper := self._wrappers.get(link)) is None:
            wrapper = self._wrappers[link] = PreparedModel(link)
        return wrapper

    def _release_dropped_models(self) -> None:
        """Those that were used, and that the program no longer holds, go with their optimizers.

        Only letting go of a model tells whether the program still holds the original.
        """
        job, averages = self.job, self.job.loop.engine.averages
        links = [self._prepared[id(module)][1] for module in job.models]
        averaged = {layer for means in averages for layer in means.model.modules()}
        unused = [
            link.was_called
            and link not in self._wrappers
            and averaged.isdisjoint(link.module.modules())
            for link in links
        ]
        if not any(unused := self._on_all_ranks(unused)):
            return
        order = [weakref.ref(module) for module in job.models]
        had = [{*map(id, module.parameters())} for module in job.models]
        leaving = list(itertools.compress(links, unused))
        self._prepared = {k: v for k, v in self._prepared.items() if v[1] not in leaving}
        del links
        while leaving:
            self._unwrap(leaving.pop())
        self.tracker.join()
        gc.collect()
        held = self._on_all_ranks([ref() is not None for ref in order])
        for ref in itertools.compress(order, held):
            if id(ref()) not in self._prepared:
                self._wrap(ref(), None)
        job.models[:] = [cast(nn.Module, ref()) for ref in itertools.compress(order, held)]
        owners = [
            [at for at, keys in enumerate(had) if not keys.isdisjoint(map(id, w.parameters()))]
            for w in job.loop.engine.windows
        ]
        orphaned = [bool(own) and not any(held[at] for at in own) for own in owners]
        self.release(list(itertools.compress(job.optimizers, orphaned)))

    def _on_all_ranks(self, flags: list[bool]) -> list[bool]:
        ranks = self.job.backend.collectives
        if not flags or ranks.world_size == 1:
            return flags
        return list(map(all, zip(*exchange(ranks, "prepare", flags), strict=True)))

    def _follow_optimizers(self) -> None:
        for scheduler in self.job.schedulers:
            keeper = scheduler._keeper
            if keeper.stepper is None and (
                entry := self._prepared.get(id(_original(scheduler.optimizer)))
            ):
                keeper.follow(entry[1])


def _original(candidate: Any) -> Any:
    if isinstance(candidate, PreparedOptimizer):
        return candidate.optimizer
    if isinstance(candidate, PreparedScheduler):
        return candidate.scheduler
    return unwrap(candidate)
