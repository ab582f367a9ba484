"""`host_cache_bytes`: copies preempted samples' KV and recurrent states to the host and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from cbjax.execution.features.feature import Feature
from cbjax.execution.features.recurrent import read_state, write_state
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax_kernels import States
from cbjax_kernels.indexing import put, take

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

SAVE_BLOCKS = ProgramKey(Task.SAVE_BLOCKS)
RESTORE_BLOCKS = ProgramKey(Task.RESTORE_BLOCKS)
SAVE_STATE = ProgramKey(Task.SAVE_STATE)
RESTORE_STATE = ProgramKey(Task.RESTORE_STATE)

T = TypeVar("T")


class Swap(Feature):
    """The feature with the programs for swapping. The scheduler runs them through a `HostMover`."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        assert self.plan.swap is not None
        pool = builder.state.pool
        blocks = shaped((self.plan.swap.piece_blocks,))
        piece = jax.ShapeDtypeStruct(
            (*blocks.shape, *pool.shape[1:]), pool.dtype, sharding=pool.sharding
        )
        programs = {
            SAVE_BLOCKS: Program(save_blocks, (blocks,), builder.state_shardings.pool),
            RESTORE_BLOCKS: Program(restore_blocks, (blocks, piece)),
        }
        if self.config.recurrences:
            slot = shaped(())
            one_state = jax.tree.map(
                lambda x: x.update(shape=(x.shape[0], 1, *x.shape[2:])), builder.state.recurrent
            )
            programs[SAVE_STATE] = Program(save_state, (slot,), builder.state_shardings.recurrent)
            programs[RESTORE_STATE] = Program(restore_state, (slot, one_state))
        return programs


class HostMover:
    """The `scheduling.swap.Mover` of a runner.

    It waits for each copy, or the pieces would pile up on the device.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._shardings = runner.programs.builder.state_shardings

    def save(self, blocks: list[int]) -> jax.Array:
        piece = self._runner.run(SAVE_BLOCKS, np.array(blocks, np.int32))
        return self._to_host(piece, self._shardings.pool)

    def restore(self, piece: jax.Array, blocks: list[int]) -> None:
        on_device = jax.device_put(piece, self._shardings.pool)
        self._runner.run(RESTORE_BLOCKS, np.array(blocks, np.int32), on_device)
        self._wait()

    def save_state(self, slot: int) -> States:
        state = self._runner.run(SAVE_STATE, np.int32(slot))
        return self._to_host(state, self._shardings.recurrent)

    def restore_state(self, state: States, slot: int) -> None:
        on_device = jax.device_put(state, self._shardings.recurrent)
        self._runner.run(RESTORE_STATE, np.int32(slot), on_device)
        self._wait()

    def _to_host(self, arrays: T, sharding: NamedSharding) -> T:
        host = sharding.with_memory_kind("pinned_host")
        with self._runner.stopwatch("wait"):
            return jax.block_until_ready(jax.device_put(arrays, host))

    def _wait(self) -> None:
        with self._runner.stopwatch("wait"):
            self._runner.state.pool.block_until_ready()


def save_blocks(weights: Leaves, state: State, blocks: Array) -> tuple[State, Array]:
    return state, take(state.pool, blocks)


def restore_blocks(
    weights: Leaves, state: State, blocks: Array, piece: Array
) -> tuple[State, None]:
    return state._replace(pool=put(state.pool, blocks, piece)), None


def save_state(weights: Leaves, state: State, slot: Array) -> tuple[State, States]:
    return state, read_state(state, slot)


def restore_state(weights: Leaves, state: State, slot: Array, saved: States) -> tuple[State, None]:
    return write_state(state, slot, saved), None
