"""How the CPU's attention is shared among threads, and how it reads the pool.

The first stage cuts each sequence's new tokens into tiles. In the second, a thread takes a tile and
a KV head through all their blocks of keys. A short tile with a long context is cut into splits
instead, which leave each block's result for the third stage to merge.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cbjax_kernels.attention.llvm.blocks import BLOCK, Blocks, Span, Staged
from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.llvm import vectors
from cbjax_kernels.llvm.launch import Kernel, Stage
from cbjax_kernels.llvm.tracing import (
    Ref,
    Value,
    Variable,
    clip,
    index,
    loop,
    maximum,
    minimum,
    when,
)

TILE_ROWS = 96  # Query heads, over all of a tile's tokens. They share the reading of K and V.
SPLIT = 8  # Blocks.
MOST_SPLIT_TOKENS = 16  # A sequence with more has enough tiles and heads for the threads.
PARTIALS = 1024  # The room for splits' results, each of one token and one block.
NOT_SPLIT = -1
KEYS, VALUES = range(2)


class Arrays(NamedTuple):
    """The kernel's arguments. `out` is `q` itself, and the last three are scratch.

    Attributes:
        rows: The fields of `Rows`, for each.
        factors: The scale, and the cap.
        tasks, merges: Lists of `Task`s, whose first entry holds their length.
    """

    q: Ref
    rows: Ref
    pool: Ref
    table: Ref
    first_tile: Ref
    window: Ref
    factors: Ref
    sinks: Ref
    out: Ref
    tasks: Ref
    merges: Ref
    partials: Ref


class Task(NamedTuple):
    """Blocks [first_block, end_block) of the keys that a tile of tokens sees.

    Attributes:
        token, position: Of the tile's first token, in the batch and in its sequence.
        partial: Where a split leaves its first block's results, or `NOT_SPLIT`.
    """

    slot: Value
    token: Value
    tokens: Value
    position: Value
    first_block: Value
    end_block: Value
    partial: Value


FIELDS = len(Task._fields)


def room_for_partials(tokens: int, longest: int) -> int:
    """The results of splits that a batch has room for. A tile that finds none is not split."""
    if longest <= SPLIT * BLOCK:
        return 1
    return min(tokens * (longest // BLOCK + 2), PARTIALS)


def scratch_shapes(
    blocks: Blocks, tokens: int, rows: int, kv_heads: int, kv: PagedKV
) -> list[jax.ShapeDtypeStruct]:
    """Those of `tasks`, `merges` and `partials`."""
    longest = kv.table.shape[1] * kv.pool.shape[2]
    partials = room_for_partials(tokens, longest)
    tiles = tokens // _tile_tokens(blocks) + rows
    return [
        jax.ShapeDtypeStruct((1 + tiles + partials // SPLIT, FIELDS), jnp.int32),
        jax.ShapeDtypeStruct((1 + tiles, FIELDS), jnp.int32),
        jax.ShapeDtypeStruct((partials, kv_heads, blocks.group, blocks.state_size), jnp.float32),
    ]


@functools.cache
def kernel(blocks: Blocks, pool_dtype: str, page_size: int, lanes: int, sides: int) -> Kernel:
    """The kernel for a pool of this dtype, whose tiles are `[page_size, lanes]`.

    `sides` is as in `AttentionSpec`.
    """

    def attention(refs: tuple[Ref, ...]) -> _Attention:
        return _Attention(blocks, page_size, lanes, sides, Arrays(*refs))

    stages = [
        Stage(lambda _, *refs: attention(refs).plan()),
        Stage(
            lambda item, *refs: attention(refs).attend(item),
            lambda *refs: Arrays(*refs).tasks[0] * Arrays(*refs).q.shape(1),
        ),
        Stage(
            lambda item, *refs: attention(refs).merge(item),
            lambda *refs: Arrays(*refs).merges[0] * Arrays(*refs).q.shape(1),
        ),
    ]
    inputs = ["float32", "int32", pool_dtype, "int32", "int32", "int32", "float32", "float32"]
    results = ["float32", "int32", "int32", "float32"]
    return Kernel(blocks.cpu, stages, inputs + results, len(inputs))


def _tile_tokens(blocks: Blocks) -> int:
    return max(TILE_ROWS // blocks.group, 1)


def _append(tasks: Ref, task: Task) -> None:
    """Only rows that overlap, which is an error, could overfill the list."""
    number = tasks[0] + 1
    with when(number < tasks.shape(0)):
        tasks[0] = number
        for field, value in enumerate(task):
            tasks[number * FIELDS + field] = value


@dataclasses.dataclass(frozen=True)
class _Attention:
    """The stages of one call."""

    blocks: Blocks
    page_size: int
    lanes: int
    sides: int
    arrays: Arrays

    def plan(self) -> None:
        """Lists the tasks. A bad row is cut to the arrays' bounds."""
        arrays, size = self.arrays, _tile_tokens(self.blocks)
        arrays.tasks[0] = 0
        arrays.merges[0] = 0
        partials = Variable(index(0))
        for number in loop(0, arrays.rows.shape(0)):
            row = arrays.rows.at(4 * number)
            slot = clip(row[0], 0, arrays.table.shape(0) - 1)
            first = clip(row[1], 0, arrays.q.shape(0))
            new = clip(row[2], 0, arrays.q.shape(0) - first)
            past = maximum(row[3] - new, 0)
            for nth in loop(0, new, size):
                tokens = minimum(new - nth, size)
                position = past + nth
                first_block = self._first_key(position) // BLOCK
                end_block = (position + tokens + BLOCK - 1) // BLOCK
                tile = Task(
                    slot, first + nth, tokens, position, first_block, end_block, partials.value
                )
                needed = tokens * (end_block - first_block)
                is_long = (end_block - first_block > SPLIT) & (new <= MOST_SPLIT_TOKENS)
                is_split = is_long & (tile.partial + needed <= arrays.partials.shape(0))
                with when(is_split):
                    self._split(tile)
                    partials.value = tile.partial + needed
                with when(~is_split):
                    _append(arrays.tasks, tile._replace(partial=index(NOT_SPLIT)))

    def _split(self, tile: Task) -> None:
        _append(self.arrays.merges, tile)
        for block in loop(tile.first_block, tile.end_block, SPLIT):
            split = tile._replace(
                first_block=block,
                end_block=minimum(block + SPLIT, tile.end_block),
                partial=tile.partial + (block - tile.first_block) * tile.tokens,
            )
            _append(self.arrays.tasks, split)

    def attend(self, item: Value) -> None:
        blocks = self.blocks
        task, head = self._task(self.arrays.tasks, item)
        rows = task.tokens * blocks.group
        is_whole = task.partial.equals(NOT_SPLIT)
        # Staging writes whole vectors, and so may pass the end of a head.
        keys = Ref.scratch((blocks.head_dim + blocks.cpu.lanes) * BLOCK)
        values = Ref.scratch(BLOCK * blocks.width + blocks.cpu.lanes)
        states = Ref.scratch(_tile_tokens(blocks) * blocks.group * blocks.state_size)
        results = Ref.scratch(blocks.rows * blocks.state_size)

        with when(is_whole):
            for row in loop(0, rows):
                blocks.begin(states.at(row * blocks.state_size), self._sink(head, row))
        for block in loop(task.first_block, task.end_block):
            staged = Staged(keys, values, self._seen(task, index(0), rows - 1, block))
            self._stage(task.slot, head, block, staged)
            for first in loop(0, rows, blocks.rows):
                count = minimum(rows - first, blocks.rows)
                self._attend_to_block(task, head, first, count, block, staged, results)
                for row in loop(first, first + count):
                    result = results.at((row - first) * blocks.state_size)
                    with when(is_whole):
                        blocks.merge(states.at(row * blocks.state_size), result)
                    with when(~is_whole):
                        self._copy_state(result, self._partial(task, head, row, block))
        with when(is_whole):
            for row in loop(0, rows):
                blocks.finish(states.at(row * blocks.state_size), self._query(task, head, row))

    def merge(self, item: Value) -> None:
        blocks = self.blocks
        tile, head = self._task(self.arrays.merges, item)
        state = Ref.scratch(blocks.state_size)
        for row in loop(0, tile.tokens * blocks.group):
            blocks.begin(state, self._sink(head, row))
            for block in loop(tile.first_block, tile.end_block):
                blocks.merge(state, self._partial(tile, head, row, block))
            blocks.finish(state, self._query(tile, head, row))

    def _attend_to_block(
        self,
        task: Task,
        head: Value,
        first: Value,
        count: Value,
        block: Value,
        staged: Staged,
        results: Ref,
    ) -> None:
        """Writes the block's own state for `count` rows. Spare registers repeat the last."""
        blocks = self.blocks
        last = first + count - 1
        scores = Ref.scratch(blocks.rows * BLOCK)
        staged = staged._replace(span=self._seen(task, first, last, block))
        queries = [self._query(task, head, minimum(first + n, last)) for n in range(blocks.rows)]
        blocks.score(queries, staged, scores)
        for nth in loop(0, count):
            seen = self._seen(task, first + nth, first + nth, block)
            result = results.at(nth * blocks.state_size)
            blocks.weigh(scores.at(nth * BLOCK), seen, staged.span, self.arrays.factors, result)
        states = [results.at(nth * blocks.state_size) for nth in range(blocks.rows)]
        blocks.add_values(scores, staged, states)

    def _stage(self, slot: Value, head: Value, block: Value, staged: Staged) -> None:
        """Widens a block's K and V into the first cache. It reads no key outside the span."""
        blocks, pool = self.blocks, self.arrays.pool
        lanes = blocks.cpu.lanes
        start, end = staged.span
        key_offsets = Ref.scratch(BLOCK, "int64")
        has_values = self.sides == 2
        value_offsets = Ref.scratch(BLOCK, "int64") if has_values else key_offsets
        line = vectors.CACHE_LINE // jnp.dtype(pool.dtype).itemsize
        for part in loop(0, blocks.head_dim // self.lanes):
            self._locate(slot, head, KEYS, part, block, staged.span, key_offsets)
            if has_values:
                self._locate(slot, head, VALUES, part, block, staged.span, value_offsets)
            for first in loop(start // lanes * lanes, end, lanes):
                # Pages lie anywhere, so the hardware cannot guess what comes next.
                for key in loop(first + lanes, minimum(first + 2 * lanes, end)):
                    for ahead in range(0, self.lanes, line):
                        pool.prefetch(key_offsets[key] + ahead)
                        if has_values:
                            pool.prefetch(value_offsets[key] + ahead)
                offsets = [key_offsets[clip(first + n, start, end - 1)] for n in range(lanes)]
                for column, count in vectors.pieces(self.lanes, lanes):
                    rows = [vectors.load_floats(pool, x + column, lanes, count) for x in offsets]
                    target = staged.keys.at((part * self.lanes + column) * BLOCK + first)
                    for n, across_keys in enumerate(vectors.transposed(rows)[:count]):
                        target.store(n * BLOCK, across_keys)
                for key in loop(maximum(first, start), minimum(first + lanes, end)):
                    target = staged.values.at(key * blocks.width + part * self.lanes)
                    for column, count in vectors.pieces(self.lanes, lanes):
                        row = vectors.load_floats(pool, value_offsets[key] + column, lanes, count)
                        target.store(column, row, count)

    def _locate(
        self,
        slot: Value,
        head: Value,
        side: int,
        part: Value,
        block: Value,
        span: Span,
        offsets: Ref,
    ) -> None:
        """Finds one part of each key in the pool, as `PagedKV` describes, and inside its bounds."""
        arrays, size = self.arrays, self.page_size
        tiles, ring, blocks_per_page = (
            arrays.pool.shape(1),
            arrays.table.shape(1),
            arrays.table.shape(2),
        )
        parts = self.blocks.head_dim // self.lanes
        tile = maximum(arrays.first_tile[0], 0) + (head * self.sides + side) * parts + part
        column = minimum(tile // tiles, blocks_per_page - 1)
        within = tile % tiles
        origin = block * BLOCK
        start, end = origin + span.start, origin + span.end
        for page in loop(start // size, (end + size - 1) // size):
            entry = arrays.table[(slot * ring + page % ring) * blocks_per_page + column]
            first_row = (clip(entry, 0, arrays.pool.shape(0) - 1) * tiles + within) * size
            for key in loop(maximum(page * size, start), minimum((page + 1) * size, end)):
                offsets[key - origin] = (first_row + key - page * size) * self.lanes

    def _task(self, tasks: Ref, item: Value) -> tuple[Task, Value]:
        """An item's task and KV head. The last go first, since a prompt's later tiles see more."""
        heads = self.arrays.q.shape(1)
        fields = tasks.at((tasks[0] - item // heads) * FIELDS)
        return Task(*(fields[field] for field in range(FIELDS))), item % heads

    def _first_key(self, position: Value) -> Value:
        return maximum(position + 1 - self.arrays.window[0], 0)

    def _seen(self, task: Task, first_row: Value, last_row: Value, block: Value) -> Span:
        """The keys of a block that any of these rows sees."""
        start = self._first_key(task.position + first_row // self.blocks.group)
        end = task.position + last_row // self.blocks.group + 1
        return Span(*(clip(key - block * BLOCK, 0, BLOCK) for key in (start, end)))

    def _head_number(self, token: Value, head: Value, row: Value) -> Value:
        """A row's place in `[tokens, kv_heads, group]`, for a tile that starts at `token`."""
        group = self.blocks.group
        return ((token + row // group) * self.arrays.q.shape(1) + head) * group + row % group

    def _query(self, task: Task, head: Value, row: Value) -> Ref:
        """A row's query, which its result replaces."""
        return self.arrays.out.at(self._head_number(task.token, head, row) * self.blocks.head_dim)

    def _sink(self, head: Value, row: Value) -> Value:
        return self.arrays.sinks[head * self.blocks.group + row % self.blocks.group]

    def _partial(self, task: Task, head: Value, row: Value, block: Value) -> Ref:
        first = task.partial + (block - task.first_block) * task.tokens
        return self.arrays.partials.at(self._head_number(first, head, row) * self.blocks.state_size)

    def _copy_state(self, source: Ref, target: Ref) -> None:
        lanes = self.blocks.cpu.lanes
        for column in loop(0, self.blocks.state_size, lanes):
            target.store(column, source.load(column, lanes))
