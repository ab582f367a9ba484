"""Compares a back end of the experts with the reference, with NaN in every unused expert."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax_kernels.comparison import Case, random_packed, worst_error
from cbjax_kernels.experts.api import ExpertBackend, mix_experts
from cbjax_kernels.experts.reference import dense_experts
from cbjax_kernels.experts.spec import UNPACKED, ExpertPacking, ExpertSpec, ExpertWeights, Routes
from cbjax_kernels.packed import Packing

PASSES = 5  # Of the Mosaic GPU kernel's loop: one more than its ring has slots.
PIECE = 64  # The inputs that it copies at a time.


@dataclasses.dataclass(frozen=True)
class ExpertCase(Case):
    """A batch for a layer of experts.

    Attributes:
        skew: How much all tokens favour the last experts.
        idle: How many of the first experts no token chooses.
        held: How many experts have their weights here. Unset, all do.
    """

    spec: ExpertSpec
    tokens: int
    hidden: int
    dtype: str
    bias: bool = False
    skew: float = 0
    idle: int = 0
    held: int | None = None
    packing: ExpertPacking = UNPACKED

    def inputs(self) -> tuple[Any, Routes, ExpertWeights]:
        random, count, inner = np.random.default_rng(0), self.spec.count, self.spec.inner

        def normal(*shape: int, scale: float = 1) -> Any:
            return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))

        held = self.held or count
        scores = random.standard_normal((self.tokens, count)) + self.skew * np.arange(count)
        scores[:, : self.idle] = -np.inf
        experts = np.argsort(-scores)[:, : self.spec.chosen] - (count - held) // 2

        def weight(shape: tuple[int, ...], packing: Packing | None, scale: float) -> Any:
            return random_packed(random, shape, packing) if packing else normal(*shape, scale=scale)

        weights = ExpertWeights(
            weight((held, 2, inner, self.hidden), self.packing[0], 2 * self.hidden**-0.5),
            weight((held, self.hidden, inner), self.packing[1], inner**-0.5),
            normal(held, 2, inner) if self.bias else None,
        )
        shares = random.uniform(0.2, 1, experts.shape)
        routes = Routes._make([experts.astype(np.int32), shares.astype(np.float32)])
        return normal(self.tokens, self.hidden), routes, weights

    def compare(self, backend: ExpertBackend, /, *inputs: Any) -> Array:
        """The back end gets NaN for the first token, and for the experts that nobody chose."""
        x, routes, weights = inputs
        expected = dense_experts(self.spec, x.astype(jnp.float32), routes, weights)
        is_chosen = jnp.isin(jnp.arange(weights.held), routes.experts)[:, None, None]
        down = jax.tree.map(lambda w: jnp.where(is_chosen, w, _not_finite(w.dtype)), weights.down)
        spoiled = x.at[0].set(jnp.nan), routes, weights._replace(down=down)
        return worst_error(mix_experts(backend, self.spec, *spoiled)[1:], expected[1:])


def _not_finite(dtype: Any) -> Array:
    return jnp.array(255 if dtype == jnp.uint8 else jnp.nan, dtype)  # Bytes are MXFP4's.


def expert_cases(
    spec: ExpertSpec,
    hidden: int,
    dtype: str,
    bias: bool,
    tile_sizes: Iterable[int],
    packing: ExpertPacking = UNPACKED,
) -> list[ExpertCase]:
    """A small batch for each size of tile that the Mosaic GPU kernel will use."""
    hidden = _shrunk(hidden, packing[0])
    inner = _shrunk(spec.inner, packing[1])
    gate_up, down = (
        own and own._replace(group=math.gcd(own.group, width))
        for own, width in zip(packing, (hidden, inner), strict=True)
    )
    spec = dataclasses.replace(spec, count=4, chosen=2, inner=inner)
    # With two of four experts a token, that kernel's tile is as large as the batch.
    return [
        ExpertCase(spec, size, hidden, dtype, bias, idle=1, packing=(gate_up, down))
        for size in sorted(tile_sizes)
    ]


def _shrunk(inputs: int, packing: Packing | None) -> int:
    """Inputs that refill the kernel's ring, with as many pieces a pass as the real ones have."""
    most_pieces = 2 * packing.per_byte if packing else 1
    dividing = [n for n in range(1, most_pieces + 1) if inputs % (n * PIECE) == 0]
    return min(inputs, PASSES * PIECE * max(dividing, default=1))
