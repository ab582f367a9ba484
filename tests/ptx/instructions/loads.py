"""Loads and stores between registers and memory.

ISA: "Data Movement and Conversion Instructions". Only global memory and the parameters have generic
addresses here. A generic access to any other space lies outside every buffer, and so faults.
"""

import numpy as np

from tests.ptx import Fault
from tests.ptx.instructions.operands import (
    TYPES,
    Action,
    Table,
    address_reader,
    items_of,
    reader,
    vector_reader,
    vector_writer,
    writer,
)
from tests.ptx.machine import LANES, THREADS, WARPS, Mask, Values, Warpgroup
from tests.ptx.parser import Operand
from tests.ptx.shared_memory import Ints

instruction = Table()

PARAMETER_WINDOW = 1 << 60  # The generic address of the first parameter.
SHAPE = r"(?:\.v[248])?\.(?P<type>[bus](?:8|16|32|64)|f32)"
MATRICES = r"sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared(?:::cta)?\.b16"
MATRIX_ROW = 16  # Bytes.


def check_alignment(addresses: Ints | int, size: int) -> None:
    if np.any(addresses % size):
        raise Fault(f"an address is not aligned to {size} bytes")


def _load(group: Warpgroup, space: str | None, addresses: Ints, threads: Mask, size: int) -> Values:
    """`size` bytes for each of these threads, a row each."""
    block = group.block
    addresses = addresses[threads]
    check_alignment(addresses, size)
    if space == "param":
        return block.launch.parameters[addresses[:, None] + np.arange(size)]
    if space == "shared":
        block.shared.read(block.shared.cells(addresses, size), group.warp_of[threads, None])
        return block.shared.bytes.reshape(-1, size)[addresses // size]
    buffer, offsets = group.locate(addresses, size)
    return buffer.read(offsets, block.visibility)


def _store(
    group: Warpgroup, space: str | None, addresses: Ints, threads: Mask, rows: Values
) -> None:
    block = group.block
    addresses = addresses[threads]
    size = rows.shape[1]
    check_alignment(addresses, size)
    if space == "shared":
        block.shared.write(block.shared.cells(addresses, size), group.warp_of[threads, None])
        block.shared.bytes.reshape(-1, size)[addresses // size] = rows
    else:
        buffer, offsets = group.locate(addresses, size)
        buffer.write(offsets, rows, block.visibility)


@instruction(rf"ld(?:\.(?P<space>global|shared|param)(?:::cta|::entry|\.nc)?)?{SHAPE}")
def load(target: Operand, source: Operand, *, space: str | None, type: str) -> Action:
    addresses = address_reader(source)
    write = vector_writer(target, type)
    size = TYPES[type].itemsize * len(items_of(target))

    def run(group: Warpgroup) -> None:
        rows = np.zeros((len(THREADS), size), np.uint8)
        rows[group.active] = _load(group, space, addresses(group), group.active, size)
        write(group, rows.view(TYPES[type]))

    return run


@instruction(rf"st(?:\.(?P<space>global|shared)(?:::cta)?)?{SHAPE}")
def store(target: Operand, source: Operand, *, space: str | None, type: str) -> Action:
    addresses = address_reader(target)
    read = vector_reader(source, type)

    def run(group: Warpgroup) -> None:
        rows = read(group).view(np.uint8)[group.active]
        _store(group, space, addresses(group), group.active, rows)

    return run


@instruction(r"atom\.acq_rel\.gpu\.global\.add\.u32")
def atomic_add(target: Operand, location: Operand, amount: Operand) -> Action:
    """ISA: "atom". The simulator orders the whole thread block by it, as barriers around it do."""
    addresses = address_reader(location)
    read = reader(amount, "u32")
    write = writer(target, "u32")

    def run(group: Warpgroup) -> None:
        earlier = np.zeros(len(THREADS), np.uint32)
        for thread in np.flatnonzero(group.active):
            buffer, offsets = group.locate(addresses(group)[[thread]], 4)
            found = buffer.atomic_add(offsets, read(group)[thread], group.block.visibility)
            earlier[thread] = found.item()
        write(group, earlier)

    return run


@instruction(r"cvta(?:\.to)?\.global\.u64|cvta\.(?P<is_parameter>param)\.u64")
def convert_address(target: Operand, source: Operand, *, is_parameter: str | None) -> Action:
    """ISA: "Generic Addressing". A global address is its own generic one."""
    read = reader(source, "u64")
    write = writer(target, "u64")
    window = PARAMETER_WINDOW if is_parameter else 0
    return lambda group: write(group, read(group) + window)


# ISA: "Warp-level matrix load instruction: ldmatrix", and its counterpart for stmatrix. Lanes 8i to
# 8i + 7 give the addresses of the rows of matrix i. In register i, lane 4r + c holds columns 2c and
# 2c + 1 of that matrix's row r.


@instruction(rf"ldmatrix\.{MATRICES}")
def load_matrices(target: Operand, source: Operand, *, transposed: str | None) -> Action:
    addresses = address_reader(source)
    write = vector_writer(target, "b32")
    count = len(items_of(target))
    gives_address = 8 * count > LANES

    def run(group: Warpgroup) -> None:
        group.converge()
        rows = _load(group, "shared", addresses(group), gives_address, MATRIX_ROW)
        matrices = rows.view(np.uint16).reshape(WARPS, count, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3).copy()
        by_lane = matrices.view(np.uint32).reshape(WARPS, count, -1)
        write(group, by_lane.swapaxes(1, 2))

    return run


@instruction(rf"stmatrix\.{MATRICES}")
def store_matrices(target: Operand, source: Operand, *, transposed: str | None) -> Action:
    addresses = address_reader(target)
    read = vector_reader(source, "b32")
    count = len(items_of(source))
    gives_address = 8 * count > LANES

    def run(group: Warpgroup) -> None:
        group.converge()
        by_lane = read(group).reshape(WARPS, -1, count).swapaxes(1, 2).copy()
        matrices = by_lane.view(np.uint16).reshape(WARPS, count, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3).copy()
        rows = matrices.view(np.uint8).reshape(-1, MATRIX_ROW)
        _store(group, "shared", addresses(group), gives_address, rows)

    return run
