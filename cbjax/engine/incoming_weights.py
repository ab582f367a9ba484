"""The weights that an engine starts with: first as shapes for the plan, then on its devices."""

from collections.abc import Iterator
from typing import Any, cast

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from cbjax.checkpoints.assembly import place
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.in_memory import check_arrays
from cbjax.checkpoints.narrow import narrowed, widened
from cbjax.checkpoints.weights import declared_shapes, load_weights
from cbjax.execution.weights import NarrowWeights, Weights
from cbjax.models.decoder import Decoder
from cbjax.models.packing import repacked
from cbjax.models.protocol import Module, named_weights, with_weights
from cbjax.parallel.splits import device_bytes, shapes_on
from cbjax.planning.plan import Plan
from cbjax_kernels.packed import packing_of


class IncomingWeights:
    """Weights that have yet to reach an engine.

    Attributes:
        shapes: The engine's model, with shapes and shardings in place of weights.
        incoming_bytes: What each device has to find room for.
        reserved_bytes: The part of that room that has to stay free once the weights are loaded.
    """

    shapes: Module
    incoming_bytes: int
    reserved_bytes = 0

    def for_plan(self, plan: Plan) -> "IncomingWeights":
        """Returns the weights in the form that suits a plan's kernels."""
        return self

    def load(self) -> Module:
        raise NotImplementedError

    def held(self, model: Module, plan: Plan) -> tuple[Module, Weights]:
        """Returns the loaded model and its weights, as an engine with the final plan holds them."""
        return model, Weights(jax.tree.leaves(model))


class FromModule(IncomingWeights):
    """The weights of a user's module. The engine shares those that need no change."""

    def __init__(self, module: Module, mesh: Mesh, dtype: DTypeLike, quantization: str) -> None:
        self._module = module
        packed = repacked(module, quantization) if isinstance(module, Decoder) else module
        self.shapes = shapes_on(mesh, packed, dtype)
        to_copy = [like for weight, like in self._pairs() if not _is_placed(weight, like)]
        self.incoming_bytes = device_bytes(to_copy)

    def load(self) -> Module:
        check_arrays(named_weights(self._module))
        placed = [jax.block_until_ready(place(weight, like)) for weight, like in self._pairs()]
        return with_weights(self.shapes, placed)

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        """Yields each weight of the module, and its shape in the engine."""
        weights = named_weights(self._module).values()
        return zip(weights, named_weights(self.shapes).values(), strict=True)


class FromCheckpoint(IncomingWeights):
    """The weights of a checkpoint. Their shapes are what its config declares."""

    def __init__(self, checkpoint: Checkpoint, mesh: Mesh, dtype: str, quantization: str) -> None:
        self.checkpoint = checkpoint
        self.shapes = shapes_on(mesh, declared_shapes(checkpoint, dtype, quantization), dtype)
        self.incoming_bytes = device_bytes(self.shapes)
        self._options = dtype, mesh, quantization

    def for_plan(self, plan: Plan) -> IncomingWeights:
        return NarrowFromCheckpoint(self) if _can_be_narrow(plan) else self

    def load(self, is_narrow: bool = False) -> Module:
        return load_weights(self.checkpoint, *self._options, is_narrow)


class NarrowFromCheckpoint(IncomingWeights):
    """A checkpoint's weights that stay in 16 bits, while the kernels compute in float32.

    An update may widen them, so the plan keeps room for that.
    """

    def __init__(self, wide: FromCheckpoint) -> None:
        self._wide = wide
        self.shapes = narrowed(cast(Decoder, wide.shapes), wide.checkpoint.packed().headers)
        self.incoming_bytes = wide.incoming_bytes
        self.reserved_bytes = wide.incoming_bytes - device_bytes(self.shapes)

    def load(self) -> Module:
        return self._wide.load(is_narrow=True)

    def held(self, model: Module, plan: Plan) -> tuple[Module, Weights]:
        if _can_be_narrow(plan):
            return model, NarrowWeights(jax.tree.leaves(model))
        # The kernels have failed their self-check.
        return super().held(widened(cast(Decoder, model)), plan)


def _can_be_narrow(plan: Plan) -> bool:
    return plan.dtype == "float32" and plan.kernels.widen_weights


def _is_placed(weight: Any, like: Any) -> bool:
    """Says whether a weight already has the packing, dtype and sharding that the engine needs."""
    if packing_of(weight) != packing_of(like):
        return False
    if packing_of(weight):
        return all(map(_is_placed, jax.tree.leaves(weight), jax.tree.leaves(like)))
    is_alike = isinstance(weight, jax.Array) and weight.dtype == like.dtype
    return is_alike and weight.sharding.is_equivalent_to(like.sharding, weight.ndim)
