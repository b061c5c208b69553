"""The prepared model: the user's module, called under the backend's autocast."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from halfstep._divergence.trace import recomputing
from halfstep._job import Job
from halfstep._loop.adapter import LoopAdapter
from halfstep._protocols import Backend, optional
from halfstep._ranks.faults import waiting
from halfstep._runtime.keep_fp32 import widen
from halfstep._runtime.peers import Peers
from halfstep._runtime.tracker import ModelTracker
from halfstep._runtime.weights import explain_mixed_dtypes
from halfstep._shards import is_sharded, own_class
from halfstep._tree import map_tensors, tensors_in
from halfstep.backends._repair import follow
from halfstep.backends._shard_options import SHARDING

# Sharing these makes the module's children, parameters and their names the wrapper's own.
_SHARED = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_OWN = ("_halfstep", "_compiled_call_impl")


class Link:
    """What a prepared model does around each call. The job holds this, and not the wrapper."""

    def __init__(
        self,
        module: nn.Module,
        backend: Backend,
        upcast: bool,
        compile_options: dict[str, Any] | None,
        peers: Peers | None = None,
        job: tuple[LoopAdapter, ModelTracker] | None = None,
    ) -> None:
        self.module, self.backend, self.upcast = module, backend, upcast
        self.compile_options, self.peers, self.job = compile_options, peers, job
        self.compiled: Callable[..., Any] | None = None
        self.was_called = False
        self.graphs = None if job is None else job[1].passes.graphs(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own, so it has no part in this job's windows."""
        return Link, (self.module, self.backend, self.upcast, self.compile_options, self.peers)

    def leave_job(self) -> None:
        self.job = self.compiled = self.graphs = None

    def is_watched(self) -> bool:
        """Whether hooks are looking for a NaN's layer, which only plain calls let them do."""
        return self.job is not None and self.job[0].engine.watch.active

    def callee(self) -> Callable[..., Any]:
        if self.compile_options is None or (self.is_watched() and not self.backend.lazy):
            return self.module
        if self.compiled is None:
            self.compiled = self.backend.compile(self.module, **self.compile_options)
        if self.job is None or torch.compiler.is_compiling():
            return self.compiled
        return functools.partial(self.job[1].run_compiled, self.module, self.compiled)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.peers is not None:
            self.meet((args, kwargs))
        callee = self.callee()
        if self.graphs is not None and not (self.is_watched() or torch.compiler.is_compiling()):
            callee = functools.partial(self.graphs, callee)
        outputs = self.run(callee, *args, **kwargs)
        evaluating = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if evaluating and SHARDING in vars(self.module):
            # No backward will come to do it, and a change to a gathered copy would be lost.
            vars(self.module)[SHARDING].drop_copies()
        return outputs

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.job is None or torch.compiler.is_compiling():
            return self._compute(function, args, kwargs)
        (loop, tracker), self.was_called = self.job, True
        if training := torch.is_grad_enabled():
            tracker.before_forward()
            loop.engine.gathers.expect_a_loss()
        outputs = self._compute(function, args, kwargs)
        engine = loop.engine
        if loop.traces_inputs:
            evaluating = not training and tracker.trains(self.module)
            loop.origins.note_call((args, kwargs), outputs, evaluating)
        # An accelerator's own kernels sum in fp32, and hooks on every node would hold it up.
        if training and engine.plain and not (engine.numbers.asynchronous or self.backend.lazy):
            for tensor in tensors_in(outputs) if self.backend.precision != "fp32" else ():
                engine.backward.plain.cover(tensor.grad_fn)
        return outputs

    def run_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if SHARDING not in vars(self.module):
            return self.run(method, *args, **kwargs)

        def sharded(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(method, *args, **kwargs)
            return vars(self.module)[SHARDING].run_method(call, lambda: self.meet((args, kwargs)))

        return self.run(sharded, *args, **kwargs)

    def save_pretrained(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        from halfstep._weights.pretrained import save_pretrained

        averages = {} if self.job is None else self.job[0].engine.averages.applied()
        return save_pretrained(self.backend, averages, module, *args, **kwargs)

    def meet(self, inputs: Any) -> None:
        if self.peers is not None and not recomputing():
            self.peers.before_forward(inputs)

    def _compute(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with self.backend.autocast():
                outputs = function(*args, **kwargs)
        except RuntimeError as error:
            if self.job is not None and self.job[0].engine.settings.bf16_weights:
                explain_mixed_dtypes(error)
            # A sharded model gathers its weights here.
            with waiting("the forward", optional(self.backend.collectives, "timeout")):
                raise
        return map_tensors(widen, outputs) if self.upcast else outputs


class PreparedModel(nn.Module):
    _halfstep: Link

    def __init__(self, link: Link) -> None:
        # First, so that a deep copy starts at the module, which may know how to copy its shards.
        self._halfstep, module = link, link.module
        vars(self).update(vars(nn.Module()))
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        del vars(self)["training"]
        self._show_forward()

    def _show_forward(self) -> None:
        """On the instance, since Trainers choose a batch's columns by `forward`'s signature."""
        link = self._halfstep
        forward = functools.partial(link.forward)
        own = getattr(link.module, "forward", link.forward)  # a scripted module may have none
        vars(self)["forward"] = functools.update_wrapper(forward, own, updated=())
        vars(self)["__module__"] = self.__class__.__module__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A pipeline saves and names its parts by their classes."""
        module = getattr(vars(self).get("_halfstep"), "module", None)
        return own_class(module) if hasattr(type(module), "save_pretrained") else PreparedModel

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (PreparedModel,), self.__getstate__()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Like a prepared optimizer's, it leaves an open window alone."""
        if job := self._halfstep.job:
            job[0].zero_grad_of(set(self.parameters()), set_to_none)
        else:
            unwrap(self).zero_grad(set_to_none)

    def train(self, mode: bool = True) -> "PreparedModel":
        unwrap(self).train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "PreparedModel":
        unwrap(self).apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "PreparedModel":
        unwrap(self)._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return unwrap(self).state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Whole tensors load into a sharded model too."""
        own = dict(self.named_parameters(remove_duplicate=False))
        if sharded := [k for k in state_dict if is_sharded(own.get(k))]:
            state_dict = {**state_dict, **{k: follow(state_dict[k], own[k]) for k in sharded}}
        return unwrap(self).load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        unwrap(self)._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_halfstep" or name.startswith("__"):
            raise AttributeError(name)
        link = self._halfstep
        value = getattr(link.module, name)
        if name == "save_pretrained" and inspect.ismethod(value):
            saving = functools.partial(link.save_pretrained, link.module)
            return functools.update_wrapper(saving, value)
        if inspect.ismethod(value) and value.__self__ is link.module:
            # Methods such as `generate` compute too, so they get the same precision as a call.
            return functools.update_wrapper(functools.partial(link.run_method, value), value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or name in vars(self):
            vars(self)[name] = value
        else:
            setattr(unwrap(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(unwrap(self), name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._show_forward()

    def __dir__(self) -> list[str]:
        return dir(unwrap(self))

    def __repr__(self) -> str:
        return f"Prepared({unwrap(self)!r})"

    # Python looks these up on the class, so `__getattr__` cannot pass them on.
    def __getitem__(self, index: Any) -> Any:
        return unwrap(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(unwrap(self))

    def __len__(self) -> int:
        return len(unwrap(self))

    def __bool__(self) -> bool:
        return bool(unwrap(self))


def link_to(module: nn.Module, job: Job, tracker: ModelTracker, upcast: bool) -> Link:
    backend, options = job.backend, tracker.passes.speed.compile_whole
    peers = Peers(backend, size) if (size := job.loop.engine.layout.tensor) > 1 else None
    upcast = upcast and backend.precision != "fp32"
    link = Link(module, backend, upcast, options, peers, (job.loop, tracker))
    if sharding := vars(module).get(SHARDING):  # so that the unwrapped model saves too
        sharding.save_pretrained = link.save_pretrained
    return link


def unwrap(model: nn.Module) -> Any:
    return model._halfstep.module if isinstance(model, PreparedModel) else model
