"""Keeps the ranks of a tensor-parallel group alike, since they compute one forward together."""

import pickle
import zlib
from typing import Any

import torch

from halfstep._checkpoint import generators
from halfstep._data.fingerprints import fingerprint_of
from halfstep._errors import HalfstepError
from halfstep._protocols import Backend
from halfstep._ranks.exchange import exchange
from halfstep._tree import tensors_in


class Peers:
    def __init__(self, backend: Backend, size: int) -> None:
        self._ranks, self._device, self._size = backend.collectives, backend.device, size
        self._calls = 0

    def before_forward(self, inputs: Any) -> None:
        """Comparing inputs waits for the device, so it is done in calls 1, 2, 4, 8 and so on."""
        self._calls += 1
        compare = self._calls.bit_count() == 1
        self.align(fingerprint_of(tensors_in(inputs)) if compare else None)

    def align(self, inputs: int | None = None) -> None:
        """Give each rank the random generators of its group's first, for equal dropout masks."""
        device: Any = torch.get_device_module(self._device)
        state = generators.capture()
        if hasattr(device, "get_rng_state"):
            state["device"] = device.get_rng_state(self._device)
        plain = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in state.items()}
        own = inputs, zlib.crc32(pickle.dumps(plain))
        ranks = exchange(self._ranks, "a tensor-parallel forward", own)
        firsts = [ranks[rank - rank % self._size] for rank in range(len(ranks))]
        for rank, (theirs, first) in enumerate(zip(ranks, firsts, strict=True)):
            if theirs[0] != first[0]:
                raise HalfstepError(
                    f"Ranks {rank - rank % self._size} and {rank} compute one tensor-parallel "
                    "forward, but were given different inputs. Use a prepared loader, or divide "
                    "the data by rt.data_rank and rt.data_world_size in place of rt.rank."
                )
        if ranks != firsts:
            rank = self._ranks.rank
            state = exchange(self._ranks, "the generators", state)[rank - rank % self._size]
            generators.restore(state)
            if "device" in state:
                device.set_rng_state(state["device"], self._device)
