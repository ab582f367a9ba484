"""The short convolution ahead of the rule, over sequences that lie end to end."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.indexing import put, take
from cbjax_kernels.recurrence.spec import Filters, RecurrenceSpec
from cbjax_kernels.rows import Rows, spread_counts


def convolve(spec: RecurrenceSpec, filters: Filters, lagged: list[Array]) -> Array:
    """`lagged[n]` has, for each token, the input `n` tokens before it."""
    terms = (x.astype(jnp.float32) * filters[..., -1 - lag] for lag, x in enumerate(lagged))
    return getattr(jax.nn, spec.activation)(functools.reduce(jnp.add, terms))


def convolve_rows(
    spec: RecurrenceSpec, filters: Filters, rows: Rows, qkv: Array, tails: Array, layer: Array
) -> tuple[Array, Array]:
    """Goes on from the slots' tails. Returns the result, and the new tails."""
    kept, count = spec.taps - 1, len(rows.slots)
    has_past = (rows.kv_lens > rows.q_lens).reshape(-1, 1, 1, 1)
    past = jnp.where(has_past, take(tails, (layer, rows.slots)), 0).astype(qkv.dtype)
    known = jnp.concatenate([past.swapaxes(1, 2).reshape(count * kept, *qkv.shape[1:]), qkv])

    def input_at(row: Array, nth: Array) -> Array:
        """A negative `nth` reaches into the row's past."""
        start = jnp.where(nth < 0, (row + 1) * kept, count * kept + take(rows.q_starts, row))
        return take(known, start + nth)

    row, nth, _ = spread_counts(rows.q_lens, len(qkv))
    result = convolve(spec, filters, [qkv, *(input_at(row, nth - n) for n in range(1, spec.taps))])
    last = input_at(jnp.arange(count)[:, None], rows.q_lens[:, None] + jnp.arange(-kept, 0))
    slots = jnp.where(rows.q_lens > 0, rows.slots, tails.shape[1])
    tails = put(tails, (layer, slots), last.swapaxes(1, 2).astype(tails.dtype))
    # Without this, XLA puts off the write, and keeps several layers' inputs for it.
    return jax.lax.optimization_barrier((result.astype(qkv.dtype), tails))
