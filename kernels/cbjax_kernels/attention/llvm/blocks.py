"""The arithmetic of attention over one block of keys, and the merge of blocks' results.

Blocks are fixed by position, each has a softmax of its own, and they are merged in order. So a
query's result has the same bits in any tile, whether one thread or many went through its keys.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.llvm import vectors
from cbjax_kernels.llvm.tracing import (
    Ref,
    Value,
    Variable,
    fma,
    index,
    loop,
    maximum,
    vector,
    where,
)

BLOCK = 128  # Keys.
LOWEST = -1e30  # A top score is never less, so a row that sees nothing gives no NaN.


class Span(NamedTuple):
    """Keys [start, end), counted from the start of their block."""

    start: Value
    end: Value


class Staged(NamedTuple):
    """A block in float32: K as `[head_dim, BLOCK]`, V as `[BLOCK, width]`, and the keys in use."""

    keys: Ref
    values: Ref
    span: Span


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Attention's arithmetic for one shape of heads. A row is one query head of one token.

    A row's state is its weighted sum of values, then its top score, and then its total weight. The
    last two each fill a vector.
    """

    cpu: Cpu
    group: int
    head_dim: int
    is_capped: bool = False

    @property
    def rows(self) -> int:
        """Those that are summed in registers together. A decode's should leave none idle."""
        return 3 if self.group % 3 == 0 else 4

    @property
    def columns(self) -> int:
        """The numbers of each such row."""
        return self.cpu.lanes * self.cpu.registers // 8

    @property
    def width(self) -> int:
        """A head's size, padded to whole `columns`."""
        return self.head_dim + -self.head_dim % self.columns

    @property
    def state_size(self) -> int:
        return self.width + 2 * self.cpu.lanes

    def score(self, queries: Sequence[Ref], block: Staged, scores: Ref) -> None:
        """Writes Q @ K.T for a few rows, as `[rows, BLOCK]`."""
        start = block.span.start // self.columns * self.columns
        for key in loop(start, block.span.end, self.columns):
            self._multiply(
                lambda row, term: queries[row][term],
                block.keys.at(key),
                BLOCK,
                Span(index(0), index(self.head_dim)),
                [scores.at(row * BLOCK + key) for row in range(self.rows)],
            )

    def weigh(self, scores: Ref, seen: Span, used: Span, factors: Ref, state: Ref) -> None:
        """Turns a row's scores into weights, which are 0 for the `used` keys that are not `seen`.

        `factors` has the scale and the cap.
        """
        lanes = self.cpu.lanes
        start = used.start // lanes * lanes
        top = Variable(vectors.full(LOWEST, lanes))
        for first in loop(start, used.end, lanes):
            scaled = scores.load(first, lanes) * factors[0]
            if self.is_capped:
                scaled = vectors.tanh(scaled / factors[1]) * factors[1]
            key = vector(range(lanes), "int32") + first.astype("int32")
            is_seen = (key >= seen.start.astype("int32")) & (key < seen.end.astype("int32"))
            masked = where(is_seen, scaled, float("-inf"))
            scores.store(first, masked)
            top.value = maximum(masked, top.value)

        highest = vectors.across(maximum, top.value)
        total = Variable(vectors.full(0, lanes))
        for first in loop(start, used.end, lanes):
            weights = vectors.exp(scores.load(first, lanes) - highest)
            scores.store(first, weights)
            total.value = total.value + weights
        state.store(self.width, highest)
        state.store(self.width + lanes, vectors.across(Value.__add__, total.value))

    def add_values(self, weights: Ref, block: Staged, states: Sequence[Ref]) -> None:
        """Writes `weights @ V` for a few rows."""
        for column in loop(0, self.width, self.columns):
            self._multiply(
                lambda row, key: weights[row * BLOCK + key],
                block.values.at(column),
                self.width,
                block.span,
                [state.at(column) for state in states],
            )

    def begin(self, state: Ref, sink: Value) -> None:
        """Starts from a sink, whose weight vanishes with the first key if its score is -inf."""
        lanes = self.cpu.lanes
        for column in loop(0, self.width, lanes):
            state.store(column, vectors.full(0, lanes))
        state.store(self.width, maximum(vectors.full(LOWEST, lanes), sink))
        state.store(self.width + lanes, vectors.full(1, lanes))

    def merge(self, state: Ref, block: Ref) -> None:
        """Adds a block's state to a row's. A block of which the row sees nothing changes no bit."""
        lanes = self.cpu.lanes
        old_top = state.load(self.width, lanes)
        block_top = block.load(self.width, lanes)
        top = maximum(block_top, old_top)
        old_share = vectors.exp(old_top - top)
        block_share = vectors.exp(block_top - top)

        def combine(column: Value | int) -> None:
            kept = state.load(column, lanes) * old_share
            state.store(column, fma(block.load(column, lanes), block_share, kept))

        for column in loop(0, self.width, lanes):
            combine(column)
        combine(self.width + lanes)
        state.store(self.width, top)

    def finish(self, state: Ref, out: Ref) -> None:
        lanes = self.cpu.lanes
        total = state.load(self.width + lanes, lanes)
        for column, count in vectors.pieces(self.head_dim, lanes):
            out.store(column, state.load(column, lanes) / total, count)

    def _multiply(
        self,
        left: Callable[[int, Value], Value],
        right: Ref,
        stride: int,
        terms: Span,
        results: Sequence[Ref],
    ) -> None:
        """Writes the sum over `terms` of `left(row, term) * right[term]`, for `columns` columns."""
        lanes = self.cpu.lanes
        starts = range(0, self.columns, lanes)
        totals = [[Variable(vectors.full(0, lanes)) for _ in starts] for _ in results]
        for term in loop(*terms):
            factors = [right.load(term * stride + start, lanes) for start in starts]
            for row, of_row in enumerate(totals):
                number = left(row, term)
                for factor, total in zip(factors, of_row, strict=True):
                    total.value = fma(factor, number, total.value)
        for result, of_row in zip(results, totals, strict=True):
            for start, total in zip(starts, of_row, strict=True):
                result.store(start, total.value)
