"""Experts in plain XLA: a loop over the tiles in use, `together` of them a pass.

`lax.ragged_dot` would compute every expert for every token.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from cbjax_kernels.experts.sorting import ALIGN, routing_bytes, row_capacity, tile_capacity
from cbjax_kernels.experts.spec import UNPACKED, ExpertPacking, ExpertSpec, ExpertWeights
from cbjax_kernels.indexing import as_bits, put, take, take_weights
from cbjax_kernels.packed import Packed, expand, is_packed
from cbjax_kernels.rows import Load

LARGEST_TILE = 256
WEIGHTS_A_PASS = 2**26  # The numbers that an accelerator copies, beyond the first tile's.


@dataclasses.dataclass(frozen=True)
class XlaExperts:
    """The `ExpertBackend` in XLA, tuned for a platform."""

    platform: str

    def obstacle(self, spec: ExpertSpec, hidden: int, packing: ExpertPacking = UNPACKED) -> None:
        return None

    def workspace(self, spec: ExpertSpec, hidden: int, load: Load) -> int:
        pairs, size = load.tokens * spec.chosen, self.tile_size(spec, load.tokens)
        tiles = tile_capacity(pairs, spec.count, size)
        together = self._tiles_a_pass(spec, hidden, tiles)
        copy = load.itemsize * 3 * hidden * spec.inner
        tile = copy + 4 * size * (2 * hidden + 3 * spec.inner)
        rows = row_capacity(pairs, spec.count, size)
        routing = routing_bytes(load.tokens, spec.count)
        at_once = (
            spec.count * (tile - copy) * self._reads_in_place(spec, tiles, size, load.itemsize)
        )
        return routing + load.itemsize * rows * hidden + max(together * tile, at_once)

    def tile_size(self, spec: ExpertSpec, tokens: int) -> int:
        """Each tile copies its expert's weights, so most experts should fit in one."""
        mean = tokens * spec.chosen / spec.count
        return ALIGN * math.ceil(min(mean + 2 * math.sqrt(mean), tokens, LARGEST_TILE) / ALIGN)

    def run(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        are_floats = not any(map(is_packed, weights))
        if are_floats and self._reads_in_place(spec, len(tiles), size, rows.dtype.itemsize):
            tiles, rows = _run_first_tiles(spec, size, tiles, rows, weights)
        together = self._tiles_a_pass(spec, rows.shape[1], len(tiles))
        return _run(spec, together, size, tiles, rows, weights)

    def _reads_in_place(self, spec: ExpertSpec, tiles: int, size: int, itemsize: int) -> bool:
        """Whether to read every expert in one batched product beats copying those in use.

        It does on a CPU, with many small tiles. XLA would widen 16-bit weights for such a product.
        """
        return self.platform == "cpu" and itemsize == 4 and tiles > spec.count and size == ALIGN

    def _tiles_a_pass(self, spec: ExpertSpec, hidden: int, tiles: int) -> int:
        # A CPU pays for padding, and an accelerator for each pass of a loop.
        further = 0 if self.platform == "cpu" else WEIGHTS_A_PASS // (3 * hidden * spec.inner)
        return min(1 + further, tiles, spec.count)


def _run_first_tiles(
    spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
) -> tuple[Array, Array]:
    """Runs each expert's first tile in one batched product, and returns the other tiles."""
    expert, _, count = tiles.T
    experts = weights.held
    is_first = (expert != jnp.roll(expert, 1).at[0].set(-1)) & (count > 0)
    firsts = put(jnp.zeros((experts, 3), jnp.int32), jnp.where(is_first, expert, experts), tiles)
    row = rows_of(firsts, size)
    results = _mlp(spec, jnp.take(rows, row, axis=0, fill_value=0), weights)
    is_left = ~is_first & (count > 0)
    place = jnp.where(is_left, jnp.cumsum(is_left) - 1, len(tiles))
    return put(jnp.zeros_like(tiles), place, tiles), put(rows, row, results)


def rows_of(tiles: Array, size: int) -> Array:
    """Their rows' numbers, with one that is out of bounds for each row that a tile lacks."""
    _, first, count = tiles.T
    nth = jnp.arange(size)
    return jnp.where(nth < count[:, None], first[:, None] + nth, jnp.iinfo(jnp.int32).max)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _run(
    spec: ExpertSpec, together: int, size: int, tiles: Array, rows: Array, weights: ExpertWeights
) -> Array:
    # Results replace their rows. XLA would allocate every layer's array of zeros up front.
    def run_pass(bits: Array, expert: Array, row: Array) -> Array:
        results = _mlp(
            spec, take(bits, row).view(rows.dtype), _weights_of(expert, weights, rows.dtype)
        )
        return put(bits, row, as_bits(results))

    return each_pass(together, size, tiles, run_pass, as_bits(rows)).view(rows.dtype)


def _run_and_keep(*arguments: Any) -> tuple[Array, Any]:
    return _run(*arguments), arguments[3:]


def _run_backward(spec: ExpertSpec, together: int, size: int, kept: Any, gradient: Array) -> Any:
    """The same loop. JAX cannot reverse one whose length depends on the routing."""
    tiles, rows, weights = kept

    def run_pass(carry: Any, expert: Array, row: Array) -> Any:
        of_rows, of_weights = carry
        x, of_results = (jnp.take(y, row, axis=0, fill_value=0) for y in (rows, of_rows))
        own = _weights_of(expert, weights, rows.dtype)
        _, pull_back = jax.vjp(functools.partial(_mlp, spec), x, own)
        of_x, of_own = pull_back(of_results.astype(x.dtype))
        pairs = zip(of_weights, of_own, strict=True)
        totals = (None if total is None else total.at[expert].add(y) for total, y in pairs)
        return put(of_rows, row, of_x.astype(jnp.float32)), ExpertWeights._make(totals)

    trained = ExpertWeights._make(None if is_packed(w) else w for w in weights)
    zeros = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), trained)
    sums = each_pass(together, size, tiles, run_pass, (gradient.astype(jnp.float32), zeros))
    return None, *jax.tree.map(lambda total, like: total.astype(like.dtype), sums, (rows, trained))


