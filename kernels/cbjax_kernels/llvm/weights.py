"""The product of tiles of rows with a weight as it is stored, for the matmul and the experts.

An output is the dot product of a row and a row of the weight. Each lane sums its own terms in
order, and the lanes are added last. So an output has the same bits in any tile and on any thread,
and a 16-bit weight gives the bits that it would give in float32.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.llvm import vectors
from cbjax_kernels.llvm.launch import Kernel, Stage
from cbjax_kernels.llvm.tracing import (
    Index,
    Ref,
    Value,
    Variable,
    clip,
    dot_bfloat16,
    fma,
    from_float16,
    loop,
    maximum,
    minimum,
    shuffle,
    vector,
    when,
)
from cbjax_kernels.packed import MXFP4, Packing, Weight, packing_of

TILE_ROWS = 64  # The most that share one pass over a weight.
PANELS = 8  # Of an item of work. A panel is the few rows of the weight that are multiplied at once.
CHUNK = 768  # The inputs of a pass. A panel of them and a few rows fit the first cache.
FP4_BIAS = 2.0**14  # A float16's exponent has a bias that is greater by 14.


def obstacle(cpu: Cpu, inputs: int, packing: Packing | None) -> str | None:
    """Why a weight cannot be multiplied, or None if it can."""
    if packing and packing.group != inputs and packing.group % cpu.lanes:
        return f"they need FP8 in groups of a multiple of {cpu.lanes}, and here are {packing.group}"
    return None


def tiled_matmul(cpu: Cpu, tiles: Any, rows: Array, weight: Weight) -> Array:
    """The float32 product of `rows` with matrices of `[matrices, outputs, inputs]`.

    `tiles` has (matrix, first row, rows) for each run of up to `TILE_ROWS` rows. The result's other
    rows are undefined.
    """
    _, outputs, inputs = weight.shape
    parts = jax.tree.leaves(weight)
    in_pairs = cpu.has_bfloat16 and inputs % 2 == 0 and rows.dtype == parts[0].dtype == jnp.bfloat16
    product = Product.of(cpu, inputs, parts[0].dtype.name, packing_of(weight), in_pairs, outputs)
    if not in_pairs:
        rows = rows.astype(jnp.float32)
    result = jax.ShapeDtypeStruct((len(rows), outputs), jnp.float32)
    # A weight of floats stands in for its own scales, which are then never read.
    return _kernel(product)(tiles, rows, parts[0], parts[-1], results=[result])[0]


@functools.cache
def _kernel(product: "Product") -> Kernel:
    scales = "uint8" if product.packing == MXFP4 else "float32"
    dtypes = "int32", "float32", product.dtype, scales, "float32"
    return Kernel(product.cpu, [Stage(product.run, product.count)], dtypes, inputs=4)


class WorkItem(NamedTuple):
    """A tile of `height` rows, its results, and the matrix that it is multiplied by."""

    rows: Ref
    height: Value
    values: Ref
    scales: Ref
    out: Ref
    outputs: Value


@dataclasses.dataclass(frozen=True)
class Product:
    """The kernel for weights of one dtype and number of inputs.

    Attributes:
        in_pairs: Whether both factors are bfloat16, of which the CPU multiplies two a lane. The
            kernel then handles each pair as one word of 32 bits.
        rows, columns: Of the results that are summed in registers together.
    """

    cpu: Cpu
    inputs: int
    dtype: str
    packing: Packing | None
    in_pairs: bool
    rows: int
    columns: int

    @classmethod
    def of(
        cls,
        cpu: Cpu,
        inputs: int,
        dtype: str,
        packing: Packing | None,
        in_pairs: bool,
        outputs: int,
    ) -> Self:
        """Sums and a vector for each row fill the registers. One row's results fit a vector."""
        rows, columns = {16: (4, 6), 8: (3, 4), 4: (cpu.registers // 5, 4)}[cpu.lanes]
        return cls(cpu, inputs, dtype, packing, in_pairs, rows, min(columns, outputs))

    @property
    def words(self) -> int:
        """The length of a row."""
        return self.inputs // 2 if self.in_pairs else self.inputs

    def count(self, tiles: Ref, rows: Ref, values: Ref, scales: Ref, out: Ref) -> Value:
        return tiles.shape(0) * self._items_a_tile(out)

    def _items_a_tile(self, out: Ref) -> Value:
        width = PANELS * self.columns
        return (out.shape(1) + width - 1) // width

    def run(self, number: Value, tiles: Ref, rows: Ref, values: Ref, scales: Ref, out: Ref) -> None:
        """Multiplies a tile by `PANELS` panels. A bad tile is cut to the arrays' bounds."""
        outputs = out.shape(1)
        tile = tiles.at(3 * (number // self._items_a_tile(out)))
        first_weight_row = clip(tile[0], 0, values.shape(0) - 1) * outputs
        first_row = clip(tile[1], 0, out.shape(0))
        item = WorkItem(
            rows.at(first_row * self.words),
            minimum(minimum(tile[2], TILE_ROWS), out.shape(0) - first_row),
            values.at(first_weight_row * self._stored_inputs),
            scales.at(first_weight_row * self._groups),
            out.at(first_row * outputs),
            outputs,
        )
        start = number % self._items_a_tile(out) * (PANELS * self.columns)
        stop = minimum(start + PANELS * self.columns, outputs)
        with when(item.height.equals(1)):
            self._multiply_row(item, start, stop)
        with when(item.height > 1):
            self._multiply_rows(item, start, stop)

    def _multiply_row(self, item: WorkItem, start: Value, stop: Value) -> None:
        """A single row is bound by reading the weight, which goes straight to the registers."""
        lanes = self.cpu.lanes
        for column in loop(start, stop, self.columns):
            column = self._whole_panel(item, column)
            readers = self._panel_readers(item, column)
            following = self._bytes_of(item, column + self.columns)
            totals = [Variable(vectors.full(0, lanes)) for _ in readers]
            step_bytes = self.columns * self._row_bytes * lanes // self.words
            for word, count in vectors.pieces(self.words, lanes):
                for line in range(0, step_bytes, vectors.CACHE_LINE):
                    following.prefetch(word // lanes * step_bytes + line)
                x = item.rows.load(word, lanes, count)
                for total, read in zip(totals, readers, strict=True):
                    total.value = self._multiply_add(x, read(word, count), total.value)
            item.out.store(column, vectors.sums([x.value for x in totals]), self.columns)

    def _multiply_rows(self, item: WorkItem, start: Value, stop: Value) -> None:
        """Several rows share each panel, which is widened once, into the first cache."""
        lanes = self.cpu.lanes
        chunks = -(-self.words // CHUNK)
        length = -(-self.words // (chunks * lanes)) * lanes
        panel = Ref.scratch(length * self.columns)
        # Between chunks, each panel's and row's sums wait here, lane by lane.
        waiting_size = (TILE_ROWS + self.rows) * self.columns * lanes
        waiting = Ref.scratch(PANELS * waiting_size) if chunks > 1 else None
        for first in loop(0, self.words, length):
            end = minimum(first + length, self.words)
            for nominal in loop(start, stop, self.columns):
                column = self._whole_panel(item, nominal)
                self._widen(self._panel_readers(item, column), first, end, panel)
                own = waiting and waiting.at((nominal - start) // self.columns * waiting_size)
                for row in loop(0, item.height, self.rows):
                    self._multiply_tile(item, row, column, first, end, panel, own)

    def _widen(self, readers: Sequence["Reader"], first: Value, end: Value, panel: Ref) -> None:
        def widen_words(word: Index, count: int) -> None:
            target = panel.at((word - first) * self.columns)
            for number, read in enumerate(readers):
                target.store(number * self.cpu.lanes, read(word, count))

        self._for_words(first, end, widen_words)

    def _multiply_tile(
        self,
        item: WorkItem,
        first_row: Value,
        column: Value,
        first: Value,
        end: Value,
        panel: Ref,
        waiting: Ref | None,
    ) -> None:
        """Rows past the tile's end repeat its last."""
        lanes = self.cpu.lanes
        numbers = [minimum(first_row + row, item.height - 1) for row in range(self.rows)]
        rows = [item.rows.at(number * self.words) for number in numbers]
        totals = [[Variable(vectors.full(0, lanes)) for _ in range(self.columns)] for _ in rows]
        every_total = [total for of_row in totals for total in of_row]
        if waiting:
            waiting = waiting.at(first_row * self.columns * lanes)
            with when(first > 0):
                for number, total in enumerate(every_total):
                    total.value = waiting.load(number * lanes, lanes)

        # The first two tiles each fetch half of the next panel, behind their arithmetic.
        half = self.columns // 2
        following = self._bytes_of(item, column + self.columns + first_row // self.rows % 2 * half)

        def add_words(word: Index, count: int) -> None:
            for number in range(half):
                offset = word // lanes * (self._row_bytes * lanes // self.words)
                following.prefetch(number * self._row_bytes + offset)
            xs = [row.load(word, lanes, count) for row in rows]
            for number in range(self.columns):
                weights = panel.load((word - first) * self.columns + number * lanes, lanes)
                for x, of_row in zip(xs, totals, strict=True):
                    of_row[number].value = self._multiply_add(x, weights, of_row[number].value)

        self._for_words(first, end, add_words)
        if waiting:
            for number, total in enumerate(every_total):
                waiting.store(number * lanes, total.value)
        with when(end.equals(self.words)):
            for row_number, of_row in zip(numbers, totals, strict=True):
                results = vectors.sums([total.value for total in of_row])
                item.out.store(row_number * item.outputs + column, results, self.columns)

    def _for_words(self, first: Value, end: Value, body: Callable[[Index, int], None]) -> None:
        """Calls `body(word, count)` for each vector of a chunk. A row's last may be short."""
        lanes = self.cpu.lanes
        whole = self.words - self.words % lanes
        for word in loop(first, minimum(end, whole), lanes):
            body(word, lanes)
        if whole < self.words:
            with when(end.equals(self.words)):
                body(whole, self.words - whole)

    def _multiply_add(self, x: Value, weights: Value, total: Value) -> Value:
        return (dot_bfloat16 if self.in_pairs else fma)(x, weights, total)

    def _whole_panel(self, item: WorkItem, column: Value) -> Value:
        """The last panel moves back to end with the weight, and writes some results again."""
        return maximum(minimum(column, item.outputs - self.columns), 0)

    @property
    def _stored_inputs(self) -> int:
        return self.inputs // self.packing.per_byte if self.packing else self.inputs

    @property
    def _groups(self) -> int:
        return self.inputs // self.packing.group if self.packing else 0

    @property
    def _row_bytes(self) -> int:
        return self._stored_inputs * jnp.dtype(self.dtype).itemsize

    def _bytes_of(self, item: WorkItem, column: Value) -> Ref:
        return item.values.at(column * self._stored_inputs).view("uint8")

    def _panel_readers(self, item: WorkItem, column: Value) -> list["Reader"]:
        return [self._reader(item, column + number) for number in range(self.columns)]

    def _reader(self, item: WorkItem, output: Value) -> "Reader":
        values = item.values.at(output * self._stored_inputs)
        scales = item.scales.at(output * self._groups)
        lanes, packing = self.cpu.lanes, self.packing
        if packing is None:
            words = values.view("float32") if self.in_pairs else values
            return lambda word, count: vectors.load_floats(words, word, lanes, count)

        def read_fp8(word: Index, count: int) -> Value:
            scale = scales[0 if self._groups == 1 else word // packing.group]
            return vectors.from_biased_fp8(values.load(word, lanes, count)) * (
                scale * vectors.FP8_BIAS
            )

        def read_mxfp4(word: Index, count: int) -> Value:
            pairs = values.load(word // 2, lanes // 2).astype("int16")
            doubled = shuffle(pairs, pairs, [lane // 2 for lane in range(lanes)])
            # The fields move to their places in a float16, as in `packed.from_fp4_pairs`.
            at_the_top = doubled << vector([12, 8] * (lanes // 2), "int16")
            numbers = from_float16((at_the_top >> 3) & ~0x71FF) * FP4_BIAS
            exponent = scales[word // MXFP4.group] & 0xFF
            return numbers * (exponent << 23).astype("int32").view("float32")

        return read_mxfp4 if packing == MXFP4 else read_fp8


# From a word's number and a count to that vector of a row of the weight, ready to multiply.
Reader = Callable[[Index, int], Value]
