"""The recurrent layers' API: a batch's rows go on from the states in their slots."""

import functools
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cards import Card
from cbjax_kernels.cpus import Cpu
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
from cbjax_kernels.recurrence.xla import XlaRecurrence
from cbjax_kernels.rows import Load, Rows


class RecurrenceBackend(Protocol):
    """A back end for the gated delta rule.

    Runs the rule on convolved `signals`. A row with no past starts from a matrix of zeros.
    """

    def obstacle(self, spec: RecurrenceSpec) -> str | None:
        """Why it cannot serve these layers, or None if it can."""

    def workspace(self, spec: RecurrenceSpec, load: Load) -> int:
        """The bytes that `recur` needs with it, beside its inputs and its result."""

    def decode(
        self,
        spec: RecurrenceSpec,
        rows: Rows,
        signals: Signals,
        matrices: Matrices,
        layer: Array,
        /,
    ) -> tuple[Values, Matrices]:
        """For rows with at most one new token, that of row `i` being token `i`."""

    def ragged(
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
        run = backend.decode if kind == "decode" else backend.ragged
        results, matrices = run(spec, rows, signals, matrices, layer)
        return results, States(matrices, tails)

    single = rows.q_lens == 1
    at = jnp.where(single, rows.q_starts, len(qkv))
    singles, chunks = (rows._replace(q_lens=rows.q_lens * which) for which in (single, ~single))
    own = jax.tree.map(lambda x: take(x, at), signals)
    decoded, matrices = backend.decode(spec, singles, own, matrices, layer)
    results, matrices = backend.ragged(spec, chunks, signals, matrices, layer)
    return put(results, at, decoded), States(matrices, tails)


def recurrence_backend(name: str, device: Any) -> RecurrenceBackend:
    """The back end called "xla", "llvm" or "mosaic", tuned for a JAX device."""
    if name == "xla":
        return XlaRecurrence.for_platform(device.platform)
    if name == "llvm":
        from cbjax_kernels.recurrence.llvm import (
            LlvmRecurrence,  # An engine on a GPU needs no llvmlite.
        )

        return LlvmRecurrence(Cpu.host())
    from cbjax_kernels.recurrence.mosaic import MosaicRecurrence  # Pallas is slow to import.

    return MosaicRecurrence(Card.of(device))
