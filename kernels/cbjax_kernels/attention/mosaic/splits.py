"""The decode kernel's tiling and its plan, which cuts long contexts into splits."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from cbjax_kernels import mosaic
from cbjax_kernels.attention.spec import AttentionSpec, decode_keys
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies
from cbjax_kernels.mosaic.registers import Ref
from cbjax_kernels.rows import Rows, spread_counts

BLOCK = 64  # Keys per pass of the inner loop.
MIN_SPLIT = 2  # Blocks. Below this a split's set-up outweighs its work.
FEWEST_SLOTS = 2  # Of the pipeline: one panel in use, and one on its way.


@dataclasses.dataclass(frozen=True)
class DecodeTiling:
    """How the decode kernel fits a card. A stage is a panel of K and one of V."""

    card: Card
    spec: AttentionSpec
    width: int
    stages: int
    fp8: bool = False

    @property
    def columns(self) -> int:
        return pl.cdiv(self.width * self.spec.group, 8) * 8

    @property
    def resident(self) -> int:
        """Warpgroups whose registers and buffers fit one multiprocessor together, if any does."""
        # Each column's sums take registers. So do drafts' masks, and copies without TMA.
        most_columns = 16 if self.card.has_tma or self.width == 1 else 8
        has_registers_for_three = self.spec.head_dim < 256 and self.columns <= most_columns
        most = 3 if has_registers_for_three else 2
        return next((n for n in range(most, 0, -1) if self._slots(n) >= FEWEST_SLOTS), 0)

    @property
    def depth(self) -> int:
        return min(self._slots(self.resident), (4 if self.fp8 else 2) * self.stages)

    @property
    def shares(self) -> int:
        """The splits that the card can run at once."""
        return max(self.card.multiprocessors * self.resident // self.spec.kv_heads, 2)

    def _slots(self, resident: int) -> int:
        """The widest panels that fit beside the queries, the weights and the result."""
        fixed = 2 * self.columns * (2 * self.spec.head_dim + BLOCK)
        fixed += mosaic.REDUCTION_BYTES + copies.BARRIER_BYTES
        panel = 2 * BLOCK * math.gcd(self.spec.head_dim, 128)
        room = self.card.shared_memory_each(resident) - fixed
        return (room - panel) // (panel // 2) if self.fp8 else room // panel


class Split(NamedTuple):
    """Blocks [lo, hi) of a sequence whose `new` tokens see keys [start, end) between them.

    Attributes:
        token: The index of the first new token.
        siblings: The number of the sequence's splits.
        partial: If there are several, where this split leaves its result.
        first_partial: The same for the sequence's first split.
    """

    token: Array
    slot: Array
    new: Array
    start: Array
    end: Array
    lo: Array
    hi: Array
    siblings: Array
    partial: Array
    first_partial: Array


class Work(NamedTuple):
    """The decode kernel's plan: a table with a `Split` in each of its first `count[0]` rows.

    The longest sequences come first.
    """

    splits: Ref
    count: Ref

    def split(self, number: Array) -> Split:
        """Reads a row of the table, inside a kernel."""
        return Split(*(self.splits[number, field] for field in range(len(Split._fields))))


@functools.partial(jax.jit, static_argnums=0)
def plan(tiling: DecodeTiling, rows: Rows) -> Work:
    start, end = decode_keys(tiling.spec, rows)
    order = jnp.argsort(-end)
    start = start[order]
    end = end[order]
    first_block = start // BLOCK
    blocks = (end + BLOCK - 1) // BLOCK - first_block

    # Each sequence gets its share of the splits that the card can run at once, and at least one.
    share = blocks * tiling.shares // jnp.maximum(blocks.sum(), 1)
    fair = jnp.minimum(share, blocks // MIN_SPLIT)
    counts = jnp.where(blocks > 0, jnp.maximum(fair, 1), 0)
    partials = jnp.where(counts > 1, counts, 0)
    first_partial = jnp.cumsum(partials) - partials

    owner, nth, _ = spread_counts(counts, len(order) + tiling.shares)
    row = order[owner]

    def boundary(nth: Array) -> Array:
        return first_block[owner] + blocks[owner] * nth // jnp.maximum(counts[owner], 1)

    split = Split(
        token=rows.q_starts[row],
        slot=rows.slots[row],
        new=rows.q_lens[row],
        start=start[owner],
        end=end[owner],
        lo=boundary(nth),
        hi=boundary(nth + 1),
        siblings=counts[owner],
        partial=first_partial[owner] + nth,
        first_partial=first_partial[owner],
    )
    return Work(jnp.stack(split, axis=1, dtype=jnp.int32), counts.sum(dtype=jnp.int32)[None])
