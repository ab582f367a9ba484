"""How PEFT stores adapters on routed experts.

For fused experts, a projection's adapters lie end to end in one pair of tensors, under the name of
the experts' module. With both projections, the first is wrapped by the second, as its `base_layer`.
Before transformers 5, each expert had three linear layers, with adapters like any other's.
"""

import math
from collections.abc import Callable, Collection

import numpy as np

from cbjax.checkpoints.adapters import Factors, Projection

GATE_UP = "gate_up_proj"
WRAPPED = ".base_layer"


def fused_module(projection: Projection, has_both: bool) -> str:
    """Returns the name under which PEFT stores the adapter of a projection of fused experts."""
    experts = projection.name.rpartition(".")[0]
    return experts + WRAPPED if has_both and projection.key == GATE_UP else experts


def is_stored_as(
    projection: Projection, a_shape: Collection[int], b_shape: Collection[int]
) -> bool:
    """Says whether a pair of PEFT's tensors has the shapes for a projection of fused experts."""
    experts, outputs, inputs = projection.matrix_shape
    rank = next(iter(a_shape), 0)
    has_whole_ranks = rank > 0 and rank % experts == 0
    return has_whole_ranks and (a_shape, b_shape) == ((rank, inputs), (outputs, rank))


def from_fused(
    projection: Projection, a: np.ndarray, b: np.ndarray, is_interleaved: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Converts PEFT's pair to `[experts, rank, inputs]` and `[experts, outputs, rank]`."""
    experts, outputs, inputs = projection.matrix_shape
    if is_interleaved and projection.key == GATE_UP:
        b = np.concatenate([b[0::2], b[1::2]])
    return a.reshape(experts, -1, inputs), b.reshape(outputs, -1, experts).transpose(2, 0, 1)


def to_fused(factors: Factors, is_interleaved: bool) -> tuple[np.ndarray, np.ndarray]:
    """Undoes `from_fused`."""
    a = factors.a.reshape(-1, factors.a.shape[-1])
    b = factors.b.transpose(1, 2, 0).reshape(-1, len(a))
    if is_interleaved and factors.key == GATE_UP:
        b = np.stack(np.split(b, 2), axis=1).reshape(b.shape)
    return a, b


def from_each_expert(
    projection: Projection, read: Callable[[Projection], Factors | None]
) -> Factors | None:
    """Joins the adapters of single experts' linear layers. The gate's and up's ranks add up."""
    experts, outputs, inputs = projection.matrix_shape
    halves = len(projection.layers) // experts
    found = {}
    for number, name in enumerate(projection.layers):
        layer = projection._replace(name=name, matrix_shape=(outputs // halves, inputs))
        if factors := read(layer):
            found[divmod(number, halves)] = factors
    if not found:
        return None

    rank = max(x.rank for x in found.values())
    a = np.zeros((experts, halves, rank, inputs), np.float32)
    b = np.zeros((experts, halves, outputs // halves, halves, rank), np.float32)
    for (expert, half), x in found.items():
        a[expert, half, : x.rank] = x.a
        b[expert, half, :, half, : x.rank] = x.scale * x.b
    total_rank = math.prod(a.shape[1:3])
    joined = a.reshape(experts, total_rank, inputs), b.reshape(experts, outputs, total_rank)
    return projection.factors(*joined, alpha=float(total_rank))
