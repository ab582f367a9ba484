"""The recurrent layers' API: a batch's rows go on from the states in their slots."""

import functools
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from cbjax_kernels.attention.spec import Rows
from cbjax_kernels.hopper import hopper_obstacle
from cbjax_kernels.indexing import put, take
from cbjax_kernels.recurrence.convolution import convolve_rows
from cbjax_kernels.recurrence.spec import (
    Filters,
    Matrices,
    RecurrenceSpec,
    Signals,
    States,
    Values,
)


class RecurrenceBackend(Protocol):
    """`signals` have been convolved. A row with no past starts from a matrix of zeros."""

    def recur_decode(
        self,
        spec: RecurrenceSpec,
        rows: Rows,
        signals: Signals,
        matrices: Matrices,
        layer: Array,
        /,
    ) -> tuple[Values, Matrices]:
        """For rows with at most one new token, that of row `i` being token `i`."""

    def recur_ragged(
        self,
        spec: RecurrenceSpec,
        rows: Rows,
        signals: Signals,
        matrices: Matrices,
        layer: Array,
        /,
    ) -> tuple[Values, Matrices]:
        """For any rows."""


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def recur(
    backend: RecurrenceBackend,
    spec: RecurrenceSpec,
    kind: Literal["prefill", "decode", "mixed"],
    rows: Rows,
    signals: Signals,
    filters: Filters,
    states: States,
    layer: Array,
) -> tuple[Values, States]:
    """`layer` counts recurrent layers alone. The rows' tokens lie end to end, with no gaps.

    The result is undefined at tokens that belong to no row. No sequence's values, not even NaN,
    reach another's result.
    """
    qkv, tails = convolve_rows(spec, filters, rows, signals.qkv, states.tails, layer)
    signals, matrices = signals._replace(qkv=qkv), states.matrices
    if kind != "mixed":
        run = backend.recur_decode if kind == "decode" else backend.recur_ragged
        results, matrices = run(spec, rows, signals, matrices, layer)
        return results, States(matrices, tails)

    single = rows.q_lens == 1
    at = jnp.where(single, rows.q_starts, len(qkv))
    singles, chunks = (rows._replace(q_lens=rows.q_lens * which) for which in (single, ~single))
    own = jax.tree.map(lambda x: take(x, at), signals)
    decoded, matrices = backend.recur_decode(spec, singles, own, matrices, layer)
    results, matrices = backend.recur_ragged(spec, chunks, signals, matrices, layer)
    return put(results, at, decoded), States(matrices, tails)


def mosaic_recurrence_obstacle(device: Any, dtype: DTypeLike, spec: RecurrenceSpec) -> str | None:
    """Why the Mosaic GPU kernel cannot serve these layers' decodes, or None if it can."""
    if obstacle := hopper_obstacle(device, dtype):
        return obstacle
    if spec.key_dim not in (64, 128) or spec.value_dim % 64:
        return (
            "they need recurrent heads with keys of 64 or 128 and values in multiples of 64, "
            f"and here are {spec.key_dim} and {spec.value_dim}"
        )
    return None
