"""Sharding by FSDP2."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial

from halfstep._protocols import Collectives, GradientSlot
from halfstep._ranks import calls
from halfstep._ranks.faults import waiting
from halfstep.backends._fsdp_calls import CheckedCalls
from halfstep.backends._fsdp_removal import Traces, shards_hidden
from halfstep.backends._fsdp_units import choose_units, has_forward
from halfstep.backends._reducers import beside_the_model, copy_from_main, sparse_weights
from halfstep.backends._repair import Repair
from halfstep.backends._shard_options import parse_shard


class _Slot:
    """Where FSDP keeps a gradient that it has not reduced yet. It has no public name for that."""

    def attach(self, fsdp_parameter: Any) -> "_Slot":
        self._owner = fsdp_parameter
        self._unsharded: Tensor = fsdp_parameter._unsharded_param
        return self

    @property
    def requires_grad(self) -> bool:
        return self._unsharded.requires_grad

    @property
    def grad(self) -> Tensor | None:
        accumulated = self._owner.unsharded_accumulated_grad
        return self._unsharded.grad if accumulated is None else accumulated

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._owner.unsharded_accumulated_grad, self._unsharded.grad = value, None

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        return self._unsharded.register_hook(hook)


class ShardReducer:
    def __init__(
        self,
        module: nn.Module,
        collectives: Collectives,
        device: torch.device,
        dtype: torch.dtype,
        shard: Any,
        keep_fp32: Collection[str],
        timeout: float | None,
    ) -> None:
        self._module: Any = module
        self._options, self._dtype = parse_shard(shard), dtype
        self._collectives, self._device, self._timeout = collectives, device, timeout
        if not has_forward(module):
            raise ValueError(
                f"A {type(module).__name__} has no forward in which to gather its weights. "
                "Prepare its children, each as a model."
            )
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise ValueError(
                "Part of this model is sharded already. Models that share weights cannot be "
                "sharded apart: make them one module, and prepare that."
            )
        self._mesh = init_device_mesh(device.type, (collectives.world_size,))
        self._slots: dict[Any, _Slot] = {}
        self._placeholders: set[Tensor] = set()
        self._traces: Traces | None = None
        self._owed, self._overlapped = True, False
        self.refresh(keep_fp32)

    def refresh(self, keep_fp32: Collection[str]) -> None:
        """FSDP fixes its units and dtypes for good, so a model that has changed is wrapped anew.

        The shards that exist stay as they are, and nothing is gathered.
        """
        module = self._module
        units = choose_units(module, self._options, keep_fp32)
        if self._traces is not None:
            self._traces.remove()
        whole = [p for p in module.parameters() if not isinstance(p, DTensor)]
        for parameter in whole:
            copy_from_main([parameter], self._collectives, self._device)
        copy_from_main(module.buffers(), self._collectives, self._device)
        # FSDP can neither split a scalar nor reduce a sparse gradient.
        sparse = sparse_weights(module)
        odd = _fp32_among_16_bits(units)
        replicated = [p for p in whole if p.ndim == 0 or p in sparse or p in odd]
        self._replicated = beside_the_model(replicated, module, self._collectives, self._device)

        earlier, self._traces = self._slots, Traces(module)
        unreduced = {p: slot.grad for p, slot in earlier.items()} | {p: p.grad for p in whole}
        repair = Repair(module)
        with shards_hidden(module):
            for unit, cast in units.items():
                self._shard(unit, cast, set(replicated))
        self._calls = CheckedCalls(module, units, self._device, self._timeout)
        records = [record for unit in units for record in _gather_once(unit)]
        self._traces.finish()
        self._units = list(units)
        self._slots = {
            each.sharded_param: earlier.get(each.sharded_param, _Slot()).attach(each)
            for each in records
        }
        for old, new in repair.restore_ties(module).items():
            if new in self._slots:
                self._slots[new].grad = unreduced.get(old)
        self._owed, self._overlapped = True, False

    def _shard(self, unit: Any, cast: bool, replicated: set[Any]) -> None:
        policy = MixedPrecisionPolicy(
            param_dtype=self._dtype if cast else None,
            reduce_dtype=torch.float32 if cast else None,
            cast_forward_inputs=False,
        )
        fully_shard(
            unit,
            mesh=self._mesh,
            mp_policy=policy,
            reshard_after_forward=self._options.reshard_after_forward,
            ignored_params=replicated,
        )
        # On torch 2.8, gloo takes a request for the mean as one for the sum.
        unit.set_force_sum_reduction_for_comms(True)

    def hidden_slots(self) -> Mapping[nn.Parameter, GradientSlot]:
        return self._slots

    def placeholders(self) -> set[Tensor]:
        return self._placeholders

    def drop_copies(self) -> None:
        for unit in self._units:
            unit.reshard()  # type: ignore[operator]

    @contextmanager
    def during_backward(self, last: bool, alone: bool) -> Iterator[None]:
        self._owed, self._overlapped = True, last
        self._module.set_requires_gradient_sync(last)
        with ExitStack() as stack, waiting("the sharded backward", self._timeout):
            stack.enter_context(self._calls.during_backward(last))
            stack.enter_context(self._replicated.during_backward(last, alone))
            blanks = {}
            for parameter, slot in self._slots.items() if last else ():
                if slot.grad is not None:
                    self._placeholders.discard(parameter)
                elif parameter.requires_grad:
                    blanks[parameter] = self._fill_blank(parameter, stack)
            yield
        for parameter, blank in blanks.items():
            if self._slots[parameter].grad is blank:  # backward never came to this model
                self._slots[parameter].grad = None

    @torch.no_grad()
    def reduce(self) -> None:
        if not self._owed:
            return
        self._owed = False
        self.drop_copies()  # no stale copy may outlive the update
        self._replicated.reduce()
        local = [
            [slot.grad is not None, p not in self._placeholders and _has_all_it_can(p)]
            for p, slot in self._slots.items()
        ]
        self._placeholders.clear()
        # The host waits only after an early close, or with unused parameters.
        in_doubt = not self._overlapped or any(pending or not used for pending, used in local)
        if in_doubt:
            flags = torch.tensor(local).float().to(self._device)
        else:
            flags = torch.arange(2.0, device=self._device).repeat(len(local), 1)
        anywhere = self._collectives.all_reduce(flags, "max")
        for parameter, (pending, used) in zip(
            self._slots, anywhere.tolist() if in_doubt else local, strict=True
        ):
            if pending:
                self._scatter(parameter)
            elif not used:
                parameter.grad = None
        if buffers := list(self._module.buffers()):
            copy_from_main(buffers, self._collectives, self._device)

    def _fill_blank(self, parameter: nn.Parameter, stack: ExitStack) -> Tensor:
        """Ranks must scatter the same gradients, so an absent one is zeros that take no memory."""
        slot = self._slots[parameter]
        blank = torch.zeros((), dtype=parameter.dtype, device=self._device).expand(parameter.shape)
        slot.grad = blank
        if parameter.grad is None:
            self._placeholders.add(parameter)
        hook = slot.register_hook(functools.partial(self._make_room, parameter, blank))
        stack.callback(hook.remove)
        return blank

    def _make_room(self, parameter: nn.Parameter, blank: Tensor, gradient: Tensor) -> None:
        self._placeholders.discard(parameter)
        slot = self._slots[parameter]
        if slot.grad is blank:
            slot.grad = blank.clone(memory_format=torch.contiguous_format)

    def _scatter(self, parameter: Any) -> None:
        slot = self._slots[parameter]
        local, slot.grad = slot.grad, None
        if local is None:
            local = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._device)
        share = local.to(parameter.dtype) / self._collectives.world_size
        calls.check("the reduction of gradients", share, self._timeout)
        with waiting("the reduction of gradients", self._timeout):
            total = DTensor.from_local(share, parameter.device_mesh, [Partial()])
            mean = total.redistribute(placements=parameter.placements)
        parameter.grad = mean if parameter.grad is None else parameter.grad + mean


def _fp32_among_16_bits(units: Collection[nn.Module]) -> set[Tensor]:
    """The parameters that train in one unit must share a dtype. Children come first."""
    taken: set[Tensor] = set()
    odd: set[Tensor] = set()
    for unit in units:
        own = {p for p in unit.parameters() if p.requires_grad} - taken
        taken |= own
        if any(p.dtype.itemsize == 2 for p in own):
            odd |= {p for p in own if p.dtype is torch.float32}
    return odd


def _has_all_it_can(parameter: Tensor) -> bool:
    return parameter.grad is not None or not parameter.requires_grad


def _gather_once(unit: Any) -> list[Any]:
    """FSDP's records of a unit's parameters, which are complete only after a first gather."""
    unit.unshard()
    unit.reshard()
    group = unit._get_fsdp_state()._fsdp_param_group
    return group.fsdp_params if group else []
