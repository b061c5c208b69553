"""Shards a model with FSDP2, or adopts one that the user has sharded."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from halfstep._blocks import has_forward
from halfstep._declared import declared_fp32
from halfstep._errors import HalfstepError
from halfstep._shards import is_sharded
from halfstep._tree import map_tensors
from halfstep.backends import _filling
from halfstep.backends._reducers import copy_from_main
from halfstep.backends._repair import Repair, adopt
from halfstep.backends._shard_options import SHARDING, ShardOptions
from halfstep.backends._sharding import methods, tensor_parallel
from halfstep.backends._sharding.calls import CheckedCalls
from halfstep.backends._sharding.internals import Unit
from halfstep.backends._sharding.mesh import Ranks
from halfstep.backends._sharding.removal import Traces
from halfstep.backends._sharding.units import choose_units, left_whole


class Sharding:
    """How one model is sharded. Its units refer to this, so that a copy of it needs no job."""

    calls: CheckedCalls
    after_sharding: Callable[[nn.Module, int], None]

    def __init__(
        self, module: Any, ranks: Ranks, dtype: torch.dtype, options: ShardOptions
    ) -> None:
        if not has_forward(module):
            raise ValueError(
                f"A {type(module).__name__} has no forward in which to gather its weights. "
                "Prepare its children, each as a model."
            )
        self.module, self.ranks, self.options, self._dtype = module, ranks, options, dtype
        self.save_pretrained: Any = getattr(type(module), "save_pretrained", None)
        """`rt.prepare` replaces it with one that can save shards."""
        self.units: list[Unit] = []
        self._keep_fp32: Collection[str] = ()
        self._traces: Traces | None = None
        self._shapes: dict[str, torch.Size] = {}
        self._in_method = False
        self._is_adopted = _check_for_adoption(module, ranks)
        if self._is_adopted and (options.wrap or options.plan or options.cast_parameters):
            raise ValueError(
                "This model keeps the settings that you gave fully_shard. Leave wrap, plan and "
                "cast_parameters out of shard=, or do not call fully_shard yourself."
            )

    @property
    def root(self) -> Unit:
        return self.units[-1]

    def wrap(self, keep_fp32: Collection[str]) -> dict[Tensor, Tensor]:
        """Shard what is whole, and return each old parameter's successor.

        Shards that exist stay as they are. A meta parameter gets memory, but no value.
        """
        module, ranks, repair = self.module, self.ranks, Repair(self.module)
        self._keep_fp32 = keep_fp32
        values = self._adopt() if self._is_adopted else self._wrap_anew()
        for name, old in values.items():
            if not old.is_meta:
                _filling.fill_from_main(module.get_parameter(name), old, ranks.collectives)
        copy_from_main(module.buffers(), ranks.collectives, ranks.device)
        return repair.restore_ties(module)

    def run_method(self, method: Callable[[], Any], on_first_layer: Callable[[], None]) -> Any:
        def begin() -> None:
            on_first_layer()
            self._before_inference()

        if self._in_method or not self.root.is_idle:  # which has gathered the root's weights
            return method()
        self._in_method = True
        try:
            return methods.run(method, self.units, self.ranks, self.calls, begin)
        finally:
            self._in_method = False

    def drop_copies(self) -> None:
        for unit in self.units:
            unit.module.reshard()

    def gather_each_unit_once(self) -> None:
        """FSDP's backward looks at the gathered copies of all units, also of those never called."""
        for unit in self.units:
            if unit.records and not unit.has_been_gathered:
                with torch.inference_mode(False), torch.no_grad():
                    unit.module.unshard()
                    unit.module.reshard()

    def _before_inference(self, *_: Any) -> None:
        """FSDP keeps the tensors of its first gather, and inference tensors cannot train."""
        if torch.is_inference_mode_enabled():
            self.gather_each_unit_once()

    def as_gathered(self, whole: Tensor, shard: Any) -> Tensor:
        """A tensor of the whole parameter's shape, spread as the parameter is in a forward."""
        if shard.device_mesh.ndim == self.ranks.data_mesh.ndim:
            return whole
        spread = self.ranks.tensor_mesh, shard.placements[-1:]
        return distribute_tensor(whole, *spread, src_data_rank=None)

    def copy_model(self, memo: dict[int, Any]) -> nn.Module:
        """A copy that is sharded alike. Each rank copies its own shards."""
        if self._traces is None:
            raise HalfstepError(
                "A model that you sharded with fully_shard cannot be copied. Copy it before that "
                "call, or leave the sharding to Runtime(shard=True)."
            )
        self.drop_copies()
        for shard in filter(is_sharded, self.module.parameters()):
            memo.setdefault(id(shard), nn.Parameter(shard.detach().clone(), shard.requires_grad))
        with self._traces.hidden():
            twin = copy.deepcopy(self.module, memo)
        sharding = copy.copy(self)
        sharding.module, sharding._traces = twin, None
        names = {module: name for name, module in self.module.named_modules()}
        units = {twin.get_submodule(names[unit]): cast for unit, cast in self._casts.items()}
        sharding._shard(units, {p for p in twin.parameters() if not is_sharded(p)})
        return twin

    def _wrap_anew(self) -> dict[str, Tensor]:
        """FSDP fixes its units and dtypes for good, so it first comes off a model that has it."""
        module, ranks = self.module, self.ranks
        units = choose_units(module, self.options, self._keep_fp32)
        whole = left_whole(module, units)
        if self.options.cast_parameters:  # which must not reach these
            declared = declared_fp32(module, self._dtype)
            whole |= {p for u in units if units[u] for p in _own_parameters(u, units)} & declared
        styles = tensor_parallel.choose_styles(module, self.options, whole)
        if self._traces is not None:
            self._traces.remove()
        # A shard can find itself beside another dtype, once an optimizer has come.
        joined = {p: _joined(p) for p in module.parameters() if p in whole and is_sharded(p)}
        adopt(module, joined)
        whole = {joined.get(p, p) for p in whole}
        values = self._empty_out(whole)
        if styles:
            tensor_parallel.apply(module, styles, ranks.tensor_mesh)
        self._shard(units, whole)
        return values

    def _empty_out(self, whole: set[Tensor]) -> dict[str, Tensor]:
        values = _filling.empty_out(self.module, but=whole)
        for parameter in self.module.parameters():
            if not (parameter.is_meta or is_sharded(parameter) or parameter in whole):
                # A quantized one, say, which FSDP cuts by itself.
                copy_from_main([parameter], self.ranks.collectives, self.ranks.device)
        return values

    def _shard(self, units: dict[nn.Module, bool], whole: set[Any]) -> None:
        module = self.module
        self._casts, self._traces = units, Traces(module)
        # FSDP is shown meta parameters in place of the shards that exist, and takes those up after.
        shards = {n: p for n, p in module.named_parameters() if is_sharded(p) and not p.is_meta}
        stand_ins = {p: self.as_gathered(_filling.meta_like(p), p) for p in shards.values()}
        adopt(module, {p: nn.Parameter(each, p.requires_grad) for p, each in stand_ins.items()})
        for unit, cast in units.items():
            policy = MixedPrecisionPolicy(
                param_dtype=self._dtype if cast else None,
                reduce_dtype=torch.float32 if cast else None,
                cast_forward_inputs=False,
            )
            unit.register_forward_hook(_without_views)
            fully_shard(
                unit,
                mesh=self.ranks.data_mesh,
                mp_policy=policy,
                reshard_after_forward=self.options.reshard_after_forward,
                ignored_params=whole,
            )
        _filling.put_back(module, shards)
        self._take_up_units()
        self._traces.finish()

    def _adopt(self) -> dict[str, Tensor]:
        """The user's settings stay. A layer that is added later is whole on every rank."""
        module, values = self.module, dict[str, Tensor]()
        shapes = {name: p.shape for name, p in module.named_parameters() if is_sharded(p)}
        if changed := [name for name, shape in self._shapes.items() if shapes.get(name) != shape]:
            raise HalfstepError(
                f"{changed[0]} has been replaced in a model that you sharded with fully_shard. "
                "Make the change before that call, or leave the sharding to Runtime(shard=True)."
            )
        self._shapes = shapes
        if self.units:
            for unit in self.units:
                unit.take_up_parameters()
            return values
        if not isinstance(module, FSDPModule):
            meshes = [mesh for unit in _units_in(module) for mesh in unit.meshes]
            whole: set[Any] = {p for p in left_whole(module, [module]) if not is_sharded(p)}
            values = self._empty_out(whole)
            mesh = next(iter(meshes), self.ranks.data_mesh)
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        self._take_up_units()
        return values

    def _take_up_units(self) -> None:
        module, ranks = self.module, self.ranks
        _filling.allocate(module, ranks.device)
        if not self._is_adopted:
            self.after_sharding(module, ranks.layout.shard)
        module.__class__ = _with_our_methods(type(module))
        self.units = _units_in(module)
        for unit in self.units:
            vars(unit.module)[SHARDING] = self
            # On torch 2.8, gloo takes a request for the mean as one for the sum.
            unit.module.set_force_sum_reduction_for_comms(True)
            unit.take_up_parameters()
        module.register_forward_pre_hook(
            torch.compiler.disable(self._before_inference), prepend=True
        )
        modules = [unit.module for unit in self.units]
        self.calls = CheckedCalls(module, modules, ranks.device, ranks.timeout)


