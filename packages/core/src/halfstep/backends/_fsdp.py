"""Sharding by FSDP2."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial

from halfstep._protocols import Collectives, GradientSlot
from halfstep._ranks.faults import waiting
from halfstep.backends._reducers import MeanReducer, copy_from_main
from halfstep.backends._shard_options import ShardOptions, parse_shard


class _Slot:
    """Where FSDP keeps a gradient that it has not reduced yet. It has no public name for that."""

    def __init__(self, fsdp_parameter: Any) -> None:
        self._owner = fsdp_parameter
        self._unsharded: Tensor = fsdp_parameter._unsharded_param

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
        options = parse_shard(shard)
        self._module: Any = module
        self._collectives, self._device, self._timeout = collectives, device, timeout
        if not _has_forward(module):
            raise ValueError(
                f"A {type(module).__name__} has no forward in which to gather its weights. "
                "Prepare its children, each as a model."
            )
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise ValueError(
                "Part of this model is sharded already. Models that share weights cannot be "
                "sharded apart: make them one module, and prepare that."
            )
        units = _choose_units(module, options, keep_fp32)
        for parameter in module.parameters():
            copy_from_main([parameter], collectives, device)
        copy_from_main(module.buffers(), collectives, device)

        scalars = [p for p in module.parameters() if p.ndim == 0]  # FSDP cannot split these
        self._scalars = MeanReducer(scalars, collectives, device)
        mesh = init_device_mesh(device.type, (collectives.world_size,))
        for unit, cast in units.items():
            policy = MixedPrecisionPolicy(
                param_dtype=dtype if cast else None,
                reduce_dtype=torch.float32 if cast else None,
                cast_forward_inputs=False,
            )
            fully_shard(
                unit,
                mesh=mesh,
                mp_policy=policy,
                reshard_after_forward=options.reshard_after_forward,
                ignored_params=set(scalars),
            )
            # On torch 2.8, gloo takes a request for the mean as one for the sum.
            unit.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
        self._slots = {p.sharded_param: _Slot(p) for unit in units for p in _gather_once(unit)}
        self.used: set[Tensor] = set()
        """The parameters that this rank gave a gradient, as opposed to a blank."""
        self._owed, self._overlapped = True, False

    def hidden_slots(self) -> Mapping[nn.Parameter, GradientSlot]:
        return self._slots

    @contextmanager
    def during_backward(self, last: bool, alone: bool) -> Iterator[None]:
        self._owed, self._overlapped = True, last
        self._module.set_requires_gradient_sync(last)
        with ExitStack() as stack, waiting("the sharded backward", self._timeout):
            stack.enter_context(self._scalars.during_backward(last, alone))
            absent = [
                p for p, s in self._slots.items() if last and s.requires_grad and s.grad is None
            ]
            blanks = {parameter: self._fill_blank(parameter, stack) for parameter in absent}
            self.used = {p for p in self._slots if p not in blanks or p.grad is not None}
            yield
        for parameter, blank in blanks.items():
            if self._slots[parameter].grad is blank:  # backward never came to this model
                self._slots[parameter].grad = None

    @torch.no_grad()
    def reduce(self) -> None:
        if not self._owed:
            return
        self._owed = False
        for unit in self._module.modules():
            getattr(unit, "reshard", lambda: None)()  # no stale copy may outlive the update
        self._scalars.reduce()
        local = [[s.grad is not None, p in self.used] for p, s in self._slots.items()]
        anywhere = self._collectives.all_reduce(torch.tensor(local).float().to(self._device), "max")
        # Reading costs a sync, and is needed only after an early close or with unused parameters.
        in_doubt = not self._overlapped or any(pending or not used for pending, used in local)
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
        hook = slot.register_hook(functools.partial(self._make_room, parameter, blank))
        stack.callback(hook.remove)
        return blank

    def _make_room(self, parameter: nn.Parameter, blank: Tensor, gradient: Tensor) -> None:
        self.used.add(parameter)
        slot = self._slots[parameter]
        if slot.grad is blank:
            slot.grad = blank.clone(memory_format=torch.contiguous_format)

    def _scatter(self, parameter: Any) -> None:
        slot = self._slots[parameter]
        local, slot.grad = slot.grad, None
        if local is None:
            local = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._device)
        share = local.to(parameter.dtype) / self._collectives.world_size
        with waiting("the reduction of gradients", self._timeout):
            total = DTensor.from_local(share, parameter.device_mesh, [Partial()])
            mean = total.redistribute(placements=parameter.placements)
        parameter.grad = mean if parameter.grad is None else parameter.grad + mean


def _gather_once(unit: Any) -> list[Any]:
    """FSDP's records of a unit's parameters, which are complete only after a first gather."""
    unit.unshard()
    unit.reshard()
    group = unit._get_fsdp_state()._fsdp_param_group
    return group.fsdp_params if group else []


def _choose_units(
    root: nn.Module, options: ShardOptions, keep_fp32: Collection[str]
) -> dict[nn.Module, bool]:
    """The modules to shard, children first, and whether each gathers its weights in 16 bits."""
    named = dict(root.named_modules())
    if options.wrap is None:
        chosen = set(_blocks(root))
    else:
        selects = options.selector()
        chosen = {module for name, module in named.items() if name and selects(name, module)}
        if not chosen:
            raise ValueError(f"shard's wrap={options.wrap!r} selects no module of this model.")
    wide: set[nn.Module] = set()
    if options.cast_parameters:
        wide = {module for name in keep_fp32 for module in root.get_submodule(name).modules()}
        wide |= {m for m in named.values() if isinstance(m, nn.modules.batchnorm._NormBase)}
        chosen |= {
            c
            for m in named.values()
            if m not in wide or not _has_forward(m)
            for c in m.children()
            if c in wide
        }

    uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False))

    def can_stand_alone(module: nn.Module) -> bool:
        """Tied weights must share a unit, so a module that lends one out stays with its parent."""
        own = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        return _has_forward(module) and bool(own) and all(uses[p] == n for p, n in own.items())

    units = [m for m in reversed(named.values()) if m in chosen and can_stand_alone(m)]
    # A wide module that stays with its parent keeps the parent's weights wide too.
    stranded = {m for m in wide & chosen if m not in units and list(m.parameters())}
    return {
        unit: options.cast_parameters and unit not in wide and stranded.isdisjoint(unit.modules())
        for unit in [*units, root]
    }


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers: a transformer's blocks, a ResNet's stages."""
    for child in module.children():
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and _has_forward(child):
            yield child
        else:
            yield from _blocks(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
