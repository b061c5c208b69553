"""Core's rules for bf16 weights in Triton: one launch serves any number of tensors.

A table has a row for each parameter, with its tensors' addresses. Each program finds its row there,
and takes one block of it. The arithmetic is core's, operation for operation and with the same
noise. bf16 is handled as integers, since Triton's interpreter cannot compute with it.
"""

import triton
import triton.language as tl

BLOCK = 2048
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # a fused multiply-add rounds only once
RULES = ("adam", "amsgrad", "sgd", "momentum", "add", "assign", "clear")

# The table's columns. ALIGNED is the size if all the addresses are multiples of 16, and else 0.
FIRST_BLOCK, SIZE, ALIGNED, KEY, ADDRESSES = map(tl.constexpr, range(5))


@triton.jit(do_not_specialize=["count"])
def update(
    table: tl.tensor,
    count: tl.tensor,
    scalars: tl.tensor,
    RULE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`scalars` holds whether to update at all, and then the rule's own, in their order."""
    if tl.load(scalars) != 0:
        block = tl.program_id(0)
        low, high = count * 0, count
        while high - low > 1:
            middle = (low + high) // 2
            is_later = tl.load(table + middle * COLUMNS + FIRST_BLOCK) > block
            low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
        row = table + low * COLUMNS
        start = (block - tl.load(row + FIRST_BLOCK)) * BLOCK  # in 64 bits, as the table is
        at = start + tl.arange(0, BLOCK)
        noise = _hash((start + tl.load(row + KEY)).to(tl.int32) + tl.arange(0, BLOCK))
        # Loads are 16 bytes wide only without a mask, and from an address known to be aligned.
        if start + BLOCK <= tl.load(row + ALIGNED):
            _apply(row, at, None, noise, scalars + 1, RULE)
        else:
            _apply(row, at, at < tl.load(row + SIZE), noise, scalars + 1, RULE)


@triton.jit
def _apply(
    row: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    noise: tl.tensor,
    scalars: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    if RULE == "assign":
        _store(row, 0, at, mask, noise, tl.load(_address(row, 1, tl.float32, mask) + at, mask))
    elif RULE == "clear":
        _store(row, 0, at, mask, noise, tl.zeros(at.shape, tl.float32))
    elif RULE == "add":
        _store(row, 0, at, mask, noise, _load(row, 0, at, mask) + _load(row, 1, at, mask))
    else:
        weight = _load(row, 0, at, mask)
        gradient = _load(row, 1, at, mask) * tl.load(scalars)
        slope, l2 = gradient * tl.load(scalars + 1), tl.load(scalars + 2)
        slope = tl.where(l2 != 0, slope + weight * l2, slope)
        if RULE == "adam" or RULE == "amsgrad":
            weight = _adam(row, at, mask, noise, scalars + 3, weight, slope, RULE == "amsgrad")
        else:
            weight = _sgd(row, at, mask, noise, scalars + 3, weight, slope, RULE == "momentum")
        _store(row, 0, at, mask, noise, weight)
        _store(row, 1, at, mask, noise, gradient)


@triton.jit
def _adam(
    row: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    noise: tl.tensor,
    scalars: tl.tensor,
    weight: tl.tensor,
    slope: tl.tensor,
    HAS_PEAK: tl.constexpr,
) -> tl.tensor:
    shrink, mean_rate, square_rate = tl.load(scalars), tl.load(scalars + 1), tl.load(scalars + 2)
    step_size, root_correction = tl.load(scalars + 3), tl.load(scalars + 4)
    eps = tl.load(scalars + 5)
    mean, square = _load(row, 2, at, mask), _load(row, 3, at, mask)
    mean += (slope - mean) * mean_rate
    square += (slope * slope - square) * square_rate
    _store(row, 2, at, mask, noise, mean)
    _store(row, 3, at, mask, noise, square)
    if HAS_PEAK:
        square = tl.maximum(_load(row, 4, at, mask), square, tl.PropagateNan.ALL)
        _store(row, 4, at, mask, noise, square)
    # Triton's plain division and root are approximations.
    return weight * shrink - tl.div_rn(mean * step_size, tl.sqrt_rn(square) * root_correction + eps)


@triton.jit
def _sgd(
    row: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    noise: tl.tensor,
    scalars: tl.tensor,
    weight: tl.tensor,
    slope: tl.tensor,
    HAS_VELOCITY: tl.constexpr,
) -> tl.tensor:
    lr = tl.load(scalars)
    if HAS_VELOCITY:
        momentum, gain = tl.load(scalars + 1), tl.load(scalars + 2)
        of_velocity, of_slope = tl.load(scalars + 3), tl.load(scalars + 4)
        velocity = _load(row, 2, at, mask) * momentum + slope * gain
        _store(row, 2, at, mask, noise, velocity)
        slope = velocity * of_velocity + slope * of_slope
    return weight - slope * lr


@triton.jit
def _address(
    row: tl.tensor, index: tl.constexpr, dtype: tl.constexpr, mask: tl.tensor
) -> tl.tensor:
    address = tl.load(row + ADDRESSES + index).to(tl.pointer_type(dtype))
    if mask is None:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def _load(row: tl.tensor, index: tl.constexpr, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    bits = tl.load(_address(row, index, tl.int16, mask) + at, mask)
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _store(
    row: tl.tensor,
    index: tl.constexpr,
    at: tl.tensor,
    mask: tl.tensor,
    noise: tl.tensor,
    value: tl.tensor,
) -> None:
    # Noise could carry a NaN's bits over into a number.
    bits = tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True) + noise)
    tl.store(_address(row, index, tl.int16, mask) + at, (bits >> 16).to(tl.int16), mask)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x *= 0x2C1B3C6D
    x = (x ^ ((x & 0x7FFF8000) >> 15)) * 0x297A2D39
    return (x & 0x7FFF8000) >> 15
