"""A step as a chain of programs, in which all layers of one kind share a program.

On a CPU, a dispatch for each layer costs next to nothing, and compiling each would take most of a
cold start. The programs are the parts of `Step`, so both ways to run a step compute the same.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax.execution.batch import BatchShape
from cbjax.execution.state import State
from cbjax.execution.steps import Computed, Notes, Step, StepResult
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder, DecoderLayer, LayerOutputs, through_layers
from cbjax.models.protocol import Module


class LayerCall(NamedTuple):
    """How one layer runs: its program's number, its weights' numbers, and its `Step.offset`."""

    program: int
    weights: list[int]
    offset: np.int32


def has_repeated_layers(model: Module) -> bool:
    """Whether it is a plain decoder, of whose layers more than half repeat an earlier one."""
    return type(model) is Decoder and len(model.config.layers) > 2 * len(set(model.config.layers))


@dataclasses.dataclass(frozen=True)
class LayerwiseStep:
    """One bucket's step, lowered or compiled.

    `programs` has the step's beginning, one program for each kind of layer, and the step's end.
    """

    config: DecoderConfig
    programs: list[Any]
    calls: list[LayerCall]

    @classmethod
    def lower(
        cls, step: Step, model: Decoder, shape: BatchShape, lower: Callable[..., jax.stages.Lowered]
    ) -> Self:
        """`lower(program, weights, *inputs)` lowers a program that takes the state as well."""
        weights, structure = jax.tree.flatten(model)
        numbered = jax.tree.unflatten(structure, range(len(weights)))

        def step_begin(weights: list[Array], state: State, packed: Array) -> Any:
            return step.begin(jax.tree.unflatten(structure, weights), state, shape.unpack(packed))

        def step_end(weights: None, *inputs: Any) -> Any:
            return step.end(*inputs)

        programs = [lower(step_begin, weights, jax.ShapeDtypeStruct((shape.size,), jnp.int32))]
        _, (placement, token_ids, embedded) = programs[0].out_info
        kinds: dict[Any, int] = {}
        calls = []
        notes = Notes([], [])

        def lower_layer(index: int, layer: DecoderLayer, *inputs: Any) -> LayerOutputs:
            first, (own, own_structure) = step.first_like(index), jax.tree.flatten(layer)

            def step_layer(weights: list[Array], *inputs: Any) -> Any:
                return step.layer(first, jax.tree.unflatten(own_structure, weights), *inputs)

            # As for `jax.jit`, the static attributes and the arrays' types decide what is alike.
            kind = first, own_structure, *map(jax.typeof, jax.tree.leaves((own, inputs)))
            if kind not in kinds:
                kinds[kind] = len(programs)
                offset = jax.ShapeDtypeStruct((), jnp.int32)
                programs.append(lower(step_layer, own, placement, offset, *inputs))
            numbers = jax.tree.leaves(numbered.layers[index])
            calls.append(LayerCall(kinds[kind], numbers, step.offset(index)))
            _, (outputs, own_notes) = programs[kinds[kind]].out_info
            notes.add(own_notes)
            return outputs

        hidden = through_layers(step.config, model.layers, embedded, lower_layer)
        programs.append(lower(step_end, None, Computed(placement, token_ids, hidden), notes))
        return cls(step.config, programs, calls)

    def compile(self, options: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, programs=[x.compile(options) for x in self.programs])

    def __call__(
        self, weights: list[Array], state: State, packed: np.ndarray
    ) -> tuple[State, StepResult]:
        state, (placement, token_ids, embedded) = self.programs[0](weights, state, packed)
        notes = Notes([], [])

        def run(index: int, call: LayerCall, *inputs: Any) -> LayerOutputs:
            nonlocal state
            program, own = self.programs[call.program], [weights[i] for i in call.weights]
            state, (outputs, own_notes) = program(own, state, placement, call.offset, *inputs)
            notes.add(own_notes)
            return outputs

        hidden = through_layers(self.config, self.calls, embedded, run)
        return self.programs[-1](None, state, Computed(placement, token_ids, hidden), notes)