def sharding_of(
    module: nn.Module, ranks: Ranks, dtype: torch.dtype, options: ShardOptions
) -> Sharding:
    """A copy of a prepared model, or a released one, has its sharding already."""
    known = vars(module).get(SHARDING)
    if known is None or known.module is not module or known.ranks.layout != ranks.layout:
        return Sharding(module, ranks, dtype, options)
    known.options, known._dtype = options, dtype
    return known


def _units_in(root: nn.Module) -> list[Unit]:
    """The root's comes last. Modules that `fully_shard` was given as a list are one unit."""
    units = (Unit(each) for each in reversed([*root.modules()]) if isinstance(each, FSDPModule))
    return list({unit.state: unit for unit in units}.values())


def _check_for_adoption(module: nn.Module, ranks: Ranks) -> bool:
    """Whether the user has sharded some of the model."""
    units = _units_in(module)
    managed, shards = sum(len(u.records) for u in units), sum(map(is_sharded, module.parameters()))
    if shards > managed or any(SHARDING in vars(unit.module) for unit in units):
        raise ValueError(
            "Part of this model is sharded already. Models that share weights cannot be sharded "
            "apart: make them one module, and prepare that. A wrapper around a copy of a prepared "
            "model needs no preparing, and rt.register saves it. For tensor parallelism, pass your "
            "plan as shard={'tensor': n, 'plan': plan}."
        )
    for mesh in (mesh for unit in units for mesh in unit.meshes):
        ranks.require_one_of_each_stream(mesh)
    return bool(units)


