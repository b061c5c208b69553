"""Defaults for every operation of a backend, so that a subclass says only how it differs."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._devices import device_of_this_rank, synchronize
from halfstep._precision import AUTOCAST_DTYPES, Precision, parse_precision
from halfstep._protocols import Collectives, Reducer, Scaler
from halfstep._ranks import slurm
from halfstep._shards import is_sharded
from halfstep.backends._cpu_fp16 import complete_autocast
from halfstep.backends._fp16_autocast import fp16_autocast
from halfstep.backends._process_group import ProcessGroupCollectives
from halfstep.backends._reducers import SoloReducer
from halfstep.backends._repair import Repair
from halfstep.backends._scalers import DynamicScaler, NullScaler
from halfstep.backends._shard_options import parse_shard

T = TypeVar("T")


class EagerBackend:
    """A backend for a `torch.device` type. `Backend` and `OptionalBackend` document the members.

    `timeout` is how many seconds a collective may wait, and `ddp` holds DDP's keyword arguments.
    """

    name: str
    device_type: str
    precisions: tuple[Precision, ...] = ("bf16", "fp16", "fp32")
    process_group: str = "gloo"
    priority: ClassVar[int] = 0
    toy_options: ClassVar[Mapping[str, Any]] = {}
    shard_options: ClassVar[Mapping[str, Any]] = {}
    fused_optimizers = True
    lazy = False

    def __init__(
        self,
        precision: object = None,
        *,
        timeout: float | None = None,
        ddp: Mapping[str, Any] | None = None,
    ) -> None:
        self.precision = self.precisions[0] if precision is None else parse_precision(precision)
        if self.precision not in self.precisions:
            raise ValueError(
                f"The {self.name} backend cannot serve {self.precision}. "
                f"Choose from {', '.join(self.precisions)}."
            )
        self._timeout = timeout
        self._ddp_options = dict(ddp or {})
        if self._ddp_options:
            from halfstep.backends._ddp import check_options

            check_options(self._ddp_options)
        slurm.adopt()
        self.device = self.select_device()
        self.collectives = self.connect(timeout)
        if self.precision == "fp16" and self.device.type == "cpu":
            complete_autocast()

    @classmethod
    def unavailable(cls) -> str | None:
        return None

    @classmethod
    def describe(cls) -> dict[str, str]:
        return {}

    def select_device(self) -> torch.device:
        """This rank's device. It runs before `connect`."""
        return device_of_this_rank(self.device_type)

    def connect(self, timeout: float | None) -> Collectives:
        """Join the other ranks, if there are any."""
        return ProcessGroupCollectives(self.process_group, self.device, timeout)

    def caveat(self) -> str | None:
        return None

    def dry_run(self) -> bool:
        return False

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        if self.precision == "fp16":
            return fp16_autocast(self.device.type)
        # The weight cache goes stale after an update, and drops gradients after a no_grad use.
        dtype = AUTOCAST_DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype=dtype, cache_enabled=False)

    def make_scaler(self, **settings: float) -> Scaler:
        # Built either way, so that wrong settings fail at every precision.
        scaler = DynamicScaler(self.collectives, **settings)
        return scaler if self.precision == "fp16" else NullScaler()

    def place(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> nn.Module:
        repair = Repair(module)
        module = module.to(self.device)
        repair.restore_ties(module)
        return module

    def convert(self, module: nn.Module, keep_fp32: Collection[str] = ()) -> None:
        pass

    def __init_subclass__(cls, **options: Any) -> None:
        """An inherited `convert` cannot stand for a `place` of the subclass's own."""
        super().__init_subclass__(**options)
        if "place" in vars(cls) and "convert" not in vars(cls):
            cls.convert = None  # type: ignore[method-assign, assignment]

    def distribute(
        self, module: nn.Module, shard: Any = False, keep_fp32: Collection[str] = ()
    ) -> Reducer:
        if self.collectives.world_size == 1:
            return SoloReducer()
        if shard or any(map(is_sharded, module.parameters())):
            from halfstep.backends._sharding.mesh import Ranks
            from halfstep.backends._sharding.model import sharding_of
            from halfstep.backends._sharding.reducer import ShardReducer

            options = parse_shard(shard)
            layout = options.layout(self.collectives.world_size)
            ranks = Ranks(self.collectives, self.device, layout, self._timeout)
            sharding = sharding_of(module, ranks, AUTOCAST_DTYPES[self.precision], options)
            sharding.after_sharding = self.after_sharding
            return ShardReducer(sharding, keep_fp32)
        from halfstep.backends._ddp import DdpReducer

        return DdpReducer(module, self.collectives, self.device, self._ddp_options, self._timeout)

    def after_sharding(self, module: nn.Module, shards: int) -> None:
        """Runs whenever FSDP2 has cut a model or its copy into `shards`, before any gather."""

    def tune(self, module: nn.Module, optimizer: Optimizer) -> None:
        pass

    def compile(self, module: nn.Module, **options: Any) -> Callable[..., Any]:
        from torch._functorch import config

        compiled: Callable[..., Any] = torch.compile(module, **options)
        if not hasattr(config, "backward_pass_autocast"):
            return compiled

        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            # Otherwise backward is traced under autocast, which lowers fp32 regions too.
            with config.patch(backward_pass_autocast="off"):
                return compiled(*args, **kwargs)

        return forward

    def checkpoint(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        from torch.utils.checkpoint import checkpoint

        return checkpoint(function, *args, use_reentrant=False, **kwargs)

    def transfer(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def prefetch(self, batches: Iterator[T], move: Callable[[T], T]) -> Iterator[T]:
        return map(move, batches)

    def flush(self, wait: bool = False) -> None:
        if wait:
            synchronize(self.device)

    @functools.cached_property
    def asynchronous(self) -> bool:
        return self.device.type != "cpu"

    def read_later(self, tensor: Tensor) -> Callable[[], list[float]]:
        copy = tensor.to("cpu", non_blocking=True)
        wait = _mark_progress(tensor.device)

        def read() -> list[float]:
            wait()
            return copy.tolist()

        return read

    def compile_count(self) -> int | None:
        return None

    def seed(self, seed: int) -> None:
        """Nothing by default: `torch.manual_seed` reaches every device that torch knows."""

    def state_dict(self) -> dict[str, Any]:
        generator = torch.get_device_module(self.device)
        if not hasattr(generator, "get_rng_state"):
            return {}
        return {"rng": generator.get_rng_state(self.device)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "rng" in state:
            torch.get_device_module(self.device).set_rng_state(state["rng"], self.device)


def _mark_progress(device: torch.device) -> Callable[[], object]:
    """A function that waits for what the device has been given so far."""
    if _has_events(device):
        event = torch.Event(device)
        event.record()
        return event.synchronize
    return functools.partial(synchronize, device)


@functools.cache
def _has_events(device: torch.device) -> bool:
    try:
        event = torch.Event(device)
        event.record()
        event.synchronize()
    except RuntimeError:
        return False
    return True
