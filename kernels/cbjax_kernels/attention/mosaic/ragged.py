"""Attention for any number of new tokens per sequence, from the pool or from flat K and V.

A task is one tile of queries for up to 8 heads of one KV head. A thread block runs one task after
another. Each of its consumers, a warpgroup, holds 64 rows of queries and runs the softmax in this
file. How K and V reach it is up to a `Schedule`: `warp_specialized` on Hopper, and `pipelined`
elsewhere.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from cbjax_kernels import mosaic
from cbjax_kernels.attention.mosaic.softmax import LOWEST, Softmax, cap_scores, sink_scores
from cbjax_kernels.attention.mosaic.sources import FlatSource, PoolSource, into
from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Sinks
from cbjax_kernels.attention.tiles import Tiles, plan_tiles
from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic import copies, registers
from cbjax_kernels.mosaic.registers import WGMMA, WGMMA_ROWS, Ref, div, full, iota, rem, spread
from cbjax_kernels.rows import Rows

ALIGN = 8  # A copy into tensor-core layout moves whole groups of 8 rows.
WIDEST_RESULT = 256  # Columns. Their sums fill half of a warpgroup's registers.

ForEachTask = Callable[[Callable[["Task"], None]], None]  # Loops over a thread block's tasks.


class Schedule(Protocol):
    """How a thread block's warpgroups bring in K and V and multiply by them."""

    @property
    def card(self) -> Card: ...
    @property
    def spec(self) -> AttentionSpec: ...
    @property
    def warpgroups(self) -> int: ...
    @property
    def consumers(self) -> int: ...
    @property
    def resident(self) -> int:
        """The thread blocks that fit one multiprocessor together."""

    @property
    def block(self) -> int:
        """Keys per pass of the inner loop."""

    def panel(self, lanes: int) -> int:
        """The columns of a panel, for K and V that are contiguous over `lanes`."""

    def scratch(self, dtype: Any, panel: int, strip: int) -> Any:
        """The types of what `run` gets, for K and V that come `strip` rows at a time."""

    def run(self, for_each_task: ForEachTask, scratch: Any) -> None: ...


class Work(NamedTuple):
    """The ragged kernel's plan: a table with the fields of `Tiles` in its first `count[0]` rows."""

    tiles: Ref
    count: Ref


