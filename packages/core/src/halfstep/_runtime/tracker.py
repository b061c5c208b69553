"""Joins models to the optimizers that train them, and again whenever either has changed."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from halfstep._declared import declared_fp32, layers_holding
from halfstep._divergence.trace import recomputing
from halfstep._job import Job
from halfstep._loop.in_backward import updates_in_backward
from halfstep._precision import AUTOCAST_DTYPES
from halfstep._protocols import Reducer, optional
from halfstep._runtime import weights as dtypes
from halfstep._runtime.keep_fp32 import HALF_DTYPES, kept_names, matching_names, run_in_fp32
from halfstep._runtime.outline import Outline
from halfstep._runtime.values import Values
from halfstep._runtime.weights import Weights
from halfstep._shards import is_sharded
from halfstep._speed.blocks import compiler_settings
from halfstep._speed.passes import SpeedPasses
from halfstep._step.window import Window
from halfstep.backends._reducers import MeanReducer, SoloReducer
from halfstep.backends._repair import Repair, adopt, follow, rebind

T = TypeVar("T")


@dataclass(eq=False)
class _Tracked:
    reducer: Reducer
    outline: Outline
    """Of its parameters."""
    layers: list[nn.Module]
    buffers: list[str]
    optimizers: set[Optimizer]
    """Those that train it, each of which the backend has tuned with it."""


class ModelTracker:
    def __init__(
        self,
        job: Job,
        keep_fp32: tuple[str, ...],
        shard: Any,
        weights: Weights,
        passes: SpeedPasses,
    ) -> None:
        self.passes = passes
        self._job, self._keep_fp32, self._shard, self._weights = job, keep_fp32, shard, weights
        self._distribute: Callable[..., Reducer] = job.backend.distribute
        self._foretold: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._models: dict[nn.Module, _Tracked] = {}
        self._loose_reducers: dict[tuple[int, ...], Reducer] = {}
        self._successors: Any = WeakTensorKeyDictionary()
        self._trained: set[Tensor] = set()
        """The parameters that have needed gradients at some time."""
        self._several_ranks = job.backend.collectives.world_size > 1
        """Only a reducer cares about shapes."""
        self._outline = Outline([], [], False)
        self._checked = self._due = False
        self._windows_of: dict[Tensor, list[Window]] = {}
        self._models_of: dict[Tensor, list[nn.Module]] = {}

    def add_model(self, module: nn.Module) -> nn.Module:
        backend = self._job.backend
        adopt(module, self._successors)
        kept = self._kept(module)
        changes = self._changes_of_dtype(module, kept)
        values = Values(module, backend, bool(self._shard))
        try:
            now = values.successors(module)
            self._set_dtypes(module, {now.get(t, t): dtype for t, dtype in changes.items()})
            if values.taken_out:
                optional(backend, "convert")(module, kept)
            else:
                values.make_real(module)
                module = self._place(module, kept)
            self._hook_fp32(module, kept)
            self.passes.apply(module)
            reducer = self._distribute(module, self._shard, kept)
        except Exception:
            self.passes.undo(module)
            values.put_back(module)
            raise
        values.fill_shards(module)
        self._note(values.successors(module))
        self._models[module] = _Tracked(
            reducer, self._outline_of(module), *_parts_of(module), set()
        )
        return module

    def remove_model(self, module: nn.Module) -> None:
        optional(self._models.pop(module).reducer, "close")()
        self.passes.undo(module)

    def leave_reducing_to_the_caller(self) -> None:
        """For a Trainer that averages the ranks' gradients by itself."""
        self._distribute = lambda *_: SoloReducer()

    def foretell(self, module: nn.Module, trains: bool) -> None:
        """Whether it trains what needs gradients, for a Trainer that shows its optimizer late."""
        before = self._foretold.get(module, False)
        self._foretold[module] = trains or before
        if trains and not before and module in self._models:
            self.join()

    def drop_copies(self) -> None:
        for tracked in self._models.values():
            optional(tracked.reducer, "drop_copies")()

    def is_sharded(self, module: nn.Module) -> bool:
        return bool(self._models[module].reducer.hidden_slots())

    def trains(self, module: nn.Module) -> bool:
        return bool(self._models[module].optimizers)

    def run_compiled(self, module: nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        with (
            optional(self._models[module].reducer, "during_compiled_forward")(),
            compiler_settings() if self.passes.speed.recompute else nullcontext(),
        ):
            return compiled(*args, **kwargs)

    def refresh(self) -> None:
        if self._due or self._outline.differs(self._groups()):
            self.join()

    def before_forward(self) -> None:
        # A forward inside a backward recomputes an earlier one, which saw the model as it was.
        if not recomputing():
            self.refresh()
            self._checked = True
            self._job.loop.engine.statistics.before_forward()

    def missed_a_change(self) -> bool:
        """Call it before a backward, whose forward may have bypassed the prepared model."""
        checked, self._checked = self._checked, False
        if self._due:
            self._connect()
        return self._due or (not checked and self._outline.differs(self._groups()))

    def add_windows(self, windows: Iterable[Window]) -> None:
        for window in windows:
            for parameter in window.parameters():
                self._windows_of.setdefault(self._successors.get(parameter, parameter), []).append(
                    window
                )

    def take_in(self, modules: Collection[nn.Module], windows: Collection[Window]) -> None:
        """Join these to what shares their parameters. The rest waits for the first use."""
        if self._several_ranks:  # which may have to communicate, and are all here now
            self.join()
            return
        self._index(modules)
        own = chain(*(m.parameters() for m in modules), *(w.parameters() for w in windows))
        now = [self._successors.get(p, p) for p in own]
        self._fit(_holders(self._models_of, now), _holders(self._windows_of, now))
        self._due = True

    def join(self) -> None:
        job = self._job
        job.loop.engine.catch_up()
        self._windows_of, self._models_of, self._due = {}, {}, False
        self.add_windows(job.loop.engine.windows)
        self._fit(self._models, job.loop.engine.windows)
        untouched = [w for w in job.loop.engine.windows if w.take_fingerprint() == w.fingerprint]
        self._connect()
        job.loop.engine.note_gradients(untouched)

        in_models: list[Tensor] = [p for module in self._models for p in module.parameters()]
        narrow = self._weights != "keep" and any(map(_trains_in_16_bits, in_models))
        reduces = self._several_ranks and self._distribute == job.backend.distribute
        job.loop.others.track(in_models, narrow, reduces)
        live = {*chain(*self._groups()), *in_models}
        self._trained = {p for p in live if p.requires_grad or p in self._trained}
        self._outline = Outline(self._groups(), self._models, self._several_ranks)
        self._outline.allow_for(self._trained)
        optimizers = set(job.optimizers)
        for tracked in self._models.values():
            tracked.optimizers &= optimizers
            tracked.outline.allow_for(self._trained)

    def _fit(self, modules: Collection[nn.Module], windows: Collection[Window]) -> None:
        untouched = [w for w in windows if w.take_fingerprint() == w.fingerprint]
        for module in modules:
            optional(self._models[module].reducer, "drop_copies")()
            self._take_in_changes(module, self._models[module])
        self._index(modules)
        self._rebind(windows)
        for window in windows:
            dtypes.upcast(window.parameters(), self._weights)
            for module in _holders(self._models_of, window.parameters()):
                if window.optimizer not in (tracked := self._models[module]).optimizers:
                    tracked.optimizers.add(window.optimizer)
                    repair = Repair(module)
                    self._job.backend.tune(module, window.optimizer)
                    self._note(repair.restore_ties(module))
                    tracked.outline = self._outline_of(module)
        self._rebind(windows)
        self._job.loop.engine.note_gradients(untouched)

    def _index(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for parameter in module.parameters():
                self._models_of.setdefault(parameter, []).append(module)

    def _kept(self, module: nn.Module) -> list[str]:
        """The names of the modules that compute in fp32."""
        declared = declared_fp32(module, AUTOCAST_DTYPES[self._job.backend.precision])
        return sorted({*matching_names(module, self._keep_fp32), *layers_holding(module, declared)})

    def _changes_of_dtype(self, module: nn.Module, kept: list[str]) -> dict[Tensor, torch.dtype]:
        """Widening loses nothing, so it need not wait for an optimizer. Narrowing does."""
        owned = self._windows_of
        every = self._foretold.get(module, self._weights == "fp32")
        trained: set[Tensor] = {
            p for p in module.parameters() if p.requires_grad and (every or p in owned)
        }
        return dtypes.changes_of_dtype(module, self._weights, trained, kept)

    def _set_dtypes(self, module: nn.Module, changes: dict[Tensor, torch.dtype]) -> None:
        dtypes.convert(changes, self._weights, module)
        if self._weights == "bf16":
            dtypes.match_norms_inputs(module)

    def _place(self, module: nn.Module, kept: list[str]) -> nn.Module:
        backend, repair = self._job.backend, Repair(module)
        module = backend.place(module, kept) if kept else backend.place(module)
        repair.restore_ties(module)
        return module

    def _hook_fp32(self, module: nn.Module, kept: list[str]) -> None:
        if (backend := self._job.backend).precision != "fp32":
            hooked = set(kept_names(module))
            run_in_fp32(module, [name for name in kept if name not in hooked], backend.device.type)

    def _take_in_changes(self, module: nn.Module, tracked: _Tracked) -> None:
        """Layers may have been unfrozen, added, replaced or resized."""
        layers, buffers = _parts_of(module)
        changes = self._changes_of_dtype(module, kept := self._kept(module))
        has_other_tensors = bool(changes) or tracked.outline.differs([list(module.parameters())])
        has_other_tensors |= layers != tracked.layers and buffers != tracked.buffers
        if not has_other_tensors and layers == tracked.layers:
            return
        tracked.layers, tracked.buffers = layers, buffers
        backend, repair = self._job.backend, Repair(module)
        tensors = chain(module.parameters(), module.buffers())
        elsewhere = any(tensor.device.type != backend.device.type for tensor in tensors)
        self._set_dtypes(module, changes)
        if elsewhere:
            self._place(module, kept)
        self._hook_fp32(module, kept)
        self.passes.apply(module)
        # Some forwards make a layer without weights each time, which is no affair of the ranks.
        if has_other_tensors and (refresh := optional(tracked.reducer, "refresh")):
            refresh(kept)
        elif has_other_tensors:
            optional(tracked.reducer, "close")()
            tracked.reducer = self._distribute(module, self._shard, kept)
        self._note(repair.restore_ties(module))
        tracked.outline = self._outline_of(module)

    def _note(self, successors: dict[Tensor, Tensor]) -> None:
        """Remember replacements, for optimizers that were made before and are prepared later."""
        if not (replaced := {old: new for old, new in successors.items() if old is not new}):
            return
        for old, new in list(self._successors.items()):
            self._successors[old] = replaced.get(new, new)
        self._successors.update(replaced)
        self._windows_of |= {
            replaced[p]: self._windows_of[p] for p in replaced if p in self._windows_of
        }

    def _rebind(self, windows: Iterable[Window]) -> None:
        for window in windows:
            replaced = any(p in self._successors for p in window.parameters())
            if replaced and updates_in_backward(window.optimizer):
                raise ValueError(
                    f"{type(window.optimizer).__name__} hooks the parameters that it was made "
                    "with, and this backend replaced them. Make it after preparing the model."
                )
            rebind(window.optimizer, self._successors)
        for average in self._job.loop.engine.averages:
            average.rebind(self._successors, follow)

    def _connect(self) -> None:
        loop, backend = self._job.loop, self._job.backend
        loop.find_sharers()
        if loop.engine.settings.guard:
            loop.engine.statistics.track(self._models)
        if not self._several_ranks:
            return
        reducers, earlier, self._loose_reducers = {}, self._loose_reducers, {}
        for window in loop.engine.windows:
            own = window.parameters()
            reducers[window] = [self._models[m].reducer for m in _holders(self._models_of, own)]
            # Such as a learned temperature. A shard that no model has is a replaced layer's.
            if loose := [p for p in own if p not in self._models_of and not is_sharded(p)]:
                key = tuple(map(id, loose))
                reducer = self._loose_reducers.get(key) or earlier.get(key)
                reducer = reducer or MeanReducer(loose, backend.collectives, backend.device)
                reducers[window].append(self._loose_reducers.setdefault(key, reducer))
        in_use = {*chain(*reducers.values())} - {*self._loose_reducers.values()}
        loop.engine.connect(reducers, one_model=len(in_use) <= 1)

    def _groups(self) -> list[list[Tensor]]:
        windows = self._job.loop.engine.windows
        return [group["params"] for window in windows for group in window.optimizer.param_groups]

    def _outline_of(self, module: nn.Module) -> Outline:
        return Outline([list(module.parameters())], [], self._several_ranks)


def _holders(index: dict[Tensor, list[T]], parameters: Iterable[Tensor]) -> list[T]:
    return list({each: None for parameter in parameters for each in index.get(parameter, ())})


def _trains_in_16_bits(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.dtype in HALF_DTYPES


def _parts_of(module: nn.Module) -> tuple[list[nn.Module], list[str]]:
    return list(module.modules()), [name for name, _ in module.named_buffers()]
