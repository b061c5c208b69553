"""Records a model's forward and backward for one signature, or says why that cannot be done."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._checkpoint import generators
from halfstep._errors import HalfstepError
from halfstep._graphs import signature
from halfstep._graphs.recording import Recording
from halfstep._graphs.signature import CONSTANTS, cannot_record
from halfstep._protocols import Backend, optional
from halfstep._step.backward_hooks import nodes_behind
from halfstep._tree import map_leaves, map_tensors, tensors_in


class ModelRecorder:
    """Makes one model's recordings."""

    def __init__(
        self, module: nn.Module, backend: Backend, blocks: Callable[[], list[nn.Module]]
    ) -> None:
        self._module, self._backend, self._compiled_blocks = module, backend, blocks
        self._recorder = optional(backend, "graph_recorder")()
        self._gradients: dict[Any, Tensor] = {}
        """Where all recordings leave the weights' gradients, so that each has no set of its own."""

    def record(self, call: Callable[..., Any], given: Any) -> Recording:
        inputs = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), given)
        with self._leaving_no_trace(tensors_in(inputs)):
            self._rehearse(call, inputs)
            if blocks := self._compiled_blocks():
                self._rehearse_blocks(call, inputs, blocks)
        state, _ = signature.of_model(self._module)
        with generators.preserved() as drawn:
            recording = self._record(call, inputs)
            draws = _comparable(generators.capture()) != _comparable(drawn)
        if draws:
            reason = (
                "it draws random numbers on the host, and each replay would reuse the same ones"
            )
            raise cannot_record(self._module, reason)
        if (after := signature.of_model(self._module)[0]) != state:
            changed = signature.what_differs(self._module, state, after)
            raise cannot_record(self._module, f"it changes {changed}, which a replay would not do")
        return recording

    def _rehearse(self, call: Callable[..., Any], inputs: Any) -> None:
        """Whatever compiles, tunes or initialises itself on first use cannot do so on record."""
        with self._recorder.rehearsing():
            outputs, leaves = self._forward(call, inputs)
            map_leaves(self._check_output, outputs)
            self._reach(outputs, leaves)
            if any(g is not None and g.is_sparse for g in self._backward(outputs, leaves)):
                raise cannot_record(self._module, "the size of a sparse gradient varies")

    def _rehearse_blocks(
        self, call: Callable[..., Any], inputs: Any, blocks: list[nn.Module]
    ) -> None:
        """On record, transformers gives blocks another mask, for which they must be compiled."""
        calls: list[tuple[nn.Module, Any]] = []

        def note(block: nn.Module, *given: Any) -> None:
            calls.append((block, map_tensors(_as_leaf, given)))

        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _as_leaf))
            scout = optional(self._backend, "graph_recorder")()
            _, replay = self._on_record(scout, lambda: self._forward(call, inputs))
        with self._recorder.rehearsing():
            replay()
            for block, (args, kwargs) in calls:
                outputs, weights = self._with_own_leaves(block, block.forward, args, kwargs)
                self._backward(outputs, [*tensors_in((args, kwargs)), *weights])

    def _record(self, call: Callable[..., Any], inputs: Any) -> Recording:
        with torch.compiler.set_stance("eager_on_recompile"):
            forward = self._on_record(self._recorder, lambda: self._forward(call, inputs))
        (outputs, leaves), replay_forward = forward
        own, results = tensors_in(inputs), tensors_in(outputs)
        reach = self._reach(outputs, leaves)
        given = {at: torch.empty_like(results[at]) for at in reach}

        def backward() -> list[Tensor | None]:
            found = self._backward(outputs, leaves, [*given.values()])
            return [*found[: len(own)], *self._share(leaves[len(own) :], found[len(own) :])]

        gradients, replay_backward = self._on_record(self._recorder, backward)
        own, outputs = map_tensors(Tensor.detach, (own, outputs))
        return Recording(own, replay_forward, outputs, reach, given, replay_backward, gradients)

    def _on_record(self, recorder: Any, function: Callable[[], Any]) -> tuple[Any, Any]:
        try:
            return recorder.record(function)
        except (HalfstepError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            frames = traceback.walk_tb(error.__traceback__)
            places = [
                f" at {frame.f_code.co_filename}:{line}"
                for frame, line in frames
                if not frame.f_globals.get("__name__", "").startswith(("torch.", "halfstep"))
            ]
            reason = (
                f"it ran as usual, but failed on record{''.join(places[-1:])} with "
                f"{str(error).strip().splitlines()[0]!r}. A graph cannot read a value on the host, "
                "as .item(), an `if` on a tensor and indexing by a mask do, nor copy one from there"
            )
            raise cannot_record(self._module, reason) from error

    # The two passes

    def _forward(self, call: Callable[..., Any], inputs: Any) -> tuple[Any, list[Tensor]]:
        """The outputs, and the leaves that gradients may go to."""
        args, kwargs = inputs = map_tensors(_as_leaf, inputs)
        outputs, weights = self._with_own_leaves(self._module, call, args, kwargs)
        return outputs, [*tensors_in(inputs), *weights]

    def _with_own_leaves(
        self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Any, list[Tensor]]:
        """Aliases stand in for the weights, whose own nodes have hooks, and another stream."""
        weights = signature.of_model(module)[1]
        aliases = {id(weight): nn.Parameter(weight.detach()) for weight in weights}
        holder = _Holder(module, call)
        swapped: Any = {n: aliases[id(p)] for n, p in holder.named_parameters() if id(p) in aliases}
        return torch.func.functional_call(holder, swapped, (args, kwargs)), [*aliases.values()]

    def _backward(
        self, outputs: Any, leaves: list[Tensor], given: list[Tensor] | None = None
    ) -> list[Tensor | None]:
        outputs = [output for output in tensors_in(outputs) if output.requires_grad]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if outputs:
            given = given or [torch.zeros_like(output) for output in outputs]
            without_autocast = torch.autocast(self._backend.device.type, enabled=False)
            with without_autocast, optional(self._backend, "during_backward")():
                found = torch.autograd.grad(outputs, wanted, given, allow_unused=True)
        gradients = iter(found)
        return [next(gradients) if leaf.requires_grad else None for leaf in leaves]

    def _share(self, weights: list[Tensor], found: list[Tensor | None]) -> list[Tensor | None]:
        shared: list[Tensor | None] = []
        by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
        for weight, gradient in zip(weights, found, strict=True):
            key = len(shared), weight.shape, weight.stride(), weight.dtype
            if gradient is not None:
                if key not in self._gradients:
                    self._gradients[key] = torch.empty_like(weight)
                by_dtype.setdefault(weight.dtype, []).append((self._gradients[key], gradient))
            shared.append(None if gradient is None else self._gradients[key])
        for pairs in by_dtype.values():
            torch._foreach_copy_([own for own, _ in pairs], [new for _, new in pairs])
        return shared

    # What a replay could not repeat

    def _check_output(self, leaf: Any) -> Any:
        if not isinstance(leaf, (Tensor, *CONSTANTS)):
            reason = f"it returns a {type(leaf).__name__}, which the next replay would overwrite"
            raise cannot_record(self._module, reason)
        return leaf

    def _reach(self, outputs: Any, leaves: list[Tensor]) -> dict[int, set[int]]:
        places, reach = {id(leaf): at for at, leaf in enumerate(leaves)}, {}
        for at, output in enumerate(tensors_in(outputs)):
            if output.requires_grad:
                nodes = nodes_behind([output.view_as(output)])
                sources = {id(node.variable) for node in nodes if hasattr(node, "variable")}
                if not sources <= places.keys():
                    reason = "it trains a tensor that is neither an input nor one of its parameters"
                    raise cannot_record(self._module, reason)
                reach[at] = {places[source] for source in sources}
        return reach

    @contextmanager
    def _leaving_no_trace(self, inputs: list[Tensor]) -> Iterator[None]:
        """A rehearsal moves running statistics and the generators, which are put back."""
        tensors = [t for t in signature.tensors_of(self._module) if not nn.parameter.is_lazy(t)]
        state = [(t, t.detach().clone()) for t in tensors if not isinstance(t, nn.Parameter)]
        weights = [t for t in tensors if type(t) is nn.Parameter and t.is_floating_point()]
        before = _checksums(weights), [tensor._version for tensor in inputs]
        try:
            with generators.preserved():
                yield
        finally:
            for tensor, values in state:
                if not torch.equal(tensor, values):
                    tensor.data.copy_(values)
        if before != (_checksums(weights), [tensor._version for tensor in inputs]):
            raise cannot_record(self._module, "it changes a parameter or an input in place")


class _Holder(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._call = module, [call]

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self._call[0](*args, **kwargs)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _checksums(weights: Sequence[Tensor]) -> list[float]:
    sums = [w.detach().sum(dtype=torch.float32) for w in weights if w.dtype.itemsize > 1]
    return torch.stack(sums).nan_to_num().tolist() if sums else []


def _comparable(states: dict[str, Any]) -> bytes:
    return pickle.dumps({**states, "torch": states["torch"].numpy()})
