"""`rt.prepare`: places and wraps objects, and joins them up in whatever order they come."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep._data.loader import PreparedLoader, is_loader
from halfstep._protocols import Reducer
from halfstep._runtime.job import Job
from halfstep._runtime.keep_fp32 import HALF_DTYPES, check_patterns, matching_names, run_in_fp32
from halfstep._runtime.model import PreparedModel, unwrap
from halfstep._runtime.optimizer import PreparedOptimizer
from halfstep._runtime.scheduler import PreparedScheduler, is_scheduler
from halfstep._step.closure import needs_closure
from halfstep._step.in_backward import refuse_what_it_cannot_do, updates_in_backward
from halfstep.backends._reducers import MeanReducer
from halfstep.backends._repair import Repair, adopt, rebind


@dataclass(frozen=True)
class ModelOptions:
    keep_fp32: tuple[str, ...]
    compile: dict[str, Any] | None
    shard: Any
    upcast_outputs: bool


class Preparer:
    def __init__(self, job: Job, options: ModelOptions, guard_was_asked: bool) -> None:
        self.job, self.options, self._guard_was_asked = job, options, guard_was_asked
        # Keyed by id, and each entry keeps its original alive.
        self._prepared: dict[int, tuple[Any, Any]] = {}
        self._reducers: dict[nn.Module, Reducer] = {}
        self._loose_reducers: dict[tuple[int, ...], Reducer] = {}
        self._successors: Any = WeakTensorKeyDictionary()
        self._tuned: set[tuple[nn.Module, Optimizer]] = set()

    def prepare(self, objects: Sequence[Any]) -> list[Any]:
        originals = [_original(each) for each in objects]
        new = {id(each): each for each in originals if id(each) not in self._prepared}
        new.pop(id(None), None)
        self._check(list(new.values()))
        for original in new.values():
            self._prepared[id(original)] = (original, self._wrap(original))
        self._join()
        return [None if each is None else self._prepared[id(each)][1] for each in originals]

    def _check(self, objects: list[Any]) -> None:
        """Refuse what cannot work, before anything is changed."""
        job = self.job
        for each in objects:
            if not (
                isinstance(each, (nn.Module, Optimizer)) or is_scheduler(each) or is_loader(each)
            ):
                raise TypeError(
                    "prepare takes models, optimizers, schedulers and data loaders, each as its "
                    f"own argument, not {type(each).__name__}. Wrap other sources of batches in "
                    "DataLoader(batches, batch_size=None)."
                )
        modules = [each for each in objects if isinstance(each, nn.Module)]
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                raise ValueError("prepare applies DDP by itself. Pass it the bare model.")
            if any(map(nn.parameter.is_lazy, module.parameters())) and self._many_ranks():
                raise ValueError("Run one batch through a model with lazy layers before prepare.")
        if modules and not job.models:
            check_patterns(modules, self.options.keep_fp32)
        optimizers = [each for each in objects if isinstance(each, Optimizer)]
        optimizers += [prepared.optimizer for prepared in job.optimizers]
        for optimizer in optimizers:
            if updates_in_backward(optimizer):
                others = len(optimizers) - 1
                refuse_what_it_cannot_do(optimizer, job.stepper, others, self._guard_was_asked)
            elif needs_closure(optimizer) and job.stepper.settings.accumulate > 1:
                raise ValueError(
                    f"{type(optimizer).__name__} evaluates its closure many times, so it cannot "
                    "accumulate. Set accumulate=1, and add the batches up inside the closure."
                )

    def _wrap(self, original: Any) -> Any:
        job = self.job
        if isinstance(original, nn.Module):
            return self._wrap_model(original)
        if isinstance(original, Optimizer):
            job.optimizers.append(PreparedOptimizer(original, job.stepper, self._join))
            return job.optimizers[-1]
        if is_scheduler(original):
            job.schedulers.append(PreparedScheduler(original))
            job.stepper.after_early_close.append(job.schedulers[-1]._catch_up)
            return job.schedulers[-1]
        job.loaders.append(PreparedLoader(original, job.backend, job.stepper))
        return job.loaders[-1]

    def _wrap_model(self, module: nn.Module) -> PreparedModel:
        backend, options = self.job.backend, self.options
        adopt(module, self._successors)
        _upcast_trainable(module.parameters(), module)
        kept = matching_names(module, options.keep_fp32)
        repair = Repair(module)
        module = backend.place(module, kept) if kept else backend.place(module)
        repair.restore_ties(module)
        if backend.precision != "fp32":
            run_in_fp32(module, kept, backend.device.type)
        self._reducers[module] = backend.distribute(module, options.shard, kept)
        self._note(repair.restore_ties(module))
        self.job.models.append(module)
        self.job.stepper.watch.add_model(module, options.compile is not None)
        prepared = PreparedModel(module, self.job.stepper, options.upcast_outputs, options.compile)
        self._prepared[id(module)] = (module, prepared)
        return prepared

    def _note(self, successors: dict[Tensor, Tensor]) -> None:
        """Remember replacements, for optimizers that were made before and are prepared later."""
        for old, new in list(self._successors.items()):
            self._successors[old] = successors.get(new, new)
        self._successors.update({old: new for old, new in successors.items() if old is not new})

    def _join(self) -> None:
        job = self.job
        self._rebind()
        for prepared in job.optimizers:
            for scheduler in job.schedulers:
                if _original(scheduler.optimizer) is prepared.optimizer:
                    scheduler._follow(prepared)
            parameters = prepared._window.parameters()
            _upcast_trainable(parameters)
            for module in job.models:
                pair = (module, prepared.optimizer)
                if pair not in self._tuned and not set(parameters).isdisjoint(module.parameters()):
                    self._tuned.add(pair)
                    repair = Repair(module)
                    job.backend.tune(*pair)
                    self._note(repair.restore_ties(module))
        self._rebind()
        self._link_windows()

    def _rebind(self) -> None:
        for prepared in self.job.optimizers:
            replaced = any(p in self._successors for p in prepared._window.parameters())
            if replaced and updates_in_backward(prepared.optimizer):
                raise ValueError(
                    f"{type(prepared.optimizer).__name__} hooks the parameters that it was made "
                    "with, and this backend replaced them. Make it after preparing the model."
                )
            rebind(prepared.optimizer, self._successors)

    def _link_windows(self) -> None:
        stepper = self.job.stepper
        owned = {window: set(window.parameters()) for window in stepper.windows}
        for window, own in owned.items():
            window.rivals = [w for w in owned if w is not window and not own.isdisjoint(owned[w])]
        if not self._many_ranks():
            return
        models = {module: set(module.parameters()) for module in self._reducers}
        in_models = set().union(*models.values())
        for window, own in owned.items():
            window.reducers = [self._reducers[m] for m in models if not own.isdisjoint(models[m])]
            window.hidden = {
                parameter: slot
                for reducer in window.reducers
                for parameter, slot in reducer.hidden_slots().items()
                if parameter in own
            }
            if loose := [p for p in window.parameters() if p not in in_models]:
                window.reducers.append(self._loose_reducer(loose))
        in_use = [reducer for window in owned for reducer in window.reducers]
        stepper.reducers = list(dict.fromkeys(in_use))
        stepper.alone = sum(reducer in in_use for reducer in self._reducers.values()) <= 1

    def _loose_reducer(self, parameters: list[Tensor]) -> Reducer:
        """For parameters outside every prepared model, such as a learned temperature."""
        key, backend = tuple(map(id, parameters)), self.job.backend
        if key not in self._loose_reducers:
            self._loose_reducers[key] = MeanReducer(parameters, backend.collectives, backend.device)
        return self._loose_reducers[key]

    def _many_ranks(self) -> bool:
        return self.job.backend.collectives.world_size > 1


def _original(candidate: Any) -> Any:
    if isinstance(candidate, PreparedOptimizer):
        return candidate.optimizer
    if isinstance(candidate, PreparedScheduler):
        return candidate.scheduler
    return unwrap(candidate)


def _upcast_trainable(parameters: Iterable[Tensor], module: nn.Module | None = None) -> None:
    narrow = {p for p in parameters if p.requires_grad and p.dtype in HALF_DTYPES}
    if not narrow:
        return
    dtype = next(iter(narrow)).dtype
    for parameter in narrow:
        parameter.grad = None
        parameter.data = parameter.data.float()
    for layer in module.modules() if module else ():
        # A norm's statistics must match its weights.
        if not narrow.isdisjoint(layer.parameters(recurse=False)):
            for buffer in layer.buffers(recurse=False):
                if buffer.dtype in HALF_DTYPES:
                    buffer.data = buffer.data.float()
    warnings.warn(
        f"Upcast {len(narrow)} trainable parameters from {dtype} to fp32, since 16 bits round "
        "small updates away. Frozen parameters keep their dtype.",
        stacklevel=6,
    )
