"""Instructions that compute each thread's result from its own operands.

An approximate instruction, such as `ex2.approx`, is computed to float32's full precision.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tests.ptx import Unsupported
from tests.ptx.instructions.operands import TYPES, Action, Table, bits_of, reader, writer
from tests.ptx.machine import Values, Warpgroup
from tests.ptx.parser import Operand

instruction = Table()

INTEGER = r"(?P<type>[us](?:16|32|64))"
SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal

OPERATORS: dict[str, Callable[..., Values]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "tanh": np.tanh,
}


def _elementwise(
    function: Callable[..., Values],
    operands: Sequence[Operand],
    types: Sequence[str],
) -> Action:
    """Sets the first operand to a function of the others. `types` has one for each operand."""
    write = writer(operands[0], types[0])
    readers = [reader(*source) for source in zip(operands[1:], types[1:], strict=True)]

    def compute(group: Warpgroup) -> None:
        write(group, function(*[read(group) for read in readers]))

    return compute


def _of_one_type(function: Callable[..., Values], operands: Sequence[Operand], type: str) -> Action:
    return _elementwise(function, operands, [type] * len(operands))


@instruction(r"mov\.(?P<type>pred|[bus](?:16|32|64)|f32)")
def move(*operands: Operand, type: str) -> Action:
    return _of_one_type(lambda x: x, operands, type)


@instruction(rf"(?P<name>add|sub|neg|abs|min|max)\.{INTEGER}")
@instruction(rf"(?P<name>mul)\.lo\.{INTEGER}")
@instruction(r"(?P<name>and|or|xor|not)\.(?P<type>pred|b16|b32|b64)")
@instruction(r"(?P<name>add|sub|mul)(?:\.rn)?\.(?P<type>f32|f32x2)")
@instruction(r"(?P<name>neg|abs)\.(?P<type>f32)")
@instruction(r"(?P<name>div)\.(?:full|rn)\.(?P<type>f32)")
@instruction(r"(?P<name>ex2|lg2|rcp|tanh)\.approx\.(?P<type>f32)")
def plain(*operands: Operand, name: str, type: str) -> Action:
    """Integers wrap around, and floats round to the nearest even, in PTX as in NumPy."""
    return _of_one_type(OPERATORS[name], operands, type)


# ISA: "Floating-Point Instructions".


@instruction(r"(?P<name>ex2|lg2|rcp)\.approx\.ftz\.f32")
def flushing_subnormals(*operands: Operand, name: str) -> Action:
    def flush(x: Values) -> Values:
        return np.where(np.abs(x) < SMALLEST_NORMAL, x * 0, x)

    return _of_one_type(lambda x: flush(OPERATORS[name](flush(x))), operands, "f32")


@instruction(r"fma\.rn\.(?P<type>f32|f32x2)")
def fused_multiply_add(*operands: Operand, type: str) -> Action:
    def fma(a: Values, b: Values, c: Values) -> Values:
        return (a.astype(np.float64) * b + c).astype(np.float32)

    return _of_one_type(fma, operands, type)


def _widen_bfloat16(x: Values) -> Values:
    """Converts to float64. A card keeps subnormal inputs, which XLA's threads may read as zero."""
    bits = x.view(np.uint16)
    is_subnormal = (bits & 0x7F80) == 0
    subnormals = np.where(bits >> 15, -1.0, 1.0) * (bits & 0x7F) * 2.0**-133
    return np.where(is_subnormal, subnormals, x.astype(np.float64))


@instruction(r"mul\.rn\.bf16x2|fma\.rn\.bf16x2")
def multiply_pairs(*operands: Operand) -> Action:
    def multiply_add(a: Values, b: Values, addend: Values | None = None) -> Values:
        product = _widen_bfloat16(a) * _widen_bfloat16(b)
        exact = product if addend is None else product + _widen_bfloat16(addend)
        return exact.astype(TYPES["bf16"])

    return _of_one_type(multiply_add, operands, "bf16x2")


@instruction(r"(?P<name>min|max)(?P<keeps_nan>\.NaN)?\.f32")
def extreme(*operands: Operand, name: str, keeps_nan: str | None) -> Action:
    """It has two sources or, from sm_100 on, three. Without `.NaN`, a number wins over NaN."""
    pairwise = OPERATORS[name] if keeps_nan else {"min": np.fmin, "max": np.fmax}[name]
    return _of_one_type(lambda *xs: functools.reduce(pairwise, xs), operands, "f32")


# ISA: "Integer Arithmetic Instructions".


@instruction(rf"mad\.lo\.{INTEGER}")
def multiply_add(*operands: Operand, type: str) -> Action:
    return _of_one_type(lambda a, b, c: a * b + c, operands, type)


@instruction(r"(?:mul|mad)\.wide\.(?P<type>[us](?:16|32))")
def multiply_wide(*operands: Operand, type: str) -> Action:
    wide = f"{type[0]}{2 * bits_of(type)}"

    def multiply(a: Values, b: Values, c: Values | int = 0) -> Values:
        return a.astype(TYPES[wide]) * b + c

    return _elementwise(multiply, operands, [wide, type, type, wide][: len(operands)])


