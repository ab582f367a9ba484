"""Runs a kernel's thread blocks, each to its end, and their warpgroups in turns."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tests.ptx import Fault, Unsupported, instructions
from tests.ptx.instructions.operands import Action, Read, reader
from tests.ptx.machine import EVERY_THREAD, THREADS, Blocked, Launch, Mask, ThreadBlock, Warpgroup
from tests.ptx.parser import Instruction, Kernel, Label

MOST_INSTRUCTIONS = 5_000_000  # For one warpgroup. More are taken for an endless loop.
BRANCHES = "bra", "bra.uni"


class Step(NamedTuple):
    """A decoded instruction, which has either an `action` or the `target` of a branch."""

    guard: Read | None
    action: Action | None
    target: int | None
    text: str


class Program:
    """A decoded kernel. It refuses any instruction that it lacks, even one that would not run."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.steps = [self._decode(instruction) for instruction in kernel.instructions]

    def _decode(self, instruction: Instruction) -> Step:
        guard = _decode_guard(instruction)
        if instruction.opcode == "ret":
            return Step(guard, None, len(self.kernel.instructions), instruction.text)
        if instruction.opcode in BRANCHES:
            (label,) = instruction.operands
            assert isinstance(label, Label)
            return Step(guard, None, self.kernel.labels[label], instruction.text)
        return Step(guard, instructions.decode(instruction), None, instruction.text)

    def run(self, launch: Launch, reverse: bool = False) -> None:
        """With `reverse`, the last thread block and its last warpgroup go first."""
        order = -1 if reverse else 1
        with np.errstate(all="ignore"):
            for index in range(launch.blocks)[::order]:
                try:
                    self._run_block(ThreadBlock(launch, index), order)
                except (Fault, Unsupported) as error:
                    raise type(error)(f"{error}, in block {index} of {self.kernel.name}") from None

    def _run_block(self, block: ThreadBlock, order: int) -> None:
        numbers = range(block.launch.threads // len(THREADS))[::order]
        running = [_Threads(self.steps, Warpgroup(block, number)) for number in numbers]
        while running:
            progress = [threads.run() for threads in running]
            if not any(progress):
                waits = [self.steps[index].text for threads in running for index in threads.paths]
                raise Fault(f"deadlock at `{'` and `'.join(waits)}`")
            running = [threads for threads in running if threads.paths]
        # Shared memory passes to the next thread block.
        if any(mbarrier.copies for mbarrier in block.mbarriers.values()):
            raise Fault("the thread block ends with TMA loads in flight")


def _decode_guard(instruction: Instruction) -> Read | None:
    if instruction.guard is None:
        return None
    predicate = reader(instruction.guard.predicate, "pred")
    if instruction.guard.is_negated:
        return lambda group: ~predicate(group)
    return predicate


@dataclasses.dataclass
class _Threads:
    """Follows a warpgroup's threads through the code.

    After a branch they may be on several `paths`, which map an instruction's index to the threads
    that are at it. The earliest path runs first, so paths merge again where they meet.
    """

    steps: list[Step]
    group: Warpgroup
    paths: dict[int, Mask] = dataclasses.field(default_factory=lambda: {0: EVERY_THREAD})
    blocked: set[int] = dataclasses.field(default_factory=set)
    executed: int = 0

    def run(self) -> bool:
        """Runs until every thread has ended or is blocked, and says whether any has advanced."""
        before = self.executed
        self.blocked.clear()
        while ready := self.paths.keys() - self.blocked:
            self._follow(min(ready))
            if self.executed > MOST_INSTRUCTIONS:
                raise Fault("a loop does not end")
        group = self.group
        is_idle = group.cp_async.is_idle and group.bulk_stores.is_idle and group.wgmma.is_idle
        if not self.paths and not is_idle:
            raise Fault("a warpgroup ends with copies or products in flight")
        return self.executed > before

    def _follow(self, index: int) -> None:
        """Runs a path until it branches, is blocked or meets another."""
        threads = self.paths.pop(index)
        while index not in self.paths:
            step = self.steps[index]
            active = threads if step.guard is None else _canonical(threads & step.guard(self.group))
            if step.target is not None:
                self.executed += 1
                self._add_path(step.target, active)
                self._add_path(index + 1, threads & ~active)
                return
            if not self._execute(step, active):
                self.paths[index] = threads
                self.blocked.add(index)
                return
            self.executed += 1
            index += 1
        self._add_path(index, threads)

    def _execute(self, step: Step, active: Mask) -> bool:
        """Says whether the instruction has finished."""
        assert step.action is not None
        self.group.active = active
        try:
            if active is EVERY_THREAD or active.any():
                step.action(self.group)
        except Blocked:
            return False
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error}, at `{step.text[:120]}`") from None
        return True

    def _add_path(self, index: int, threads: Mask) -> None:
        has_returned = index == len(self.steps)
        if has_returned or not threads.any():
            return
        self.paths[index] = _canonical(threads | self.paths.get(index, False))
        self.blocked.discard(index)


def _canonical(threads: Mask) -> Mask:
    return EVERY_THREAD if threads.all() else threads
