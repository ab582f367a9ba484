"""The state of a running kernel. A warpgroup's 128 threads run together, as arrays."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tests.ptx import Fault, Unsupported
from tests.ptx.global_memory import Buffer, GlobalMemory, Visibility
from tests.ptx.shared_memory import Clock, Clocks, Ints, SharedMemory

Values = NDArray[Any]  # One for each thread of a warpgroup.
Mask = NDArray[np.bool_]
Completion = Callable[[], None]  # What an asynchronous operation does when it is awaited.

WARP_SIZE = 32
WARPS = 4  # Of a warpgroup.
THREADS = np.arange(WARPS * WARP_SIZE)
LANES = THREADS % WARP_SIZE
EVERY_THREAD = np.ones(len(THREADS), bool)  # A full mask is always this very array.


class Blocked(Exception):
    """The active threads cannot finish their instruction yet. They will try it again."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """What all thread blocks of a kernel's launch have in common.

    Attributes:
        threads: In a thread block.
        shared_bytes: A thread block's dynamic shared memory.
        registers: What ptxas gave each thread.
        is_dependent: Whether it may begin while the kernel before it still runs.
    """

    blocks: int
    threads: int
    shared_bytes: int
    registers: int
    parameters: NDArray[np.uint8]
    memory: GlobalMemory
    is_dependent: bool = False


@dataclasses.dataclass
class Mbarrier:
    """An mbarrier. ISA: "Contents of the mbarrier object".

    Attributes:
        agent: Its number in the clocks. Its time is the number of phases that have completed.
        arrived: What the arrivals so far have released.
        completed: The same, at the end of the last phase.
        copies: The TMA loads that have yet to land.
        was_awaited: Whether some thread has seen the last phase complete.
    """

    agent: int
    expected_arrivals: int
    pending_arrivals: int
    arrived: Clock
    completed: Clock
    pending_bytes: int = 0
    phase: int = 0
    copies: list[Completion] = dataclasses.field(default_factory=list)
    was_awaited: bool = True


@dataclasses.dataclass
class Rendezvous:
    """One use of a named barrier."""

    missing_threads: int
    clock: Clock


class AsyncGroups:
    """Asynchronous operations that are committed in groups, and awaited by the groups' count.

    ISA: "Async-group mechanism". An operation completes only when a wait demands it.
    """

    def __init__(self) -> None:
        self._uncommitted: list[Completion] = []
        self._groups: collections.deque[list[Completion]] = collections.deque()

    def add(self, completion: Completion) -> None:
        self._uncommitted.append(completion)

    def commit(self) -> None:
        self._groups.append(self._uncommitted)
        self._uncommitted = []

    def wait(self, most_pending: int) -> None:
        while len(self._groups) > most_pending:
            for complete in self._groups.popleft():
                complete()

    @property
    def is_idle(self) -> bool:
        return not self._uncommitted and not any(self._groups)


class ThreadBlock:
    """What a thread block's warpgroups share. `mbarriers` are listed by their address."""

    def __init__(self, launch: Launch, index: int) -> None:
        self.launch = launch
        self.index = index
        self.clocks = Clocks(launch.threads // WARP_SIZE)
        self.shared = SharedMemory(launch.shared_bytes, self.clocks)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.named_barriers: dict[int, Rendezvous] = {}
        self.spare_registers = 0
        self.visibility = Visibility(launch.memory.epochs)


class Warpgroup:
    """Four warps, with their registers and their operations in flight.

    Attributes:
        warp_of: Each thread's warp, by its number in the thread block.
        active: The threads that run the current instruction.
        rendezvous: The named barrier at which it has arrived and is waiting.
    """

    def __init__(self, block: ThreadBlock, number: int) -> None:
        thread_ids = number * len(THREADS) + THREADS
        self.block = block
        self.warp_of = thread_ids // WARP_SIZE
        self.warps = self.warp_of[::WARP_SIZE]
        self.registers: dict[str, Values] = {
            "%tid.x": thread_ids.astype(np.uint32),
            "%ctaid.x": np.full(len(THREADS), block.index, np.uint32),
        }
        self.register_limit = block.launch.registers
        self.active: Mask = EVERY_THREAD
        self.rendezvous: Rendezvous | None = None
        self.cp_async = AsyncGroups()
        self.bulk_stores = AsyncGroups()
        self.wgmma = AsyncGroups()
        self.has_awaited_launch = not block.launch.is_dependent

    def locate(self, addresses: Ints, size: int) -> tuple[Buffer, Ints]:
        """Finds addresses in global memory, which the kernel before has to be done with."""
        if not self.has_awaited_launch:
            raise Fault("global memory is used before the wait for the kernel before")
        return self.block.launch.memory.locate(addresses, size)

    @property
    def active_warps(self) -> Ints:
        """The warps that have an active thread."""
        return self.warps[self.active.reshape(WARPS, WARP_SIZE).any(axis=1)]

    def converge(self) -> None:
        """Waits until the whole warpgroup is at this instruction."""
        if self.active is not EVERY_THREAD:
            raise Blocked

    def converge_warps(self) -> None:
        """Waits until each active thread's whole warp is at this instruction."""
        if self.active is not EVERY_THREAD:
            by_warp = self.active.reshape(WARPS, WARP_SIZE)
            if (by_warp.any(axis=1) != by_warp.all(axis=1)).any():
                raise Blocked

    def uniform(self, values: Values) -> int:
        """The one value that all active threads have."""
        active = values[self.active]
        if (active != active[0]).any():
            raise Unsupported("an operand that differs between the threads of a warpgroup")
        return int(active[0])