@instruction(rf"mul\.hi\.{INTEGER}")
def multiply_high(*operands: Operand, type: str) -> Action:
    def high_half(a: Values, b: Values) -> Values:
        exact = a.astype(object) * b.astype(object)
        return (exact >> bits_of(type)).astype(a.dtype)

    return _of_one_type(high_half, operands, type)


@instruction(rf"(?P<name>div|rem)\.{INTEGER}")
def divide(*operands: Operand, name: str, type: str) -> Action:
    """The quotient is rounded toward zero."""

    def quotient(a: Values, b: Values) -> Values:
        return (a - np.fmod(a, b)) // b

    return _of_one_type(quotient if name == "div" else np.fmod, operands, type)


@instruction(r"bfe\.(?P<type>u32|u64)")
def extract_bits(*operands: Operand, type: str) -> Action:
    def field(a: Values, position: Values, length: Values) -> Values:
        mask = (np.ones_like(a) << (length & 0xFF)) - 1
        return (a >> (position & 0xFF)) & mask

    return _elementwise(field, operands, [type, type, "u32", "u32"])


@instruction(r"(?P<name>shl|shr)\.(?P<type>[bus](?:16|32|64))")
def shift(*operands: Operand, name: str, type: str) -> Action:
    """ISA: "Logic and Shift Instructions". Amounts beyond the width are clamped to it."""
    move_bits = np.left_shift if name == "shl" else np.right_shift

    def shifted(a: Values, amount: Values) -> Values:
        return move_bits(a, np.minimum(amount, bits_of(type)).astype(a.dtype))

    return _elementwise(shifted, operands, [type, type, "u32"])


# ISA: "Comparison and Selection Instructions".


@instruction(
    r"setp\.(?P<relation>eq|ne|lt|le|gt|ge)(?P<unordered>u)?(?:\.(?P<combine>and|or|xor))?"
    r"\.(?P<type>[bus](?:16|32|64)|f32)"
)
def compare(
    *operands: Operand, relation: str, unordered: str | None, combine: str | None, type: str
) -> Action:
    """With NaN, an ordered comparison is false and an unordered one true."""
    types = ["pred", type, type, "pred"] if combine else ["pred", type, type]
    if len(operands) != len(types):
        raise Unsupported("setp with two destinations")
    relate = getattr(operator, relation)

    def holds(a: Values, b: Values, other: Values | None = None) -> Values:
        result = relate(a, b)
        if type == "f32":
            result = np.where(np.isnan(a) | np.isnan(b), bool(unordered), result)
        return OPERATORS[combine](result, other) if combine else result

    return _elementwise(holds, operands, types)


@instruction(r"selp\.(?P<type>[bus](?:16|32|64)|f32)")
def select(*operands: Operand, type: str) -> Action:
    def choose(if_true: Values, if_false: Values, condition: Values) -> Values:
        return np.where(condition, if_true, if_false)

    return _elementwise(choose, operands, [type, type, type, "pred"])


# ISA: "Data Movement and Conversion Instructions".


@instruction(r"prmt\.b32")
def permute_bytes(*operands: Operand) -> Action:
    """Each of four nibbles picks one of eight bytes. Its top bit asks for that byte's sign."""

    def permute(a: Values, b: Values, selectors: Values) -> Values:
        sources = np.stack([a, b], axis=1).view(np.int8)
        nibbles = selectors[:, None] >> np.array([0, 4, 8, 12])
        picked = np.take_along_axis(sources, nibbles & 7, axis=1)
        return np.where(nibbles & 8, picked >> 7, picked).ravel().view(np.uint32)

    return _of_one_type(permute, operands, "b32")


@instruction(r"cvt\.(?P<target>[us](?:8|16|32|64))\.(?P<source>[us](?:8|16|32|64))")
@instruction(r"cvt\.(?P<target>f32)\.(?P<source>f16|bf16)")
@instruction(r"cvt\.rn\.(?P<target>f16|bf16)\.(?P<source>f32)")
@instruction(r"cvt\.rn\.(?P<target>f32)\.(?P<source>[us](?:16|32))")
@instruction(r"cvt\.rn\.(?P<target>f16x2)\.(?P<source>e4m3x2)")
def convert(*operands: Operand, target: str, source: str) -> Action:
    dtype = TYPES[target.removesuffix("x2")]
    return _elementwise(lambda x: x.astype(dtype), operands, [target, source])


@instruction(r"cvt\.rn\.(?P<element>f16|bf16)x2\.f32")
def convert_pair(*operands: Operand, element: str) -> Action:
    """The first source goes to the upper half."""

    def pack(upper: Values, lower: Values) -> Values:
        return np.stack([lower, upper], axis=1).astype(TYPES[element]).ravel()

    return _elementwise(pack, operands, [f"{element}x2", "f32", "f32"])
