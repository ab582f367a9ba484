"""Asynchronous copies between global and shared memory: cp.async, and TMA's bulk copies.

ISA: "Data Movement and Conversion Instructions: Asynchronous copy".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.ptx import Fault
from tests.ptx.instructions.loads import PARAMETER_WINDOW, check_alignment
from tests.ptx.instructions.operands import Action, Table, address_reader, constant_of, reader
from tests.ptx.instructions.synchronization import complete_phase_if_due, mbarrier_at
from tests.ptx.machine import THREADS, AsyncGroups, Mask, Warpgroup
from tests.ptx.parser import Address, Operand
from tests.ptx.shared_memory import Ints
from tests.ptx.tensor_maps import TensorMap, swizzled

instruction = Table()

CHUNK = 16  # The bytes that bulk copies are aligned to.
TENSOR = r"cp\.async\.bulk\.tensor\.[1-5]d"
# With no clusters, a cluster's shared memory is the thread block's own.
TO_SHARED = r"shared::(?:cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
TO_GLOBAL = r"global\.shared::cta(?:\.tile)?\.bulk_group"


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def copy_async(target: Operand, source: Operand, size_operand: Operand) -> Action:
    """ISA: "cp.async". Only the thread that starts a copy learns of its end."""
    read_targets = address_reader(target)
    read_sources = address_reader(source)
    size = constant_of(size_operand)

    def run(group: Warpgroup) -> None:
        block = group.block
        targets = read_targets(group)[group.active]
        sources = read_sources(group)[group.active]
        warps = group.warp_of[group.active, None]
        check_alignment(targets, size)
        check_alignment(sources, size)
        buffer, offsets = group.locate(sources, size)
        cells = block.shared.cells(targets, size)
        block.shared.write(cells, warps)
        block.shared.start_filling(cells)

        def land() -> None:
            rows = block.shared.bytes.reshape(-1, size)
            rows[targets // size] = buffer.read(offsets, block.visibility)
            block.shared.finish_filling(cells, warps, block.clocks.now(warps))

        group.cp_async.add(land)

    return run


def _groups(group: Warpgroup, is_bulk: str | None) -> AsyncGroups:
    """Each thread has groups of its own. They are alike as long as all commit and wait together."""
    group.converge()
    return group.bulk_stores if is_bulk else group.cp_async


@instruction(r"cp\.async(?P<is_bulk>\.bulk)?\.commit_group")
def commit_group(*, is_bulk: str | None) -> Action:
    return lambda group: _groups(group, is_bulk).commit()


@instruction(r"cp\.async(?P<is_bulk>\.bulk)?\.wait_group")
def wait_group(most_pending: Operand, *, is_bulk: str | None) -> Action:
    return lambda group: _groups(group, is_bulk).wait(constant_of(most_pending))


class Transfer(NamedTuple):
    """The elements of one bulk copy, with their addresses in both memories.

    An element that `is_inside` no tensor is loaded as zero, and is not stored.
    """

    in_shared: Ints
    in_global: Ints
    is_inside: Mask
    itemsize: int


Describe = Callable[[Warpgroup, int], Transfer]  # For one thread.


def _contiguous(shared: Operand, other: Operand, size: Operand) -> Describe:
    """ISA: "cp.async.bulk"."""
    read_shared = address_reader(shared)
    read_global = address_reader(other)
    read_size = reader(size, "u32")

    def describe(group: Warpgroup, thread: int) -> Transfer:
        in_shared = int(read_shared(group)[thread])
        in_global = int(read_global(group)[thread])
        length = int(read_size(group)[thread])
        check_alignment(in_shared | in_global | length, CHUNK)
        offsets = np.arange(0, length, CHUNK)
        return Transfer(in_shared + offsets, in_global + offsets, offsets >= 0, CHUNK)

    return describe


def _box(shared: Operand, tensor: Operand) -> Describe:
    """ISA: "cp.async.bulk.tensor". Its coordinates start with the innermost axis."""
    assert isinstance(tensor, Address)
    read_shared = address_reader(shared)
    read_map = address_reader(tensor)
    read_corner = [reader(coordinate, "s32") for coordinate in reversed(tensor.coordinates)]

    def describe(group: Warpgroup, thread: int) -> Transfer:
        start = int(read_shared(group)[thread])
        map_offset = int(read_map(group)[thread]) - PARAMETER_WINDOW
        check_alignment(start, 128)
        check_alignment(map_offset, 64)
        tensor_map = TensorMap.from_buffer_copy(group.block.launch.parameters.data, map_offset)
        tensor_map.check()
        if tensor_map.rank != len(read_corner):
            raise Fault(f"the tensor map has {tensor_map.rank} axes")
        corner = [int(read(group)[thread]) for read in read_corner]
        in_global, is_inside = tensor_map.elements(corner)
        unswizzled = start + tensor_map.itemsize * np.arange(len(in_global))
        in_shared = swizzled(unswizzled, tensor_map.swizzle)
        return Transfer(in_shared, in_global, is_inside, tensor_map.itemsize)

    return describe


def _bulk_load(describe: Describe, barrier: Operand) -> Action:
    read_barrier = address_reader(barrier)

    def start(group: Warpgroup, thread: int) -> None:
        block = group.block
        in_shared, in_global, is_inside, itemsize = describe(group, thread)
        mbarrier = mbarrier_at(block, int(read_barrier(group)[thread]))
        cells = block.shared.cells(in_shared, itemsize).ravel()
        block.shared.check_async_write(cells, int(group.warp_of[thread]))
        block.shared.start_filling(cells)

        def land() -> None:
            elements = block.shared.bytes.reshape(-1, itemsize)
            elements[in_shared // itemsize] = 0
            if is_inside.any():
                buffer, offsets = group.locate(in_global[is_inside], itemsize)
                values = buffer.read(offsets, block.visibility, by_tma=True)
                elements[in_shared[is_inside] // itemsize] = values
            block.shared.finish_filling(cells, mbarrier.agent, mbarrier.phase + 1)
            mbarrier.pending_bytes -= itemsize * len(in_shared)
            complete_phase_if_due(mbarrier)

        mbarrier.copies.append(land)

    return _in_each_thread(start)


def _bulk_store(describe: Describe) -> Action:
    def start(group: Warpgroup, thread: int) -> None:
        block = group.block
        in_shared, in_global, is_inside, itemsize = describe(group, thread)
        warp = group.warp_of[[thread]]
        cells = block.shared.cells(in_shared, itemsize).ravel()
        block.shared.start_async_read(cells, warp)

        def land() -> None:
            if is_inside.any():
                elements = block.shared.bytes.reshape(-1, itemsize)
                buffer, offsets = group.locate(in_global[is_inside], itemsize)
                buffer.write(offsets, elements[in_shared[is_inside] // itemsize], block.visibility)
            block.shared.finish_async_read(cells, warp)

        group.bulk_stores.add(land)

    return _in_each_thread(start)


def _in_each_thread(start: Callable[[Warpgroup, int], None]) -> Action:
    def run(group: Warpgroup) -> None:
        for thread in THREADS[group.active]:
            start(group, thread)

    return run


@instruction(rf"cp\.async\.bulk\.{TO_SHARED}")
def load_bytes(target: Operand, source: Operand, size: Operand, barrier: Operand) -> Action:
    return _bulk_load(_contiguous(target, source, size), barrier)


@instruction(rf"cp\.async\.bulk\.{TO_GLOBAL}")
def store_bytes(target: Operand, source: Operand, size: Operand) -> Action:
    return _bulk_store(_contiguous(source, target, size))


@instruction(rf"{TENSOR}\.{TO_SHARED}")
def load_box(target: Operand, tensor: Operand, barrier: Operand) -> Action:
    return _bulk_load(_box(target, tensor), barrier)


@instruction(rf"{TENSOR}\.{TO_GLOBAL}")
def store_box(tensor: Operand, source: Operand) -> Action:
    return _bulk_store(_box(source, tensor))
