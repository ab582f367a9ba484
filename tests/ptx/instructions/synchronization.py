"""Barriers, fences, and the instructions that act across a warp.

ISA: "Parallel Synchronization and Communication Instructions".
"""

import numpy as np

from tests.ptx import Fault, Unsupported
from tests.ptx.instructions.loads import check_alignment
from tests.ptx.instructions.operands import (
    Action,
    Table,
    address_reader,
    constant_of,
    reader,
    writer,
)
from tests.ptx.machine import (
    LANES,
    THREADS,
    WARP_SIZE,
    Blocked,
    Mbarrier,
    Rendezvous,
    ThreadBlock,
    Warpgroup,
)
from tests.ptx.parser import Immediate, Operand
from tests.ptx.shared_memory import KNOWN, MOST_MBARRIERS

instruction = Table()

IN_SHARED = r"shared(?:::cta)?\.b64"
NAMED_BARRIERS = 16
ONE = Immediate(1)


@instruction(r"bar\.sync|barrier\.sync(?:\.aligned)?")
def named_barrier(name: Operand, thread_count: Operand | None = None) -> Action:
    """ISA: "bar, barrier". Without a count, the whole thread block takes part."""
    read_name = reader(name, "u32")

    def arrive(group: Warpgroup) -> Rendezvous:
        block = group.block
        number = group.uniform(read_name(group))
        if number >= NAMED_BARRIERS:
            raise Fault(f"there is no barrier {number}")
        expected = block.launch.threads if thread_count is None else constant_of(thread_count)
        fresh = Rendezvous(expected, block.clocks.empty())
        rendezvous = block.named_barriers.setdefault(number, fresh)
        rendezvous.clock = np.maximum(rendezvous.clock, block.clocks.release(group.warps))
        rendezvous.missing_threads -= len(THREADS)
        if rendezvous.missing_threads == 0:
            del block.named_barriers[number]
        return rendezvous

    def run(group: Warpgroup) -> None:
        group.converge()
        group.rendezvous = group.rendezvous or arrive(group)
        if group.rendezvous.missing_threads:
            raise Blocked
        group.block.clocks.acquire(group.warps, group.rendezvous.clock)
        group.rendezvous = None

    return run


@instruction(r"fence\.proxy\.async(?:\.shared::cta)?")
def proxy_fence() -> Action:
    return lambda group: group.block.clocks.fence_proxies(group.active_warps)


@instruction(r"fence\.proxy\.async\.global")
def global_proxy_fence() -> Action:
    return lambda group: group.block.visibility.fence_proxies()


@instruction(r"griddepcontrol\.wait")
def await_launch() -> Action:
    """ISA: "griddepcontrol". Kernels run one after another here, so this only has to come first."""

    def run(group: Warpgroup) -> None:
        group.converge()
        group.has_awaited_launch = True

    return run


@instruction(r"griddepcontrol\.launch_dependents|fence\.acq_rel\.gpu")
@instruction(r"fence\.mbarrier_init\.release\.cluster|prefetch\.tensormap")
def no_effect(*operands: Operand) -> Action:
    """These only save time, or order what the simulator does in order anyway."""
    return lambda group: None


@instruction(r"setmaxnreg\.(?P<change>inc|dec)\.sync\.aligned\.u32")
def set_register_limit(limit: Operand, *, change: str) -> Action:
    """ISA: "setmaxnreg". An increase waits until other warpgroups have given up as many."""

    def run(group: Warpgroup) -> None:
        group.converge()
        gain = constant_of(limit) - group.register_limit
        if gain < 0 if change == "inc" else gain > 0:
            raise Fault(f"setmaxnreg.{change} starts from {group.register_limit} registers")
        if gain > group.block.spare_registers:
            raise Blocked
        group.block.spare_registers -= gain
        group.register_limit += gain

    return run


# ISA: "mbarrier".


def mbarrier_at(block: ThreadBlock, address: int) -> Mbarrier:
    if address not in block.mbarriers:
        raise Fault("an mbarrier is used before it is initialized")
    return block.mbarriers[address]


def complete_phase_if_due(mbarrier: Mbarrier) -> None:
    """ISA: "Phase Completion of the mbarrier object"."""
    if mbarrier.pending_arrivals == 0 and mbarrier.pending_bytes == 0:
        mbarrier.phase += 1
        mbarrier.arrived[KNOWN, mbarrier.agent] = mbarrier.phase
        mbarrier.completed = mbarrier.arrived.copy()
        mbarrier.pending_arrivals = mbarrier.expected_arrivals
        mbarrier.was_awaited = False


