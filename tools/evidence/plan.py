"""What is measured, at which size, and against which targets."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Size(NamedTuple):
    width: int
    hidden: int
    layers: int
    vocabulary: int
    batch: tuple[int, int]
    """Rows and tokens."""
    small_batch: tuple[int, int]
    steps: int
    """Between two waits. A wait after each would hide the cost of a step's own waits."""
    compiler: str


SIZES = {
    "full": Size(4096, 14336, 4, 32000, (4, 2048), (1, 256), 20, "inductor"),
    "small": Size(128, 256, 1, 256, (2, 32), (1, 16), 2, "aot_eager"),
}


@dataclass(frozen=True)
class Contender:
    name: str
    loop: str
    """A key of the peer benchmark's `LOOPS`."""
    precision: str = "bf16"
    options: dict[str, Any] = field(default_factory=dict)


class Comparison(NamedTuple):
    title: str
    seconds: float
    """The most that it may take."""
    contenders: list[Contender]
    """The first is the baseline. At full size they fit on an 80 GB card together."""
    compiled: bool = False
    small_batch: bool = False


BY_HAND = Contender("by hand", "by hand")
HALFSTEP = Contender("halfstep", "halfstep")
BF16_WEIGHTS = Contender("halfstep, bf16 weights", "halfstep", options={"weights": "bf16"})
FP8 = Contender("halfstep, fp8", "halfstep", "fp8")
IN_FP16 = [Contender(f"{loop}, fp16", loop, "fp16") for loop in ("by hand", "halfstep")]
PEERS = [Contender(name, name) for name in ("Accelerate", "Fabric")]

CHECKS = ("conformance", "tests")
CHECK_SECONDS = 130
# In order of importance, since the time may run out.
COMPARISONS = {
    "eager": Comparison("bf16 and fp8, eager", 110, [BY_HAND, HALFSTEP, BF16_WEIGHTS, FP8]),
    "compiled": Comparison("bf16 and fp8, compiled", 190, [BY_HAND, HALFSTEP, FP8], compiled=True),
    "memory": Comparison("A small batch", 60, [BY_HAND, HALFSTEP, BF16_WEIGHTS], small_batch=True),
    "fp16": Comparison("fp16, eager", 60, IN_FP16),
    "peers": Comparison("Other libraries, bf16, eager", 80, [BY_HAND, *PEERS]),
    "compiled-fp16": Comparison(
        "fp16 and bf16 weights, compiled", 150, [*IN_FP16, BF16_WEIGHTS], compiled=True
    ),
}


class Target(NamedTuple):
    title: str
    comparison: str
    contender: Contender
    baseline: Contender
    quantity: str
    limit: float


TARGETS = [
    Target(
        "bf16 with the guard on, over the hand-written step",
        "eager",
        HALFSTEP,
        BY_HAND,
        "time",
        1.00,
    ),
    Target(
        "bf16 weights, over the hand-written step, at a small batch",
        "memory",
        BF16_WEIGHTS,
        BY_HAND,
        "peak memory",
        0.60,
    ),
    Target("compiled fp8, over compiled bf16", "compiled", FP8, HALFSTEP, "time", 0.80),
]
