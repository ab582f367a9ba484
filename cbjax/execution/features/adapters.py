"""Named adapters: fills their stacks in the state, and gives each token of a step its own.

A request's place in the stacks is one of its `model_args`. `engine/adapter_slots.py` assigns it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
from flax import nnx
from jaxtyping import Array, Int

from cbjax.checkpoints.adapters import Kind, linear_at
from cbjax.execution.features.feature import Feature
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.models.adapter_stacks import (
    SelectedAdapters,
    SelectedTableAdapters,
    Stack,
    UnlessNamed,
)
from cbjax.models.layers import Linear
from cbjax.models.protocol import Module
from cbjax.planning.adapter_room import SLOT_ARG, stacks_of
from cbjax.planning.backends import Backends
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax_kernels.indexing import take

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder


LOAD = ProgramKey(Task.LOAD_ADAPTER)


class AdapterStacks(Feature):
    """The feature whose program writes one adapter into `State.adapters`."""

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        rooms = self.plan.adapter_rooms

        def load(
            weights: Leaves, state: State, number: Array, adapter: dict[str, Stack]
        ) -> tuple[State, None]:
            stacks = {}
            for room in rooms:
                start = number * room.total_rank
                halves = zip(
                    state.adapters[room.path], adapter[room.path], room.rank_axes, strict=True
                )
                stacks[room.path] = Stack._make(
                    jax.lax.dynamic_update_slice_in_dim(old, new, start, axis)
                    for old, new, axis in halves
                )
            return state._replace(adapters=stacks), None

        return {LOAD: Program(load, (shaped(()), stacks_of(rooms, 1, self.plan.dtype)))}


def with_adapters(
    model: Module, plan: Plan, backends: Backends, state: State, slots: Int[Array, "tokens"]
) -> Module:
    """Returns the model with which each token gets the adapter of the sample in its slot."""
    if not plan.adapter_rooms:
        return model
    adapters = plan.config.max_adapters
    selected = take(state.model_args[SLOT_ARG], slots)
    copy = jax.tree.map(lambda x: x, model)
    for _, node in list(nnx.iter_graph(copy)):
        if isinstance(node, Linear) and node.adapters:
            node.lora = nnx.Dict(
                {key: UnlessNamed(x, selected) for key, x in node.adapters.items()}
            )
    for room in plan.adapter_rooms:
        kind = SelectedTableAdapters if room.kind == Kind.TABLE else SelectedAdapters
        named = kind(state.adapters[room.path], selected, room.spec(adapters), backends.floats)
        linear = linear_at(copy, room.path)
        # The key is the same in every layer, so that layers of one kind are traced once.
        linear.lora = nnx.Dict({**linear.adapters, f"named_{room.kind}": named})
    return copy
