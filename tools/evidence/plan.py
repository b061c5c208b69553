"""What is measured, at which size, and against which targets."""

import itertools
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
    """The first is the baseline."""
    compiled: bool = False
    small_batch: bool = False
    model: str = ""
    """One of the race's, with its `batch`, in place of the plain Llama."""
    batch: tuple[int, int] = (0, 0)
    fits_together: bool = True
    """Whether an 80 GB card holds all its contenders at full size, so that they can take turns."""

    def batch_at(self, size: str) -> tuple[int, int]:
        if self.model and size == "full":
            return self.batch
        return SIZES[size].small_batch if self.small_batch else SIZES[size].batch

    def takes_turns_at(self, size: str) -> bool:
        return self.fits_together or size == "small"


BY_HAND = Contender("by hand", "by hand")
HALFSTEP = Contender("halfstep", "halfstep")
BF16_WEIGHTS = Contender("halfstep, bf16 weights", "halfstep", options={"weights": "bf16"})
FP8 = Contender("halfstep, fp8", "halfstep", "fp8")
IN_FP16 = [Contender(f"{loop}, fp16", loop, "fp16") for loop in ("by hand", "halfstep")]
PEERS = [Contender(name, name) for name in ("Accelerate", "Fabric")]

COMPILED_BY_HAND = Contender("by hand, compiled", "by hand", options={"compile": {}})


def _with(name: str, precision: str = "bf16", **options: Any) -> Contender:
    return Contender(f"halfstep, {name}", "halfstep", precision, options)


def _race(title: str, model: str, batch: tuple[int, int], *fast: Contender) -> Comparison:
    contenders = [BY_HAND, BF16_WEIGHTS, *fast, COMPILED_BY_HAND]  # the slowest to start is last
    return Comparison(
        title, 400, contenders, model=model, batch=batch, fits_together=model != "llama"
    )


_LEAN = {"weights": "bf16", "fuse_loss": True}
_BLOCKS = {"compile": {"blocks": True}}
BEST = "best options"
# Where it is not known whether compiled blocks pay inside graphs, both run.
RACES = {
    "qwen3": _race("Qwen3-0.6B", "qwen3", (4, 1024), _with(BEST, **_LEAN, **_BLOCKS)),
    "smollm2": _race(
        "SmolLM2-135M",
        "smollm2",
        (8, 512),
        _with("graphs, uncompiled", **_LEAN, graphs=True),
        _with(BEST, **_LEAN, **_BLOCKS, graphs=True),
    ),
    "bert": _race(
        "BERT-base",
        "bert",
        (32, 128),
        _with("graphs, uncompiled", weights="bf16", graphs=True),
        _with(BEST, weights="bf16", **_BLOCKS, graphs=True),
    ),
    "resnet": _race("ResNet-50", "resnet", (128, 224), _with(BEST, channels_last=True)),
    "llama": _race(
        "Llama-3.2-1B",
        "llama",
        (4, 2048),
        _with(BEST, **_LEAN, **_BLOCKS),
        _with(f"{BEST}, fp8", "fp8", **_LEAN, **_BLOCKS),
    ),
}

STOCK_SFT = Contender("SFTTrainer", "SFTTrainer")
OUR_SFT = Contender(f"halfstep, {BEST}", "halfstep's SFTTrainer", options={**_LEAN, **_BLOCKS})

CHECKS = ("conformance", "tests")
CHECK_SECONDS = 240
# In order of importance, since the time may run out.
COMPARISONS = {
    **RACES,
    "sft": Comparison(
        "TRL's SFTTrainer", 200, [STOCK_SFT, OUR_SFT], model="smollm2", batch=(8, 512)
    ),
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
    contender: str
    baseline: str
    quantity: str
    limit: float


# Time and peak memory with bf16 weights alone, and then with the best options.
_LIMITS = {
    "smollm2": (0.90, 0.78, 0.30, 0.55),
    "qwen3": (0.90, 0.78, 0.45, 0.40),
    "llama": (0.87, 0.75, 0.65, 0.40),
    "bert": (0.85, 0.75, 0.45, 1.05),
    "resnet": (1.00, 1.00, 0.60, 1.00),
}
TARGETS = [
    Target(f"{RACES[key].title}, {name}", key, f"halfstep, {name}", BY_HAND.name, quantity, limit)
    for key, limits in _LIMITS.items()
    for (name, quantity), limit in zip(
        itertools.product(("bf16 weights", BEST), ("time", "peak memory")), limits, strict=True
    )
]
TARGETS += [
    Target("SFTTrainer, over the stock one", "sft", OUR_SFT.name, STOCK_SFT.name, quantity, limit)
    for quantity, limit in (("time", 1.00), ("peak memory", 0.60))
]
TARGETS += [
    Target(
        "Llama-3.2-1B, fp8 over bf16",
        "llama",
        f"halfstep, {BEST}, fp8",
        f"halfstep, {BEST}",
        "time",
        0.90,
    ),
    Target(
        "bf16 with the guard on, over the hand-written step",
        "eager",
        HALFSTEP.name,
        BY_HAND.name,
        "time",
        1.00,
    ),
    Target(
        "bf16 weights, over the hand-written step, at a small batch",
        "memory",
        BF16_WEIGHTS.name,
        BY_HAND.name,
        "peak memory",
        0.60,
    ),
    Target("compiled fp8, over compiled bf16", "compiled", FP8.name, HALFSTEP.name, "time", 0.80),
]