@instruction(rf"mbarrier\.init\.{IN_SHARED}")
def initialize_mbarrier(location: Operand, count: Operand) -> Action:
    addresses = address_reader(location)
    read_count = reader(count, "u32")

    def run(group: Warpgroup) -> None:
        block = group.block
        address = group.uniform(addresses(group))
        check_alignment(address, 8)
        if address in block.mbarriers or len(block.mbarriers) == MOST_MBARRIERS:
            raise Unsupported(f"an mbarrier that is reused, or over {MOST_MBARRIERS} of them")
        agent = block.clocks.warps + len(block.mbarriers)
        arrivals = group.uniform(read_count(group))
        clocks = block.clocks.empty(), block.clocks.empty()
        block.mbarriers[address] = Mbarrier(agent, arrivals, arrivals, *clocks)

    return run


@instruction(rf"mbarrier\.arrive(?P<expects_bytes>\.expect_tx)?(?:\.release\.cta)?\.{IN_SHARED}")
def arrive_on_mbarrier(
    state: Operand, location: Operand, amount: Operand = ONE, *, expects_bytes: str | None
) -> Action:
    """`amount` is each thread's number of arrivals. With `.expect_tx` it is bytes, for one."""
    addresses = address_reader(location)
    read_amount = reader(amount, "u32")

    def run(group: Warpgroup) -> None:
        mbarrier = mbarrier_at(group.block, group.uniform(addresses(group)))
        if not mbarrier.was_awaited:  # ISA: "Phase of the mbarrier object".
            raise Fault("an mbarrier's phase begins before any thread has awaited the last")
        amounts = read_amount(group)[group.active]
        if expects_bytes:
            mbarrier.pending_bytes += int(amounts.sum())
            mbarrier.pending_arrivals -= len(amounts)
        else:
            mbarrier.pending_arrivals -= int(amounts.sum())
        if mbarrier.pending_arrivals < 0:
            raise Fault("an mbarrier gets more arrivals than it expects")
        released = group.block.clocks.release(group.active_warps)
        mbarrier.arrived = np.maximum(mbarrier.arrived, released)
        complete_phase_if_due(mbarrier)

    return run


@instruction(rf"mbarrier\.try_wait\.parity(?:\.acquire\.cta)?\.{IN_SHARED}")
def wait_for_mbarrier(
    is_complete: Operand, location: Operand, parity: Operand, time_limit: Operand | None = None
) -> Action:
    """Waits for the phase of this parity to complete, and so never times out."""
    addresses = address_reader(location)
    read_parity = reader(parity, "u32")
    write = writer(is_complete, "pred")

    def run(group: Warpgroup) -> None:
        mbarrier = mbarrier_at(group.block, group.uniform(addresses(group)))
        awaited = group.uniform(read_parity(group))
        # TMA loads land only now, when nothing else is missing.
        while mbarrier.phase % 2 == awaited and mbarrier.copies and not mbarrier.pending_arrivals:
            mbarrier.copies.pop(0)()
        if mbarrier.phase % 2 == awaited:
            raise Blocked
        mbarrier.was_awaited = True
        group.block.clocks.acquire(group.active_warps, mbarrier.completed)
        write(group, group.active)

    return run


# These act across a warp, all of which has to take part.


def _check_whole_warp(member_mask: Operand) -> None:
    if constant_of(member_mask) % 2**WARP_SIZE != 2**WARP_SIZE - 1:
        raise Unsupported("a member mask that leaves out part of a warp")


@instruction(r"shfl\.sync\.(?P<mode>bfly|idx)\.b32")
def shuffle(
    target: Operand, source: Operand, lane: Operand, clamp: Operand, mask: Operand, *, mode: str
) -> Action:
    """ISA: "shfl.sync"."""
    _check_whole_warp(mask)
    if constant_of(clamp) != WARP_SIZE - 1:
        raise Unsupported("a shuffle within segments of a warp")
    read = reader(source, "b32")
    read_lane = reader(lane, "s32")
    write = writer(target, "b32")

    def run(group: Warpgroup) -> None:
        group.converge_warps()
        operand = read_lane(group) % WARP_SIZE
        source_lanes = LANES ^ operand if mode == "bfly" else operand
        write(group, read(group)[THREADS - LANES + source_lanes])

    return run


@instruction(r"elect\.sync")
def elect(leader: Operand, is_leader: Operand, mask: Operand) -> Action:
    """ISA: "elect.sync". Which lane leads is unspecified, but it is always the same one."""
    _check_whole_warp(mask)
    write_leader = writer(leader, "u32")
    write_is_leader = writer(is_leader, "pred")

    def run(group: Warpgroup) -> None:
        group.converge_warps()
        write_leader(group, np.zeros(len(THREADS), np.uint32))
        write_is_leader(group, LANES == 0)

    return run
