"""Reduces the gradients of a model that FSDP2 shards."""

import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._protocols import GradientSlot
from halfstep._ranks.faults import waiting
from halfstep._shards import is_sharded
from halfstep.backends._reducers import beside_the_model, copy_from_main
from halfstep.backends._sharding.internals import Slot
from halfstep.backends._sharding.model import Sharding
from halfstep.backends._sharding.tensor_parallel import require_equal_gradients


class ShardReducer:
    def __init__(self, sharding: Sharding, keep_fp32: Collection[str]) -> None:
        self._sharding, self._ranks = sharding, sharding.ranks
        self.always_reduces = sharding.options.accumulate_sharded
        self._slots: dict[Any, Slot] = {}
        self._placeholders: set[Tensor] = set()
        self._reductions = 0
        self.refresh(keep_fp32)

    def refresh(self, keep_fp32: Collection[str]) -> None:
        """A slot stays the same object while its parameter does, since windows know it."""
        sharding, earlier = self._sharding, self._slots
        unreduced = {parameter: slot.grad for parameter, slot in earlier.items()}
        successors = sharding.wrap(keep_fp32)
        self._slots = {}
        for record in (record for unit in sharding.units for record in unit.records):
            parameter = record.sharded_param
            slot = self._slots[parameter] = earlier.get(parameter) or Slot(
                record, sharding.as_gathered
            )
            slot.record = record
            slot.grad = unreduced.get(parameter)
        for old, new in successors.items():
            if new in self._slots and not is_sharded(old) and old.grad is not None:
                self._slots[new].grad = sharding.as_gathered(old.grad, new)
        whole = [p for p in sharding.module.parameters() if p not in self._slots]
        self._whole = beside_the_model(
            whole, sharding.module, self._ranks.collectives, self._ranks.device
        )
        self._owed, self._scattered = True, False

    def hidden_slots(self) -> Mapping[nn.Parameter, GradientSlot]:
        return self._slots

    def placeholders(self) -> set[Tensor]:
        return self._placeholders

    def drop_copies(self) -> None:
        self._sharding.drop_copies()

    @contextmanager
    def during_backward(self, last: bool, alone: bool) -> Iterator[None]:
        sharding, reducing = self._sharding, last or self.always_reduces
        self._owed, self._scattered = True, False
        sharding.module.set_requires_gradient_sync(reducing)
        with ExitStack() as stack, waiting("the sharded backward", self._ranks.timeout):
            stack.enter_context(sharding.calls.during_backward(last))
            stack.enter_context(self._whole.during_backward(last, alone))
            # A model that has never run cannot be part of this backward.
            if has_run := any(unit.has_been_gathered for unit in sharding.units):
                sharding.gather_each_unit_once()
                if reducing:
                    self._fill_gaps(stack)
            try:
                yield
            except BaseException:
                sharding.root.start_over()
                raise
            if reducing and has_run:
                left = [slot.drop_zeros() or slot.grad is not None for slot in self._slots.values()]
                self._scattered = not any(left)

    @torch.no_grad()
    def reduce(self) -> None:
        if not self._owed:
            return
        self._owed = False
        sharding, collectives, device = self._sharding, self._ranks.collectives, self._ranks.device
        if not self._scattered:
            with ExitStack() as stack, waiting("the reduction of gradients", self._ranks.timeout):
                stack.enter_context(sharding.calls.during_backward(True))
                sharding.gather_each_unit_once()
                self._fill_gaps(stack)
                sharding.root.reduce_all_units()
        self.drop_copies()  # no stale copy may outlive the update
        self._reductions += 1
        if self._ranks.layout.tensor > 1 and self._reductions.bit_count() == 1:  # the host waits
            require_equal_gradients(sharding.module, collectives, self._ranks.layout.tensor)
        self._whole.reduce()
        used = [p not in self._placeholders for p in self._slots]
        self._placeholders.clear()
        # A rank that used every parameter needs neither an upload nor a read.
        flags = torch.ones(len(used), device=device) if all(used) else torch.tensor(used).float()
        anywhere = collectives.all_reduce(flags.to(device), "max")
        if not all(used):
            for parameter, is_used in zip(self._slots, anywhere.tolist(), strict=True):
                if not is_used:
                    parameter.grad = None
        if buffers := list(sharding.module.buffers()):
            copy_from_main(buffers, collectives, device)

    def _fill_gaps(self, stack: ExitStack) -> None:
        """Ranks must scatter the same gradients, so zeros stand for any that does not come."""
        for unit in self._sharding.units:
            slots = {r.sharded_param: self._slots[r.sharded_param] for r in unit.records}
            dtype = next((s.grad.dtype for s in slots.values() if s.grad is not None), None)
            for parameter, slot in slots.items():
                if slot.grad is not None:
                    self._placeholders.discard(parameter)
                elif parameter.requires_grad:
                    slot.hold_zeros(dtype)
                    stack.callback(slot.drop_zeros)
                    if parameter.grad is None:
                        self._placeholders.add(parameter)
                    if slot.requires_grad:
                        hook = functools.partial(self._arrive, parameter, parameter.grad)
                        stack.callback(slot.register_hook(hook).remove)

    def _arrive(self, parameter: nn.Parameter, total: Tensor | None, gradient: Tensor) -> None:
        if gradient is None:
            return
        self._placeholders.discard(parameter)
        self._slots[parameter].make_room(gradient)
        if total is not None:  # FSDP adds to it in a way that its version would not show
            torch.autograd.graph.increment_version(total)
