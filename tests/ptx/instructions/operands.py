"""What every instruction's decoder needs: a table to join, and access to its operands."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tests.ptx import Unsupported
from tests.ptx.machine import EVERY_THREAD, THREADS, Values, Warpgroup
from tests.ptx.parser import SINK, Address, Immediate, Operand, Register, Vector

Action = Callable[[Warpgroup], None]
Read = Callable[[Warpgroup], Values]
Write = Callable[[Warpgroup, Values], None]
Decoder = TypeVar("Decoder", bound=Callable[..., Action])

# ISA: "Fundamental Types" and "Alternate Floating-Point Data Formats".
TYPES: dict[str, np.dtype[Any]] = {
    **{f"b{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "pred": np.dtype(bool),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
}


class Table:
    """A decorator that lists decoders by the pattern of their opcodes."""

    def __init__(self) -> None:
        self.decoders: list[tuple[re.Pattern[str], Callable[..., Action]]] = []

    def __call__(self, pattern: str) -> Callable[[Decoder], Decoder]:
        def add(decoder: Decoder) -> Decoder:
            self.decoders.append((re.compile(pattern), decoder))
            return decoder

        return add


def bits_of(type: str) -> int:
    if type.endswith("x2"):
        return 2 * bits_of(type.removesuffix("x2"))
    return 1 if type == "pred" else 8 * TYPES[type].itemsize


def _storage(bits: int) -> np.dtype[Any]:
    return TYPES["pred" if bits == 1 else f"b{bits}"]


def _constant(value: int, bits: int) -> Values:
    return np.full(len(THREADS), value % 2**bits, _storage(bits))


def reader(operand: Operand, type: str) -> Read:
    """A function that gives an operand's value in each thread.

    For a packed type such as f16x2, each thread's two elements are neighbours in a flat array.
    """
    dtype = TYPES[type.removesuffix("x2")]
    bits = bits_of(type)
    if isinstance(operand, Immediate):
        constant = _constant(operand.value, bits).view(dtype)
        return lambda group: constant
    if isinstance(operand, Vector):  # ISA: "mov", which packs its items from the lowest bits up.
        parts = vector_reader(operand, f"b{bits // len(operand.items)}")
        return lambda group: parts(group).view(dtype).ravel()
    if not isinstance(operand, Register) or operand.bits < bits:
        raise Unsupported(f"the operand {operand} as {type}")

    name = operand.name
    unset = _constant(-1, operand.bits)
    if operand.bits == bits:
        return lambda group: group.registers.get(name, unset).view(dtype)
    # ISA: "Operand Size Exceeding Instruction-Type Size".
    return lambda group: group.registers.get(name, unset).astype(_storage(bits)).view(dtype)


def writer(operand: Operand, type: str) -> Write:
    """A function that sets an operand in the active threads, to contiguous values of this type."""
    bits = bits_of(type)
    if operand == SINK:
        return lambda group, values: None
    if isinstance(operand, Vector):
        part_type = f"b{bits // len(operand.items)}"
        parts = vector_writer(operand, part_type)
        return lambda group, values: parts(group, values.view(TYPES[part_type]))
    if not isinstance(operand, Register) or operand.bits < bits:
        raise Unsupported(f"the destination {operand} as {type}")

    name = operand.name
    storage = _storage(operand.bits)
    unset = _constant(-1, operand.bits)
    is_extended = operand.bits > bits
    # A wider register gets the sign of a signed type, and zeros from any other.
    narrow = TYPES[type] if type.startswith("s") else _storage(bits)

    def write(group: Warpgroup, values: Values) -> None:
        stored = values.view(narrow).astype(storage) if is_extended else values.view(storage)
        if group.active is not EVERY_THREAD:
            stored = np.where(group.active, stored, group.registers.get(name, unset))
        group.registers[name] = stored

    return write


def items_of(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Vector) else (operand,)


def vector_reader(operand: Operand, type: str) -> Read:
    """A function that gives the items of a vector, or a lone operand, as [threads, items]."""
    readers = [reader(item, type) for item in items_of(operand)]
    return lambda group: np.array([read(group) for read in readers]).T.copy()


def vector_writer(operand: Operand, type: str) -> Write:
    """The counterpart of `vector_reader`."""
    writers = [writer(item, type) for item in items_of(operand)]

    def write_items(group: Warpgroup, values: Values) -> None:
        columns = values.reshape(len(THREADS), -1).T.copy()
        for write, column in zip(writers, columns, strict=True):
            write(group, column)

    return write_items


def address_reader(operand: Operand) -> Read:
    """A function that gives each thread's address. ISA: "Addresses as Operands"."""
    assert isinstance(operand, Address)
    offset = operand.offset
    if isinstance(operand.base, Register) and operand.base.bits == 32:
        narrow = reader(operand.base, "u32")
        return lambda group: (narrow(group).astype(np.int64) + offset) % 2**32
    wide = reader(operand.base, "s64")
    return lambda group: wide(group) + offset


def constant_of(operand: Operand) -> int:
    if not isinstance(operand, Immediate):
        raise Unsupported(f"{operand} in place of a constant")
    return operand.value