_run.defvjp(_run_and_keep, _run_backward)


def each_pass(together: int, size: int, tiles: Array, step: Callable[..., Any], carry: Any) -> Any:
    """Calls `step(carry, experts, rows)` until the tiles in use are done."""
    tiles = jnp.pad(tiles, ((0, -len(tiles) % together), (0, 0)))

    def run_pass(i: Array, carry: Any) -> Any:
        own = lax.dynamic_slice_in_dim(tiles, i * together, together)
        return step(carry, own[:, 0], rows_of(own, size))

    return lax.fori_loop(0, -(-(tiles[:, 2] > 0).sum() // together), run_pass, carry)


def _weights_of(experts: Array, weights: ExpertWeights, dtype: DTypeLike) -> ExpertWeights:
    """Those of some experts, with packed ones expanded to `dtype`."""
    own = take_weights(weights, experts)
    return ExpertWeights._make(expand(w, dtype) if is_packed(w) else w for w in own)


def _mlp(spec: ExpertSpec, x: Array, weights: ExpertWeights) -> Array:
    """For `[tiles, size, hidden]`, with each tile's own weights."""
    product = functools.partial(
        jnp.einsum,
        preferred_element_type=jnp.float32,
        precision="highest" if x.dtype == jnp.float32 else None,
    )
    assert not isinstance(weights.gate_up, Packed)
    tiles, _, inner, hidden = weights.gate_up.shape
    gate_up = weights.gate_up.reshape(tiles, 2 * inner, hidden)
    # As in a dense layer, the barriers keep the small operand on the right, which a CPU repacks.
    both = product("nih,nht->nit", gate_up, lax.optimization_barrier(x.swapaxes(1, 2)))
    both = both.reshape(tiles, 2, inner, -1)
    if weights.gate_up_bias is not None:
        both += weights.gate_up_bias[..., None]
    joined = spec.join(both[:, 0], both[:, 1]).astype(x.dtype)
    results = lax.optimization_barrier(product("nhi,nit->nht", weights.down, joined))
    return results.swapaxes(1, 2).astype(x.dtype)