def _own_parameters(unit: nn.Module, units: Collection[nn.Module]) -> set[Tensor]:
    inner = (each for each in unit.modules() if each is not unit and each in units)
    return set[Tensor](unit.parameters()).difference(*(each.parameters() for each in inner))


def _joined(shard: Any) -> Tensor:
    return nn.Parameter(shard.detach().full_tensor(), shard.requires_grad)


def _without_views(unit: nn.Module, args: Any, outputs: Any) -> Any:
    """FSDP hooks a unit's outputs, and a view loses its hooks to an operation in place."""
    return map_tensors(lambda t: t.clone() if t.requires_grad and t._is_view() else t, outputs)


def _with_our_methods(fsdp_class: type) -> type:
    """A twin of the class that FSDP has given the root, since FSDP shares that one among models."""
    members: dict[str, Any] = {"__deepcopy__": _deepcopy}
    if hasattr(fsdp_class, "save_pretrained"):
        members["save_pretrained"] = _save_pretrained
    if inspect.isfunction(generate := getattr(fsdp_class, "generate", None)):
        members["generate"] = _also_unwrapped(generate)
    return type(fsdp_class.__name__, fsdp_class.__bases__, members)


def _also_unwrapped(generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def sharded(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "generation_config"):
            # Ranks that have finished go on serving the others, so transformers need not wait.
            kwargs.setdefault("synced_gpus", False)
        call = functools.partial(generate, self, *args, **kwargs)
        return vars(self)[SHARDING].run_method(call, lambda: None)

    return sharded


def _deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
    return vars(self)[SHARDING].copy_model(memo)


def _save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return vars(self)[SHARDING].save_pretrained(self, *args, **kwargs)
