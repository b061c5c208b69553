"""Reads and sets the random generators of torch, Python and NumPy in one way."""

import ctypes
import hashlib
import json
import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

States = list[Any]
"""One per generator, each comparable with `==`."""


class Generators:
    """The global generators, and those that `owners` hold as attributes."""

    def __init__(self, owners: Iterable[object], include_global: bool = True) -> None:
        import numpy.random as numpy_random

        # The modules' functions are methods of hidden instances.
        functions: tuple[Any, ...] = (random.random, numpy_random.get_state)
        shared = [torch.default_generator, *(function.__self__ for function in functions)]
        kinds = {
            torch.Generator: _Torch,
            random.Random: _Python,
            numpy_random.RandomState: _LegacyNumPy,
            numpy_random.Generator: _NumPy,
        }
        held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        own = {
            id(value): kind(value)
            for value in held
            for base, kind in kinds.items()
            if isinstance(value, base)
            and not isinstance(value, random.SystemRandom)
            and value not in shared
        }
        first = [_Torch(shared[0]), _Python(shared[1]), _GlobalNumPy(shared[2])]
        self._all: list[_Python] = [*(first if include_global else ()), *own.values()]

    def __len__(self) -> int:
        return len(self._all)

    def capture(self) -> States:
        return [generator.get() for generator in self._all]

    def restore(self, states: States, current: States | None = None) -> None:
        """`current`, if known, saves setting what is already set."""
        for index, (generator, state) in enumerate(zip(self._all, states, strict=True)):
            if current is None or state != current[index]:
                generator.set(state)

    def seed(self, seed: int) -> None:
        for generator in self._all:
            generator.seed(seed)

    def advance(self, before: States, after: States) -> None:
        """Account for numbers that were drawn elsewhere, between those two states."""
        for generator, start, end in zip(self._all, before, after, strict=True):
            if start != end:
                now = generator.get()
                if now == start:
                    generator.set(end)
                else:  # Its next numbers may be the very ones that were drawn.
                    generator.seed(mix(now, end))

    def encode(self, states: States) -> list[Tensor]:
        pairs = zip(self._all, states, strict=True)
        return [as_tensor(generator.encode(state)) for generator, state in pairs]

    def decode(self, tensors: Sequence[Tensor]) -> States:
        """The reverse of `encode`. It raises if the generators would not accept the states."""
        pairs = zip(self._all, tensors, strict=True)
        states = [generator.decode(as_bytes(tensor)) for generator, tensor in pairs]
        before = self.capture()
        try:
            self.restore(states)
        finally:
            self.restore(before)
        return states


class _Python:
    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def get(self) -> Any:
        return self.generator.getstate()

    def set(self, state: Any) -> None:
        self.generator.setstate(state)

    def seed(self, seed: int) -> None:
        self.generator.seed(seed % 2**32)

    def encode(self, state: Any) -> bytes:
        return json.dumps(state).encode()

    def decode(self, data: bytes) -> Any:
        version, words, gauss = json.loads(data)
        return version, tuple(words), gauss


class _Torch(_Python):
    def get(self) -> Any:
        return as_bytes(self.generator.get_state())

    def set(self, state: Any) -> None:
        self.generator.set_state(as_tensor(state))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def encode(self, state: Any) -> bytes:
        return state

    def decode(self, data: bytes) -> Any:
        return data


class _NumPy(_Python):
    def get(self) -> Any:
        return _without_arrays(self.generator.bit_generator.state)

    def set(self, state: Any) -> None:
        self.generator.bit_generator.state = state

    def seed(self, seed: int) -> None:
        self.set(type(self.generator.bit_generator)(seed).state)

    def decode(self, data: bytes) -> Any:
        return json.loads(data)


class _LegacyNumPy(_NumPy):
    def get(self) -> Any:
        return _without_arrays(self.generator.get_state(legacy=False))

    def set(self, state: Any) -> None:
        self.generator.set_state(state)

    seed = _Python.seed


class _GlobalNumPy(_LegacyNumPy):
    """Reading its state takes longer than a small batch does, and mostly it has not changed."""

    _TWISTER_BYTES = 625 * 4
    _latest: tuple[bytes, Any] = (b"", None)

    def get(self) -> Any:
        import numpy.random as numpy_random

        source = numpy_random.mtrand.get_bit_generator()
        if type(source) is not numpy_random.MT19937:
            return super().get()
        memory = ctypes.string_at(source.ctypes.state_address, self._TWISTER_BYTES)
        # Handing out a spare Gaussian leaves that memory as it was.
        if memory != self._latest[0] or self._latest[1]["has_gauss"]:
            self._latest = memory, super().get()
        return self._latest[1]

    def set(self, state: Any) -> None:
        super().set(state)
        self._latest = b"", None


def mix(*parts: object) -> int:
    """A 62-bit seed that depends on every part."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 2


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
