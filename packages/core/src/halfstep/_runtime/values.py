"""Where a model's values come from as it is prepared: from rank 0, or from its own rules."""

import sys

import torch
from torch import Tensor, nn

from halfstep._protocols import Backend, optional
from halfstep._ranks.exchange import by_rank, exchange
from halfstep._runtime.initialisation import empty_tensors, initialise
from halfstep._shards import is_sharded
from halfstep.backends import _filling
from halfstep.backends._repair import Repair


class Values:
    def __init__(self, module: nn.Module, backend: Backend, shard: bool) -> None:
        """It takes the values out of a model that is to be sharded, so that none is copied."""
        self._backend = backend
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for layer in module.modules() if fsdp else ():
            if isinstance(layer, fsdp.FSDPModule):  # type: ignore[union-attr]
                layer.reshard()
        parameters, self._repair = list(module.parameters()), Repair(module)
        self.taken_out = (
            backend.collectives.world_size > 1
            and (shard or any(map(is_sharded, parameters)))
            and optional(backend, "convert") is not None
            and all(p.grad is None for p in parameters)
        )
        self._empty = {} if backend.device.type == "meta" else empty_tensors(module)
        self._seed = int(torch.randint(2**62, (), device="cpu")) if self._empty else 0
        if self.taken_out:
            self._agree(module)
        self._taken = _filling.empty_out(module) if self.taken_out else {}

    def make_real(self, module: nn.Module) -> None:
        """For a model that is placed whole."""
        if self._empty:
            _filling.allocate(module, self._device)
            self._initialise(module)

    def fill_shards(self, module: nn.Module) -> None:
        if not self.taken_out:
            return
        self._initialise(module)
        for name, whole in self._taken.items():
            if name not in self._empty:
                target = module.get_parameter(name)
                _filling.fill_from_main(target, whole, self._backend.collectives)

    def put_back(self, module: nn.Module) -> None:
        _filling.put_back(module, self._taken)

    def successors(self, module: nn.Module) -> dict[Tensor, Tensor]:
        """What each of the parameters that the model came with has become."""
        return self._repair.restore_ties(module)

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if self._backend.lazy else self._backend.device

    def _initialise(self, module: nn.Module) -> None:
        if self._empty:
            initialise(module, self._empty, self._seed, self._device)

    def _agree(self, module: nn.Module) -> None:
        """Rank 0's model counts, so the others may have built theirs empty."""
        shapes = {name: tuple(p.shape) for name, p in module.named_parameters()}
        empty = {} if self._backend.collectives.rank else self._empty
        ranks = exchange(self._backend.collectives, "prepare", (shapes, empty, self._seed))
        for name in {name: None for theirs, *_ in ranks for name in theirs}:
            if len(set(found := [theirs.get(name, "absent") for theirs, *_ in ranks])) > 1:
                raise ValueError(
                    f"The ranks have built different models: {name} is {by_rank(found)}. Build "
                    "the same one on every rank."
                )
        _, self._empty, self._seed = ranks[0]
