"""The rule for rows of a few tokens, some of which may be rejected.

A state cannot be rolled back. So a step that verifies drafts only reads the states, and the tokens
that were accepted are then run into them.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.indexing import put, take
from cbjax_kernels.recurrence.chunks import Chunk
from cbjax_kernels.recurrence.convolution import convolve
from cbjax_kernels.recurrence.spec import Filters, RecurrenceSpec, Signals, States, Values
from cbjax_kernels.rows import Rows


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def recur_drafts(
    spec: RecurrenceSpec,
    width: int,
    writes: bool,
    rows: Rows,
    signals: Signals,
    filters: Filters,
    states: States,
    layer: Array,
) -> tuple[Values, States]:
    """As `recur`, for rows that have a past and up to `width` tokens, with any gaps between them.

    Unless it `writes`, the states stay as they are.
    """
    tokens, dtype, kept = len(signals.qkv), signals.qkv.dtype, spec.taps - 1

    def run_row(own: Signals, matrix: Array, tail: Array, count: Array) -> tuple[Array, ...]:
        known = jnp.concatenate([tail.swapaxes(0, 1).astype(dtype), own.qkv])
        lagged = [known[kept - lag :][:width] for lag in range(spec.taps)]
        chunk = Chunk.of(spec, own._replace(qkv=convolve(spec, filters, lagged).astype(dtype)))
        matrix, values = chunk.apply(matrix, dtype)
        return values, matrix, take(known, count + jnp.arange(kept)).swapaxes(0, 1)

    token = rows.token_indices(width, padding=tokens)
    by_row = Signals(*(jnp.take(x, token, axis=0, fill_value=0) for x in signals))
    # Without this, XLA copies all the old matrices, to read them beside writing the new.
    matrices, tails = jax.lax.optimization_barrier([take(x, (layer, rows.slots)) for x in states])
    values, *after = jax.vmap(run_row)(by_row, matrices, tails, rows.q_lens)
    if writes:
        slots = jnp.where(rows.q_lens > 0, rows.slots, states.tails.shape[1])
        pairs = zip(states, after, strict=True)
        states = States(*(put(old, (layer, slots), new.astype(old.dtype)) for old, new in pairs))
    flat = signals.qkv[..., 2 * spec.key_dim :].reshape(tokens, *values.shape[2:])
    return put(flat, token, values), states
