"""The tensor cores' products of 16-bit floats, summed in float32: mma and wgmma.

In both, each warp computes 16 rows of the result over 16 terms. Registers hold 8 by 8 tiles, in
which lane 4r + c has columns 2c and 2c + 1 of row r.
"""

import functools
from collections.abc import Callable

import numpy as np

from tests.ptx import Unsupported
from tests.ptx.instructions.operands import (
    TYPES,
    Action,
    Read,
    Table,
    constant_of,
    items_of,
    reader,
    vector_reader,
    vector_writer,
)
from tests.ptx.machine import THREADS, WARPS, Values, Warpgroup
from tests.ptx.parser import Operand, Vector
from tests.ptx.shared_memory import CELL, Ints
from tests.ptx.tensor_maps import swizzled

instruction = Table()

TERMS = 16
FACTORS = r"f32\.(?P<type>f16|bf16)\.(?P=type)"
SWIZZLES = {1: 128, 2: 64, 3: 32}  # In bytes, by a descriptor's top two bits.


def _tiles(operand: Operand, type: str) -> Read:
    """A function that gives a factor's registers as [registers, warps, 8, 8] in float32."""
    readers = [reader(item, f"{type}x2") for item in items_of(operand)]

    def read_tiles(group: Warpgroup) -> Values:
        pairs = np.array([read(group) for read in readers])
        return pairs.astype(np.float32).reshape(-1, WARPS, 8, 8)

    return read_tiles


def _left_factor(operand: Operand, type: str) -> Read:
    """A function that gives [warps, 16, 16]. Its four tiles run down, and then across.

    ISA: "Matrix Fragments for mma.m16n8k16 with floating point type".
    """
    tiles = _tiles(operand, type)

    def read_matrix(group: Warpgroup) -> Values:
        across_then_down = tiles(group).reshape(2, 2, WARPS, 8, 8)
        return across_then_down.transpose(2, 1, 3, 0, 4).reshape(WARPS, 16, TERMS)

    return read_matrix


def _by_thread(result: Values) -> Values:
    """Deals out [warps, 16, columns] as [threads, registers]. Tiles run down, and then across."""
    # The axes are: warp, tile down, row, tile across, pair of columns, column in the pair.
    split = result.reshape(WARPS, 2, 8, -1, 4, 2)
    return split.transpose(0, 2, 4, 3, 1, 5).reshape(len(THREADS), -1)


@instruction(rf"mma\.sync\.aligned\.m16n8k16\.row\.col\.{FACTORS}\.f32")
def mma(result: Operand, a: Operand, b: Operand, addend: Operand, *, type: str) -> Action:
    """ISA: "Multiply-and-Accumulate Instruction: mma". B's two tiles are transposed."""
    read_a = _left_factor(a, type)
    read_b = _tiles(b, type)
    read_addend = vector_reader(addend, "f32")
    write = vector_writer(result, "f32")

    def run(group: Warpgroup) -> None:
        group.converge()
        right = read_b(group).transpose(1, 0, 3, 2).reshape(WARPS, TERMS, 8)
        write(group, _by_thread(read_a(group) @ right) + read_addend(group))

    return run


# ISA: "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".


@functools.cache
def _element_addresses(descriptor: int, rows: int, is_transposed: bool) -> Ints:
    """Where each of a factor's [rows, 16 terms] lies in shared memory.

    ISA: "Matrix Descriptor Format" and "Shared Memory Matrix Layout". A swizzled layout repeats
    after 8 lines, each as wide as the swizzle. A line runs along the terms or, if the factor is
    transposed, along the rows.
    """
    start, leading_offset, stride_offset = (
        16 * (descriptor >> position & 0x3FFF) for position in (0, 16, 32)
    )
    has_base_offset = descriptor >> 49 & 7
    swizzle = SWIZZLES.get(descriptor >> 62)
    if swizzle is None or has_base_offset:
        raise Unsupported(f"the matrix descriptor {descriptor:#x}")
    row, term = np.indices((rows, TERMS))
    if is_transposed:
        repeat, within_line = np.divmod(2 * row, swizzle)
        offsets = repeat * leading_offset + term // 8 * stride_offset + term % 8 * swizzle
    else:
        within_line = 2 * term
        offsets = row // 8 * stride_offset + row % 8 * swizzle
    return swizzled(start + offsets + within_line, swizzle).ravel()


def _shared_factor(descriptor: Operand, rows: int, type: str, transposed: Operand) -> Read:
    """A function that gives [rows, 16 terms], and keeps their memory in use until the wait."""
    read_descriptor = reader(descriptor, "u64")
    is_transposed = bool(constant_of(transposed))

    def read_matrix(group: Warpgroup) -> Values:
        shared = group.block.shared
        addresses = _element_addresses(group.uniform(read_descriptor(group)), rows, is_transposed)
        cells = shared.cells(addresses, CELL).ravel()
        shared.start_async_read(cells, group.warps)
        group.wgmma.add(lambda: shared.finish_async_read(cells, group.warps))
        return shared.bytes.view(TYPES[type])[cells].astype(np.float32).reshape(rows, TERMS)

    return read_matrix


@instruction(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k16\.{FACTORS}")
def wgmma(
    sums: Operand,
    a: Operand,
    b: Operand,
    keeps_sums: Operand,
    scale_a: Operand,
    scale_b: Operand,
    *transposed: Operand,
    columns: str,
    type: str,
) -> Action:
    """ISA: "wgmma.mma_async". `transposed` has a flag for each factor in shared memory.

    The sums are written at once, since ptxas itself keeps other uses of them behind the wait.
    """
    if isinstance(a, Vector):
        read_a = _left_factor(a, type)
    else:
        read_a = _shared_factor(a, 16 * WARPS, type, transposed[0])
    read_b = _shared_factor(b, int(columns), type, transposed[-1])
    sign = constant_of(scale_a) * constant_of(scale_b)
    read_keeps_sums = reader(keeps_sums, "pred")
    read_sums = vector_reader(sums, "f32")
    write = vector_writer(sums, "f32")

    def run(group: Warpgroup) -> None:
        group.converge()
        result = sign * _by_thread(read_a(group).reshape(-1, TERMS) @ read_b(group).T)
        if group.uniform(read_keeps_sums(group)):
            result += read_sums(group)
        write(group, result)

    return run


def _converged(action: Callable[[Warpgroup], None]) -> Action:
    def run(group: Warpgroup) -> None:
        group.converge()
        action(group)

    return run


@instruction(r"wgmma\.fence\.sync\.aligned")
def wgmma_fence() -> Action:
    """It orders registers alone."""
    return Warpgroup.converge


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def wgmma_commit_group() -> Action:
    return _converged(lambda group: group.wgmma.commit())


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def wgmma_wait_group(most_pending: Operand) -> Action:
    return _converged(lambda group: group.wgmma.wait(constant_of(most_pending)))
