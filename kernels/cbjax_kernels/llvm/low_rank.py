"""Adds each token's own adapter's change to a product, in place.

Masking would multiply every token by every adapter, and a CPU has no arithmetic to spare for that.
Here tokens are grouped by adapter. A result has the same bits in any group and on any thread.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.experts.sorting import sort_by_expert
from cbjax_kernels.llvm import vectors
from cbjax_kernels.llvm.launch import Kernel, Stage
from cbjax_kernels.llvm.tracing import Index, Ref, Value, Variable, fma, index, loop, minimum, when
from cbjax_kernels.matmuls.low_rank import LowRankSpec, Span

TILE_TOKENS = 16  # Of an item of work.
TOKENS = 4  # Those whose sums are in registers together.


def add_low_rank(
    cpu: Cpu, spec: LowRankSpec, y: Array, x: Array, a: Array, b: Array, selected: Array
) -> Array:
    """Computes what `add_by_masking` does, in float32."""
    sorting = sort_by_expert(selected[:, None], spec.adapters, TILE_TOKENS)
    flat = y.reshape(len(y), -1).astype(jnp.float32)
    kernel = _kernel(LowRankProduct(cpu, spec, x.shape[1], flat.shape[1], a.dtype.name))
    inputs = sorting.tiles, sorting.tokens, x.astype(jnp.float32), a, b, flat
    (result,) = kernel(*inputs, results=[flat], aliases={5: 0})
    return result.reshape(y.shape).astype(y.dtype)


@functools.cache
def _kernel(product: "LowRankProduct") -> Kernel:
    dtypes = "int32", "int32", "float32", product.dtype, product.dtype, "float32", "float32"
    stage = Stage(product.run, lambda tiles, *others: tiles.shape(0))
    return Kernel(product.cpu, [stage], dtypes, inputs=6)


@dataclasses.dataclass(frozen=True)
class LowRankProduct:
    """The kernel for stacks of one shape and dtype."""

    cpu: Cpu
    spec: LowRankSpec
    inputs: int
    outputs: int
    dtype: str

    @property
    def width(self) -> int:
        """The vectors of sums that each of the `TOKENS` has in registers."""
        return 4 if self.cpu.registers >= 32 else 2

    def run(
        self, number: Value, tiles: Ref, tokens: Ref, x: Ref, a: Ref, b: Ref, _: Ref, y: Ref
    ) -> None:
        """Serves one tile, of (adapter, first entry of `tokens`, count)."""
        rank = self.spec.rank
        tile = tiles.at(3 * number)
        adapter = tile[0]
        members = tokens.at(tile[1])
        count = tile[2]
        low_rank = Ref.scratch(TOKENS * rank)
        for projection, spans in enumerate(self.spec.spans):
            first_row = (adapter * len(self.spec.spans) + projection) * rank
            for first in loop(0, count, TOKENS):
                # Tokens past the tile's end repeat its last.
                group = [members[minimum(first + nth, count - 1)] for nth in range(TOKENS)]
                rows = [x.at(token * self.inputs) for token in group]
                self._shrink(rows, a.at(first_row * self.inputs), low_rank)
                # An adapter that leaves a projection alone has zeros, so its `b` is not read.
                with when(_has_nonzero(low_rank, TOKENS * rank)):
                    results = [y.at(token * self.outputs) for token in group]
                    for span in spans:
                        self._expand(low_rank, b.at(first_row * self.outputs), results, span)

    def _shrink(self, rows: Sequence[Ref], a: Ref, low_rank: Ref) -> None:
        """Fills `low_rank` with the rows' products with `a`."""
        lanes = self.cpu.lanes
        rank = self.spec.rank
        width = min(self.width, rank)
        for nominal in loop(0, rank, width):
            first = minimum(nominal, rank - width)  # The last pass computes some columns again.
            totals = [[Variable(vectors.full(0, lanes)) for _ in range(width)] for _ in rows]
            for word, count in vectors.pieces(self.inputs, lanes):
                xs = [row.load(word, lanes, count) for row in rows]
                for column in range(width):
                    start = (first + column) * self.inputs + word
                    a.prefetch(start + width * self.inputs)
                    weights = vectors.load_floats(a, start, lanes, count)
                    for values, of_row in zip(xs, totals, strict=True):
                        of_row[column].value = fma(values, weights, of_row[column].value)
            for nth, of_row in enumerate(totals):
                low_rank.store(nth * rank + first, vectors.sums([x.value for x in of_row]), width)

    def _expand(self, low_rank: Ref, b: Ref, results: Sequence[Ref], span: Span) -> None:
        """Adds the products of `low_rank` with `b` to the results' outputs in a span."""
        lanes = self.cpu.lanes
        for repeat in loop(0, span.repeats):
            start = repeat * span.stride + span.start
            for offset, size in vectors.pieces(span.length, self.width * lanes):
                counts = {x: min(size - x, lanes) for x in range(0, size, lanes)}
                self._expand_piece(low_rank, b, results, start + offset, counts)

    def _expand_piece(
        self, low_rank: Ref, b: Ref, results: Sequence[Ref], start: Index, counts: dict[int, int]
    ) -> None:
        """Serves a few vectors of outputs. `counts` has the length of each, by its offset."""
        lanes = self.cpu.lanes
        totals = [
            {x: Variable(result.load(start + x, lanes, count)) for x, count in counts.items()}
            for result in results
        ]
        for column in loop(0, self.spec.rank):
            row = b.at(column * self.outputs + start)
            factors = [low_rank[column + nth * self.spec.rank] for nth in range(TOKENS)]
            for offset, count in counts.items():
                row.prefetch(offset + self.width * lanes)
                weights = vectors.load_floats(row, offset, lanes, count)
                for factor, of_result in zip(factors, totals, strict=True):
                    of_result[offset].value = fma(factor, weights, of_result[offset].value)
        for result, of_result in zip(results, totals, strict=True):
            for offset, count in counts.items():
                result.store(start + offset, of_result[offset].value, count)


def _has_nonzero(numbers: Ref, count: int) -> Value:
    bits = Variable(index(0))
    for number in loop(0, count):
        bits.value |= numbers.view("int32")[number]
    return ~bits.value.equals(0)
