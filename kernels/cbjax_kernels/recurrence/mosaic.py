"""The gated delta rule for one new token per sequence, in place.

The rows of a head's matrix do not interact. So one warpgroup takes 64 of them, and each is read
once and written once.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels import mosaic
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, registers
from cbjax_kernels.mosaic.registers import WGMMA, WGMMA_ROWS, Ref, div, rem
from cbjax_kernels.recurrence.spec import Matrices, RecurrenceSpec, Signals, Values
from cbjax_kernels.recurrence.xla import XlaRecurrence
from cbjax_kernels.rows import Load, Rows

# There is no kernel for prompts, whose chunks are matmuls.
PROMPTS = dataclasses.replace(XlaRecurrence.for_platform("gpu"), rows=0)


@dataclasses.dataclass(frozen=True)
class MosaicRecurrence:
    """The `RecurrenceBackend` for a card."""

    card: Card

    def obstacle(self, spec: RecurrenceSpec) -> str | None:
        if spec.key_dim not in (64, 128) or spec.value_dim % 64:
            return (
                "they need recurrent heads with keys of 64 or 128 and values in multiples of 64, "
                f"and here are {spec.key_dim} and {spec.value_dim}"
            )
        return None

    def workspace(self, spec: RecurrenceSpec, load: Load) -> int:
        return PROMPTS.workspace(spec, load)

    def decode(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return _decode(self.card, spec, *batch)

    def ragged(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return PROMPTS.ragged(spec, *batch)


def _decode(
    card: Card, spec: RecurrenceSpec, rows: Rows, signals: Signals, matrices: Matrices, layer: Array
) -> tuple[Values, Matrices]:
    q, k, v = signals.split(spec)
    matrices_ref = jax.new_ref(matrices)
    results = mosaic.kernel(
        card,
        _recurrence_kernel,
        card,
        matrices_ref,
        out_type=jax.ShapeDtypeStruct(v.shape, jnp.float32),
        scratch=(
            copies.operand(card, jnp.float32, WGMMA_ROWS, spec.key_dim),
            copies.barriers(card, 1),
        ),
        blocks=v.size // WGMMA_ROWS,
    )(
        jnp.stack([rows.slots, rows.q_lens * rows.kv_lens], axis=1, dtype=jnp.int32),
        layer[None],
        q,
        k,
        v,
        jnp.stack([jnp.exp(signals.log_decay), signals.rate], axis=-1),
    )
    return results.astype(signals.qkv.dtype), jax.freeze(matrices_ref)


def _recurrence_kernel(
    card: Card,
    matrices: Ref,
    rows: Ref,
    layer: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    gates: Ref,
    out: Ref,
    scratch: tuple[Ref, Ref],
) -> None:
    matrix_smem, filled = scratch
    (key_heads, group, value_dim), i = v.shape[1:], mosaic.block_index()
    i, block = div(i, value_dim // WGMMA_ROWS), rem(i, value_dim // WGMMA_ROWS)
    i, member = div(i, group), rem(i, group)
    row, head = div(i, key_heads), rem(i, key_heads)
    slot, length, part = rows[row, 0], rows[row, 1], pl.ds(block * WGMMA_ROWS, WGMMA_ROWS)

    def spread(vector: Array, axis: int) -> Array:
        return registers.spread(vector, matrix_smem.shape, axis)

    @pl.when(length > 0)
    def _() -> None:
        stored = matrices.at[layer[0], slot, head, member, part]
        copies.start(card, [(stored, matrix_smem)], filled)
        query, key = (spread(registers.load_vector(x.at[row, head], axis=1), 1) for x in (q, k))
        value = registers.load_vector(v.at[row, head, member, part], axis=0)
        decay, rate = (gates[row, head, member, field] for field in range(2))

        copies.wait(card, filled)
        matrix = registers.select(length > 1, plgpu.load(matrix_smem, layout=WGMMA), 0.0) * decay
        matrix += spread(rate * (value - (matrix * key).sum(axis=1)), 0) * key
        matrix_smem[...] = matrix
        copies.commit(card)
        copies.store(card, matrix_smem, stored)
        registers.store_unoptimized(out.at[row, head, member, part], (matrix * query).sum(axis=1))
        copies.finish_stores(card)