def packed_heads(spec: AttentionSpec) -> int:
    """Query heads in a consumer's 64 rows, chosen so that no row is padding in any group."""
    return math.gcd(spec.group, WGMMA_ROWS // ALIGN)


def span(spec: AttentionSpec) -> int:
    """Tokens per consumer: its row `h * span + t` is head `h` of token `t`."""
    return WGMMA_ROWS // packed_heads(spec)


def result_parts(spec: AttentionSpec) -> int:
    """The thread blocks that share a wide head's result. Each computes all of its scores."""
    return pl.cdiv(spec.head_dim, WIDEST_RESULT)


def plan(schedule: Schedule, rows: Rows, tokens: int, paged: bool) -> Work:
    size = schedule.consumers * span(schedule.spec)
    window = schedule.spec.window
    tiles = plan_tiles(rows, tokens=tokens, size=size, align=ALIGN, window=window, paged=paged)
    count = (tiles.end > 0).sum(dtype=jnp.int32)
    return Work(jnp.stack(tiles, axis=1, dtype=jnp.int32), count[None])


@functools.partial(jax.jit, static_argnums=0)
def paged_attention(
    schedule: Schedule, work: Work, q: Heads, kv: PagedKV, sinks: Sinks = None
) -> Heads:
    _, _, page_size, lanes = kv.pool.shape
    panel, block = schedule.panel(lanes), schedule.block

    def source(refs: Ref, tile: Tiles, head: Array) -> PoolSource:
        return PoolSource(schedule.spec, block, panel, refs, tile.slot, head, tile.start, tile.end)

    arrays, strip = (kv.pool, kv.table, kv.first_tile[None]), math.gcd(block, page_size)
    return _launch(
        schedule, schedule.scratch(q.dtype, panel, strip), source, work, q, sinks, arrays
    )


@functools.partial(jax.jit, static_argnums=0)
def flat_attention(
    schedule: Schedule,
    work: Work,
    q: Heads,
    k: KeysOrValues,
    v: KeysOrValues,
    sinks: Sinks = None,
) -> Heads:
    panel, block = schedule.panel(schedule.spec.head_dim), schedule.block

    def source(refs: Ref, tile: Tiles, head: Array) -> FlatSource:
        return FlatSource(schedule.spec, block, panel, refs, head, tile.shift)

    arrays = tuple(_as_matrix(schedule.card, x, block) for x in (k, v))
    return _launch(
        schedule, schedule.scratch(q.dtype, panel, block), source, work, q, sinks, arrays
    )


def _as_matrix(card: Card, x: Array, copied_rows: int) -> Array:
    """Flattens the heads. A TMA copy may pass the end but not exceed the size; cp.async neither."""
    padding = max(copied_rows - len(x), 0) if card.has_tma else copied_rows - ALIGN
    return jnp.pad(x.reshape(len(x), -1), ((0, padding), (0, 0)))


def _launch(
    schedule: Schedule,
    scratch: Any,
    source: Callable[[Ref, Tiles, Array], PoolSource | FlatSource],
    work: Work,
    q: Heads,
    sinks: Sinks,
    kv: tuple[Array, ...],
) -> Heads:
    spec = schedule.spec
    packed, parts = packed_heads(spec), result_parts(spec)
    packs = spec.kv_heads * spec.group // packed
    queries = _as_matrix(schedule.card, q, span(spec))
    if sinks is not None:  # One for each of a consumer's rows.
        sinks = jnp.repeat(sink_scores(sinks), span(spec)).reshape(packs, WGMMA_ROWS)

    tasks_a_tile = packs * parts
    blocks = min(len(work.tiles) * tasks_a_tile, schedule.card.multiprocessors * schedule.resident)

    def ragged_kernel(work: Work, q: Ref, sinks: Ref | None, kv: Ref, out: Ref, smem: Any) -> None:
        def task(item: Array) -> Task:
            number = div(item, tasks_a_tile)
            tile = Tiles(*(work.tiles[number, field] for field in range(len(Tiles._fields))))
            pack = rem(div(item, parts), packs)
            part = rem(item, parts) if parts > 1 else 0
            keys = source(kv, tile, div(pack * packed, spec.group))
            return Task(schedule.card, keys, tile, pack, part, q, sinks, out)

        def for_each_task(run: Callable[[Task], None]) -> None:
            mosaic.for_each_item(work.count[0] * tasks_a_tile, blocks, lambda item: run(task(item)))

        schedule.run(for_each_task, smem)

    out = mosaic.kernel(
        schedule.card,
        ragged_kernel,
        out_type=jax.ShapeDtypeStruct((max(len(q), span(spec)), queries.shape[1]), q.dtype),
        scratch=scratch,
        blocks=blocks,
        warpgroups=schedule.warpgroups,
    )(work, queries, sinks, kv)
    return out[: len(q)].reshape(q.shape)


@dataclasses.dataclass(frozen=True)
class Task:
    """What a thread block computes at a time: a `part` of a tile's result for a `pack` of heads.

    Methods that take a `token` work on the consumer whose queries start there.
    """

    card: Card
    source: PoolSource | FlatSource
    tile: Tiles
    pack: Array
    part: Array | int
    q: Ref
    sinks: Ref | None
    out: Ref

    @property
    def key_panels(self) -> range:
        return range(self.source.spec.head_dim // self.source.width)

    @property
    def value_panels(self) -> list[Array | int]:
        """The numbers of the panels in this part of the result."""
        count = len(self.key_panels) // result_parts(self.source.spec)
        return [self.part * count + i for i in range(count)]

    def blocks(self) -> tuple[Array, Array]:
        block = self.source.block
        return div(self.tile.start, block), div(self.tile.end + block - 1, block)

    def written_rows(self, index: Array) -> tuple[Array, Array]:
        """The start and the end of the rows of a block that cannot be another sequence's NaN."""
        first_key = index * self.source.block
        return self.tile.start - first_key, self.tile.written - first_key

    def query_copies(self, token: Array, buffer: Ref) -> list[copies.Copy]:
        spec = self.source.spec
        rows, heads = pl.ds(pl.multiple_of(token, ALIGN), span(spec)), range(packed_heads(spec))
        return [
            copy
            for i in self.key_panels
            for copy in into(buffer.at[i], [self.q.at[rows, self._columns(h, i)] for h in heads])
        ]

    def attend(
        self,
        token: Array,
        multiply_keys: Callable[[Array], Array],
        add_values: Callable[[Array, list[Array], Array], list[Array]],
    ) -> list[Array]:
        """Runs the softmax over the tile's blocks of keys, and returns the result's panels.

        `multiply_keys(index)` gives Q @ K.T for a block, and `add_values(index, accs, weights)`
        adds `weights @ V` to each panel's sums.
        """
        tile, spec, block = self.tile, self.source.spec, self.source.block
        scores_shape, panel_shape = (WGMMA_ROWS, block), (WGMMA_ROWS, self.source.width)
        # Only the blocks at either end need a mask: every query sees the keys between these two.
        seen_from, seen_until = tile.start, tile.own_start + tile.shift + 1
        if spec.window is not None:
            seen_from = jnp.maximum(seen_from, tile.end - spec.window)

        def mask(scores: Array, first_key: Array) -> Array:
            key = first_key + iota(scores_shape, 1)
            age = token + tile.shift + (iota(scores_shape, 0) & (span(spec) - 1)) - key
            visible = (age >= 0) & (key >= tile.start)
            if spec.window is not None:
                visible &= age < spec.window
            return jnp.where(visible, scores, -jnp.inf)

        def absorb_block(index: Array, softmax: Softmax) -> Softmax:
            accs, top, total = softmax
            unmasked, to_base2 = cap_scores(spec, multiply_keys(index))
            first_key = index * block
            is_edge = (first_key < seen_from) | (first_key + block > seen_until)
            scores = lax.cond(is_edge, lambda: mask(unmasked, first_key), lambda: unmasked)
            new_top = jnp.maximum(top, scores.max(axis=1) * to_base2)
            decay = jnp.exp2(top - new_top)
            weights = jnp.exp2(scores * to_base2 - spread(new_top, scores_shape, axis=0))
            accs = [acc * spread(decay, panel_shape, axis=0) for acc in accs]
            total = total * decay + weights.sum(axis=1)
            # This keeps the compiler from sinking the softmax below the waits in `add_values`.
            accs, weights, top, total = lax.optimization_barrier(
                (accs, weights.astype(self.q.dtype), new_top, total)
            )
            return add_values(index, accs, weights), top, total

        top, total = (full((WGMMA_ROWS,), x, WGMMA.reduce(1)) for x in (LOWEST, 0))
        if self.sinks is not None:
            top, total = registers.load_vector(self.sinks.at[self.pack], axis=0), total + 1
        empty = [full(panel_shape, 0) for _ in self.value_panels], top, total
        accs, _, total = lax.fori_loop(*self.blocks(), absorb_block, empty)
        return [(acc * spread(1 / total, panel_shape, axis=0)).astype(self.q.dtype) for acc in accs]

    def store(self, token: Array, results: list[Array], panels: Ref, rows: Ref) -> None:
        """Writes the rows of a consumer's result that belong to the tile's sequence.

        They go by way of `panels` in tensor-core layout, or singly by way of the plain `rows`.
        """
        card, tile, spec = self.card, self.tile, self.source.spec
        tokens, heads = span(spec), range(packed_heads(spec))
        owns_all = (token >= tile.own_start) & (token + tokens <= tile.own_end)

        @pl.when(owns_all)
        def _() -> None:
            for i, result in enumerate(results):
                panels[i] = result
            copies.commit(card)
            own = pl.ds(pl.multiple_of(token, ALIGN), tokens)
            for i, panel in enumerate(self.value_panels):
                for head in heads:
                    source = panels.at[i, pl.ds(head * tokens, tokens)]
                    copies.store(card, source, self.out.at[own, self._columns(head, panel)])
            copies.finish_stores(card)

        def store_token(panel: Array | int, t: Array) -> None:
            for head in heads:
                source = rows.at[pl.ds(head * tokens + t - token, 1)]
                copies.store(card, source, self.out.at[pl.ds(t, 1), self._columns(head, panel)])

        @pl.when(~owns_all)
        def _() -> None:  # There is no masked store, and the other rows are a neighbour's.
            owned = jnp.maximum(token, tile.own_start), jnp.minimum(token + tokens, tile.own_end)
            for panel, result in zip(self.value_panels, results, strict=True):
                registers.store_unoptimized(rows, result)
                copies.commit(card)
                pl.loop(*owned)(functools.partial(store_token, panel))
                copies.finish_stores(card)

    def _columns(self, head: int, panel: Array | int) -> pl.Slice:
        """Where a panel of one of this task's heads lies in the queries and the result."""
        number = (self.pack * packed_heads(self.source.spec) + head) * len(self.key_panels) + panel
        return pl.ds(number * self.source.width, self.source.width)
