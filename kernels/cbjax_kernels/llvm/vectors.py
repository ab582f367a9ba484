"""Operations on vectors of float32. A lane's result never depends on its place in a batch."""

import math
from collections.abc import Callable, Iterator, Sequence

from cbjax_kernels.llvm.tracing import (
    Index,
    Ref,
    Value,
    fma,
    from_float16,
    loop,
    maximum,
    minimum,
    shuffle,
    vector,
    where,
)

CACHE_LINE = 64  # Bytes.
FP8_BIAS = 2.0**8  # A float16's exponent has a bias that is greater by 8.
LOWEST_EXPONENT = -87.0  # The exponential of anything less is no normal float32.
LN2_HIGH, LN2_LOW = 0.693359375, -2.12194440e-4  # The first times an exponent is exact.


def full(number: float, lanes: int) -> Value:
    return vector([number] * lanes)


def pieces(size: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """A `loop` over the vectors of a row, and then its shorter last one, as (start, count)."""
    whole = size - size % lanes
    if whole:
        for start in loop(0, whole, lanes):
            yield start, lanes
    if size > whole:
        yield whole, size - whole


def load_floats(ref: Ref, offset: Index, lanes: int, count: int | None = None) -> Value:
    """`Ref.load`, widened to float32. That is exact."""
    stored = ref.load(offset, lanes, count)
    match ref.dtype:
        case "float32":
            return stored
        case "bfloat16":
            return (stored.astype("int32") << 16).view("float32")
        case "float16":
            return from_float16(stored)
        case "float8_e4m3fn":
            return from_biased_fp8(stored) * FP8_BIAS
    raise TypeError(f"{ref.dtype} is no float")


def from_biased_fp8(stored: Value) -> Value:
    """8-bit floats divided by `FP8_BIAS`, by way of their fields' places in a float16."""
    half = (stored.astype("int16") << 7) & ~0x4000
    # Only NaN has every bit set, and so carries into the exponent's top bit.
    return from_float16(half | ((half + 0x80) & 0x4000))


def exp(x: Value) -> Value:
    """For x <= 0, to within two units in the last place. Far below 0 it gives exactly 0."""
    clipped = maximum(LOWEST_EXPONENT, x)
    rounder = 1.5 * 2**23  # Adding it leaves no bits for a fraction.
    shifted = fma(clipped, math.log2(math.e), rounder)
    exponent = shifted - rounder
    rest = fma(exponent, -LN2_LOW, fma(exponent, -LN2_HIGH, clipped))
    series = full(1 / math.factorial(7), x.lanes)
    for power in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(power))
    power_of_two = ((shifted.view("int32") + 127) << 23).view("float32")
    return where(x < LOWEST_EXPONENT, 0.0, series * power_of_two)


def tanh(x: Value) -> Value:
    decay = exp(2 * minimum(0.0 - x, x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    # Near 0 that difference would cancel, and the series is exact enough.
    square = x * x
    series = full(62 / 2835, x.lanes)
    for coefficient in -17 / 315, 2 / 15, -1 / 3, 1:
        series = fma(series, square, coefficient)
    return where(square < 1 / 16, x * series, where(x < 0, 0.0 - magnitude, magnitude))


def across(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Gives every lane the combination of all lanes."""
    for level in reversed(range(x.lanes.bit_length() - 1)):
        x = combine(x, shuffle(x, x, [lane ^ (1 << level) for lane in range(x.lanes)]))
    return x


def sums(vectors: Sequence[Value]) -> Value:
    """A vector whose lane `i` has the sum of `vectors[i]`. Every sum is taken in the same order."""
    lanes = vectors[0].lanes
    # Each round halves the lanes that a sum still has, and packs two vectors into one.
    for level in reversed(range(lanes.bit_length() - 1)):
        half = 1 << level
        lower = [lane for lane in range(2 * lanes) if not lane & half]
        upper = [lane + half for lane in lower]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(x, y, lower) + shuffle(x, y, upper) for x, y in pairs]
    return vectors[0]


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """The columns of a square matrix. Each round interleaves its upper and lower halves."""
    lanes = len(rows)
    interleaved = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    halves = interleaved[:lanes], interleaved[lanes:]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[: lanes // 2], rows[lanes // 2 :], strict=True)
        rows = [shuffle(upper, lower, picks) for upper, lower in pairs for picks in halves]
    return rows
