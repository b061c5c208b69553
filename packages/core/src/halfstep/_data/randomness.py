"""Gives a pass over the data random numbers that all ranks share and a new process can replay."""

import contextlib
import hashlib
import json
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

States = list[Any]
"""One per generator, each comparable with `==`."""


class Generators:
    """The global generators of torch, Python and NumPy, and those that `owners` hold."""

    def __init__(self, owners: Iterable[object], include_global: bool = True) -> None:
        import numpy.random as numpy_random

        kinds = (torch.Generator, random.Random, numpy_random.RandomState, numpy_random.Generator)
        held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        # The modules' functions are methods of hidden instances.
        functions: tuple[Any, ...] = (random.random, numpy_random.get_state)
        shared = [torch.default_generator, *(function.__self__ for function in functions)]
        own = {
            id(value): value
            for value in held
            if isinstance(value, kinds)
            and not isinstance(value, random.SystemRandom)
            and value not in shared
        }
        self._all: list[Any] = [*(shared if include_global else ()), *own.values()]

    def __len__(self) -> int:
        return len(self._all)

    def capture(self) -> States:
        return [_get_state(generator) for generator in self._all]

    def restore(self, states: States, current: States | None = None) -> None:
        """`current`, if known, saves setting what is already set."""
        for index, (generator, state) in enumerate(zip(self._all, states, strict=True)):
            if current is None or state != current[index]:
                _set_state(generator, state)

    def advance(self, before: States, after: States) -> None:
        """Account for numbers that were drawn elsewhere, between those two states."""
        for generator, start, end in zip(self._all, before, after, strict=True):
            if start != end:
                now = _get_state(generator)
                if now == start:
                    _set_state(generator, end)
                else:  # Its next numbers may be the very ones that were drawn.
                    _reseed(generator, mix(repr(now), repr(end)))

    def encode(self, states: States) -> list[Tensor]:
        """As tensors of bytes that hold no pickle."""
        return [as_tensor(_encode(*pair)) for pair in zip(self._all, states, strict=True)]

    def decode(self, tensors: Sequence[Tensor]) -> States:
        """The reverse of `encode`. It raises if the generators would not accept the states."""
        pairs = zip(self._all, tensors, strict=True)
        before = self.capture()
        try:
            self.restore([_decode(generator, as_bytes(tensor)) for generator, tensor in pairs])
            return self.capture()
        finally:
            self.restore(before)


class PassRandomness:
    """The random numbers of one pass. Its sampler or stream runs only inside `active`.

    A plain loader draws at `iter()` and again for its first batch. Those two stages start from the
    generators as `agree` finds them, and advance them just as the plain loader would. Later draws
    continue in private, so that nothing the loop draws in between can change the order.
    """

    def __init__(self, generators: Generators, agree: Callable[[States], States]) -> None:
        self.generators = generators
        self.starts: list[States] = []
        """Where each stage began. Set them to replay a pass, which advances nothing."""
        self.forked: States = []
        self.private: States = []
        self._agree = agree
        self._stage = 0

    def seek(self, forked: States, private: States) -> None:
        """Go on from the middle of a pass, with no replay."""
        self.forked, self.private, self._stage = forked, private, 2

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = self.generators.capture()
        stage, self._stage = self._stage, self._stage + 1
        fresh = len(self.starts) <= stage < 2
        if fresh:
            self.starts.append(self._agree(outer))
        start = self.starts[stage] if stage < 2 else self.private
        self.generators.restore(start, outer)
        try:
            yield
        finally:
            self.private = self.generators.capture()
            self.generators.restore(outer, self.private)
            if stage < 2:
                self.forked = self.private
            if fresh:
                self.generators.advance(start, self.private)

    def settle(self) -> None:
        """Move the generators past the private draws, so that the next pass gets new ones."""
        if self.forked != self.private:
            self.generators.advance(self.forked, self.private)
            self.forked = self.private


def mix(*parts: object) -> int:
    """A 62-bit seed that depends on every part."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 2


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return as_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(as_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed % 2**32)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _encode(generator: Any, state: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return state
    plain = state if isinstance(generator, random.Random) else pickle.loads(state)
    return json.dumps(plain, default=lambda array: array.tolist()).encode()


def _decode(generator: Any, data: bytes) -> Any:
    if isinstance(generator, torch.Generator):
        return data
    plain = json.loads(data)
    return (
        (plain[0], tuple(plain[1]), plain[2])
        if isinstance(generator, random.Random)
        else pickle.dumps(plain)
    )
