"""What halfstep needs of FSDP2 that has no public name. Each use is checked for when it wraps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._errors import HalfstepError

_OF_A_STATE = (
    "_training_state",
    "_lazy_init",
    "_pre_forward",
    "_post_forward",
    "_root_post_backward_final_callback",
)
_OF_A_GROUP = ("fsdp_params", "lazy_init", "is_unsharded", "mesh_info", "post_forward_mesh_info")
_OF_A_PARAMETER = (
    *("sharded_param", "unsharded_accumulated_grad", "reset_sharded_param"),
    *("unsharded_param", "accumulate_unsharded_grad_if_needed"),
)


class Unit:
    """A module that `fully_shard` has wrapped, with the parameters that it gathers together."""

    def __init__(self, module: Any) -> None:
        _require(module, "_get_fsdp_state")
        self.module, self.state = module, module._get_fsdp_state()
        _require(self.state, *_OF_A_STATE)
        if hasattr(self.state, "_fsdp_param_groups"):
            self._groups = list(self.state._fsdp_param_groups)
        else:
            _require(self.state, "_fsdp_param_group")
            self._groups = [group for group in [self.state._fsdp_param_group] if group]
        for group in self._groups:
            _require(group, *_OF_A_GROUP)
        self.records = [record for group in self._groups for record in group.fsdp_params]
        for record in self.records:
            _require(record, *_OF_A_PARAMETER)

    @property
    def meshes(self) -> list[Any]:
        return [group.mesh_info.mesh for group in self._groups]

    @property
    def is_idle(self) -> bool:
        """Whether it is in neither a forward nor a backward."""
        return self.state._training_state.name == "IDLE"

    @property
    def is_gathered(self) -> bool:
        return all(group.is_unsharded for group in self._groups)

    @property
    def has_been_gathered(self) -> bool:
        return any(gathered_copy(record) is not None for record in self.records)

    @property
    def reshards_after_forward(self) -> bool:
        return all(group.post_forward_mesh_info is not None for group in self._groups)

    def take_up_parameters(self) -> None:
        """Use the shards that the modules hold now, in place of those that FSDP made."""
        for record in self.records:
            record.reset_sharded_param()
            if (
                gathered_copy(record) is not None
                and record.orig_dtype != record.sharded_param.dtype
            ):
                raise HalfstepError(
                    "A model that you sharded with fully_shard cannot change its dtype once it has "
                    "run. Prepare it together with its optimizer, before its first forward."
                )
        for group in self._groups:
            group.lazy_init()

    # The rest is for the root.

    def begin_forward(self) -> None:
        self.state._pre_forward(self.module, (), {})

    def end_forward(self, outputs: Any) -> Any:
        return self.state._post_forward(self.module, (), outputs)

    @contextmanager
    def staying_gathered(self) -> Iterator[None]:
        self.state._lazy_init()  # which may choose this setting
        before = [group.post_forward_mesh_info for group in self._groups]
        for group in self._groups:
            group.post_forward_mesh_info = None
        try:
            yield
        finally:
            for group, setting in zip(self._groups, before, strict=True):
                group.post_forward_mesh_info = setting

    def start_over(self) -> None:
        """After a backward that raised. An older torch cannot, and would go on half way through."""
        if hasattr(self.module, "reset_iter_state"):
            self.module.reset_iter_state()
        else:
            self.module.register_forward_pre_hook(_refuse_to_go_on, prepend=True)

    def reduce_all_units(self) -> None:
        """What the end of a backward does."""
        self.module.set_requires_gradient_sync(True)
        self.state._lazy_init()
        self.state._root_post_backward_final_callback()


class Slot:
    """Where FSDP keeps a gradient that it has not reduced yet. It is a `GradientSlot`."""

    def __init__(self, record: Any, as_gathered: Callable[[Tensor, Any], Tensor]) -> None:
        self.record, self._as_gathered = record, as_gathered
        self._blank: Tensor | None = None

    @property
    def requires_grad(self) -> bool:
        """The copy's own flag dates from its last gather, as under PEFT's `disable_adapter`."""
        copy = gathered_copy(self.record)
        return copy is not None and (copy.requires_grad or self.record.sharded_param.requires_grad)

    @property
    def grad(self) -> Tensor | None:
        held, copy = self.record.unsharded_accumulated_grad, gathered_copy(self.record)
        if held is None or held is self._blank:
            return None if copy is None else copy.grad
        return held

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.record.unsharded_accumulated_grad = value
        if (copy := gathered_copy(self.record)) is not None:
            copy.grad = None

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        return self.record.unsharded_param.requires_grad_().register_hook(hook)

    def own_part(self, whole: Tensor) -> Tensor:
        """A whole gradient as this slot would hold it, which tensor parallelism may cut."""
        part = self._as_gathered(whole, self.record.sharded_param)
        return part if part is whole else part.clone()  # a view would keep the rest alive

    def hold_zeros(self, dtype: torch.dtype | None) -> None:
        """Zeros that take no memory, which FSDP reduces if no gradient comes."""
        copy = self.record.unsharded_param
        local = getattr(copy, "_local_tensor", copy)
        zeros = torch.zeros((), dtype=dtype or copy.dtype, device=copy.device).expand(local.shape)
        if local is not copy:
            from torch.distributed.tensor import DTensor

            spread = copy.device_mesh, copy.placements
            zeros = DTensor.from_local(zeros, *spread, shape=copy.shape, stride=copy.stride())
        self.grad = self._blank = zeros

    def make_room(self, gradient: Tensor) -> None:
        """The zeros stay only to widen the gradient, since a unit reduces in one dtype."""
        blank = self._blank
        if self.drop_zeros() and blank is not None and blank.dtype != gradient.dtype:
            self.record.unsharded_accumulated_grad = torch.zeros_like(gradient, dtype=blank.dtype)

    def drop_zeros(self) -> bool:
        """Whether they were still there."""
        blank, self._blank = self._blank, None
        if blank is None or self.record.unsharded_accumulated_grad is not blank:
            return False
        self.record.unsharded_accumulated_grad = None
        return True


def _refuse_to_go_on(*_: object) -> None:
    raise HalfstepError(
        f"On torch {torch.__version__}, a sharded model cannot go on after a backward that raised. "
        "Restart from a checkpoint, or upgrade torch."
    )


def gathered_copy(record: Any) -> nn.Parameter | None:
    """FSDP makes it at the first gather, and afterwards only frees and refills its memory."""
    return getattr(record, "unsharded_param", None)


def _require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if name not in dir(owner)]:
        raise HalfstepError(
            f"In torch {torch.__version__}, FSDP's {type(owner).__name__} has no "
            f"{', '.join(missing)}, which sharding needs. Upgrade halfstep, or use an older torch."
        )
