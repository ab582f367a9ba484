"""A grouped matmul in XLA: each tile of rows times its expert's weight. It has a gradient."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax_kernels.experts.xla import each_pass
from cbjax_kernels.indexing import put, take_weights
from cbjax_kernels.matmuls.api import matmul
from cbjax_kernels.packed import Packed, Weight, expand, is_packed


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    size: int, tiles: Int[Array, "tiles 3"], rows: Float[Array, "rows inputs"], weight: Weight
) -> Float[Array, "rows *outputs"]:
    """Multiplies by a weight of `[experts, *outputs, inputs]`, with a result in float32.

    Tiles have up to `size` rows. A row that is in no tile gets zeros.
    """

    def run_pass(results: Array, expert: Array, row: Array) -> Array:
        matrix = _matrix_of(expert, weight, rows.dtype)
        return put(results, row[0], matmul(_rows_at(rows, row), matrix, jnp.float32))

    zeros = jnp.zeros((len(rows), *weight.shape[1:-1]), jnp.float32)
    return each_pass(1, size, tiles, run_pass, zeros)


def _forward(
    size: int, tiles: Array, rows: Array, weight: Weight
) -> tuple[Array, tuple[Array, Array, Weight]]:
    return grouped_matmul(size, tiles, rows, weight), (tiles, rows, weight)


def _backward(
    size: int, kept: tuple[Array, Array, Weight], gradient: Array
) -> tuple[None, Array, Array | None]:
    """Runs the same loop. JAX cannot reverse a loop whose length depends on the routing."""
    tiles, rows, weight = kept

    def run_pass(
        sums: tuple[Array, Array | None], expert: Array, row: Array
    ) -> tuple[Array, Array | None]:
        of_rows, of_weight = sums
        matrix = _matrix_of(expert, weight, rows.dtype)
        product = functools.partial(matmul, dtype=jnp.float32)
        _, pull_back = jax.vjp(product, _rows_at(rows, row), matrix)
        of_tile, of_matrix = pull_back(_rows_at(gradient, row))
        if of_weight is not None:
            of_weight = of_weight.at[expert[0]].add(of_matrix.astype(jnp.float32))
        return put(of_rows, row[0], of_tile.astype(jnp.float32)), of_weight

    zeros = None if is_packed(weight) else jnp.zeros(weight.shape, jnp.float32)
    start = jnp.zeros(rows.shape, jnp.float32), zeros
    of_rows, of_weight = each_pass(1, size, tiles, run_pass, start)
    if isinstance(weight, jax.Array):
        of_weight = of_weight.astype(weight.dtype)
    return None, of_rows.astype(rows.dtype), of_weight


grouped_matmul.defvjp(_forward, _backward)


def _rows_at(array: Array, row: Int[Array, "1 size"]) -> Array:
    return jnp.take(array, row[0], axis=0, fill_value=0)


def _matrix_of(expert: Int[Array, "1"], weight: Weight, dtype: DTypeLike) -> Array:
    taken = take_weights(weight, expert)
    return (expand(taken, dtype) if isinstance(taken, Packed) else taken.astype(dtype))[0]
