"""Compares an attention back end with the reference, on a pool whose unused slots hold NaN."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax_kernels.attention.api import AttentionBackend, FusingBackend, plan_mixed
from cbjax_kernels.attention.pool import NewTokens, PagedKV, new_counters, write_kv
from cbjax_kernels.attention.reference import dense_attention
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Sinks
from cbjax_kernels.comparison import Case, worst_error
from cbjax_kernels.fp8 import FP8, from_fp8
from cbjax_kernels.rows import Rows

Sequence = list[np.ndarray]  # The new tokens' Q, and all tokens' K and V.

LONGEST_DECODE = 6000  # In keys, over all KV heads.


@dataclasses.dataclass(frozen=True)
class AttentionCase(Case):
    """A batch for one kind of attention, in the second of a pool's two layers.

    Attributes:
        lengths: (new tokens, whole length) for each sequence.
        lanes: Of the pool. Unset, a head is one tile.
        tiles: In a block of the pool. Unset, a page is one block.
        width: Of a decode.
        poisoned: The sequences that are all NaN, and whose results do not count.
        fp8: Whether the pool holds 8-bit floats. K and V are then drawn from those.
        stores: Whether a `FusingBackend` gets the new tokens to store, and if it can, to rotate.
            The pool then has NaN in their places.
    """

    kind: Literal["prefill", "decode", "ragged", "mixed"]
    spec: AttentionSpec
    lengths: tuple[tuple[int, int], ...]
    dtype: str
    sinks: bool = False
    page_size: int = 64
    lanes: int | None = None
    tiles: int | None = None
    width: int = 1
    poisoned: tuple[int, ...] = ()
    fp8: bool = False
    stores: bool = False

    def inputs(self) -> tuple[Any, ...]:
        """Random sequences and sinks, then the same as a back end takes them."""
        random, spec, dtype = np.random.default_rng(0), self.spec, jnp.dtype(self.dtype)

        def draw(index: int, new: int, length: int) -> Sequence:
            q = 2 * random.standard_normal((new, spec.kv_heads, spec.group, spec.head_dim))
            kv = random.standard_normal((2, length, spec.kv_heads, spec.head_dim))
            k, v = kv.astype(FP8).astype(float) if self.fp8 else kv
            return [
                (x * (np.nan if index in self.poisoned else 1)).astype(dtype) for x in (q, k, v)
            ]

        sequences = [draw(index, *lengths) for index, lengths in enumerate(self.lengths)]
        slots = random.permutation(len(sequences) + 1)[:-1]
        columns = slots, self._starts, *np.transpose(self.lengths)
        rows = Rows._make(np.array(columns, np.int32))
        q, k, v = (self._flat([sequence[part] for sequence in sequences]) for part in range(3))
        kv = (k, v) if self.kind == "prefill" else (self._paged(sequences, slots, random),)
        # From no match for a single key to a match for hundreds.
        sinks = np.linspace(-3, 9, spec.kv_heads * spec.group).reshape(q.shape[1:3]).astype(dtype)
        return sequences, sinks if self.sinks else None, rows, q, *kv

    @property
    def _starts(self) -> np.ndarray:
        sizes = np.array([self.width if self.kind == "decode" else new for new, _ in self.lengths])
        return np.cumsum(sizes) - sizes

    def compare(self, backend: AttentionBackend, /, *inputs: Any) -> Array:
        sequences, sinks, rows, q, *kv = inputs
        if not (self.stores and isinstance(backend, FusingBackend)):
            return self._error(
                self._planned(backend, rows, len(q))(q, *kv, sinks), sequences, sinks
            )
        out, pool_error = self._store_and_attend(backend, *inputs)
        error = self._error(out, sequences, sinks) + pool_error
        if (
            self.kind == "decode"
        ):  # Beside prompts, the kernel runs in its form that stores nothing.
            out = self._planned(backend, rows, len(q))(q, *kv, sinks)
            error = jnp.maximum(error, self._error(out, sequences, sinks))
        return error

    def _error(self, out: Heads, sequences: list[list[Array]], sinks: Sinks) -> Array:
        found = []
        expected = []
        for index, (start, (q, k, v)) in enumerate(zip(self._starts, sequences, strict=True)):
            if len(q) and index not in self.poisoned:
                found.append(out[start : start + len(q)])
                expected.append(dense_attention(self.spec, q.astype(jnp.float32), k, v, sinks))
        return worst_error(jnp.concatenate(found), jnp.concatenate(expected))

    def _planned(self, backend: AttentionBackend, rows: Rows, tokens: int) -> Callable[..., Heads]:
        match self.kind:
            case "prefill":
                return backend.plan_prefill(self.spec, rows, tokens)
            case "decode":
                return backend.plan_decode(self.spec, rows, self.width)
            case "ragged":
                return backend.plan_ragged(self.spec, rows, tokens)
            case "mixed":
                return plan_mixed(backend, self.spec, rows, tokens)

    def _store_and_attend(
        self,
        backend: FusingBackend,
        sequences: list[Sequence],
        sinks: Sinks,
        rows: Rows,
        q: Heads,
        whole: PagedKV,
    ) -> tuple[Heads, Array]:
        """Returns the result, and an infinite error if the pool or the counters end up wrong."""
        slots = jnp.zeros(len(q), jnp.int32)
        positions = np.full(len(q), -1, np.int32)
        k = jnp.full_like(q[:, :, 0], jnp.nan)
        v = k
        for row, (start, (new, length)) in enumerate(zip(self._starts, self.lengths, strict=True)):
            _, keys, values = sequences[row]
            slots = slots.at[start : start + new].set(rows.slots[row])
            positions[start : start + new] = range(length - new, length)
            k = k.at[start : start + new].set(keys[length - new :])
            v = v.at[start : start + new].set(values[length - new :])
        kv = write_kv(whole, k * jnp.nan, v * jnp.nan, slots, positions)

        new_tokens = NewTokens(q, k, v, None, slots, jnp.asarray(positions))
        if backend.can_rotate(self.spec):
            new_tokens = _before_rotation(new_tokens)
        counters = new_counters()
        if self.kind == "decode":
            out, pool, counters = backend.store_and_decode(
                self.spec, rows, new_tokens, kv, counters, sinks
            )
        else:
            q, kv = backend.store(self.spec, new_tokens, kv)
            out = self._planned(backend, rows, len(q))(q, kv, sinks)
            pool = kv.pool
        is_right = _are_equal(pool, whole.pool) & ~counters.any()
        return out, jnp.where(is_right, 0, jnp.inf)

    def _flat(self, parts: list[np.ndarray]) -> np.ndarray:
        """The sequences' new tokens in one array."""
        tokens = math.ceil(sum(new for new, _ in self.lengths) / 8) * 8
        tokens = len(parts) * self.width if self.kind == "decode" else tokens
        flat = np.full((tokens, *parts[0].shape[1:]), np.nan, parts[0].dtype)
        for start, (new, _), part in zip(self._starts, self.lengths, parts, strict=True):
            flat[start : start + new] = part[len(part) - new :]
        return flat

    def _paged(self, sequences: list[Sequence], slots: Any, random: np.random.Generator) -> Any:
        """A pool of shuffled blocks. Block 0 fills the unused table entries."""
        spec, size = self.spec, self.page_size
        lanes = self.lanes or spec.head_dim
        layer_tiles = spec.kv_heads * 2 * spec.head_dim // lanes
        tiles = self.tiles or 2 * layer_tiles
        columns = 2 * layer_tiles // tiles
        pages = [
            range(max(length - new + 1 - (spec.window or length), 0) // size, -(-length // size))
            for new, length in self.lengths
        ]
        table = np.zeros((len(pages) + 1, max(map(len, pages)), columns), np.int32)
        blocks = sum(map(len, pages)) * columns + 1
        pool = np.full((blocks, tiles, size, lanes), np.nan, jnp.dtype(self.dtype))
        free = iter(random.permutation(np.arange(1, blocks)).reshape(-1, columns))
        column, tile = np.divmod(layer_tiles + np.arange(layer_tiles), tiles)
        for slot, held, (_, k, v) in zip(slots, pages, sequences, strict=True):
            by_tile = np.stack([k, v], axis=2).reshape(len(k), layer_tiles, lanes).swapaxes(0, 1)
            for page in held:
                entry = table[slot, page % table.shape[1]] = next(free)
                content = by_tile[:, page * size : (page + 1) * size]
                pool[entry[column], tile, : content.shape[1]] = content
        pool = pool.astype(FP8).view(np.uint8) if self.fp8 else pool
        return PagedKV._make([pool, table, np.int32(layer_tiles)])


def _before_rotation(new: NewTokens) -> NewTokens:
    """Turns Q and K back by random quarter turns, which a kernel can undo with no rounding."""
    tokens, _, head_dim = new.k.shape
    turns = np.random.default_rng(1).integers(4, size=(tokens, head_dim // 2))
    cos = jnp.asarray(np.float32([1, 0, -1, 0])[turns])
    sin = jnp.asarray(np.float32([0, 1, 0, -1])[turns])

    def turned_back(heads: Heads) -> Heads:
        a, b = jnp.split(heads, 2, axis=-1)
        c = cos[:, None, None]
        s = sin[:, None, None]
        return jnp.concatenate([a * c + b * s, b * c - a * s], axis=-1).astype(heads.dtype)

    k = turned_back(new.k[:, :, None])[:, :, 0]
    return new._replace(q=turned_back(new.q), k=k, rotation=(cos, sin))


def _are_equal(found: Array, expected: Array) -> Array:
    """Compares two pools, in which any NaN equals any other."""
    if found.dtype == jnp.uint8:
        return jnp.array_equal(from_fp8(found), from_fp8(expected), equal_nan=True)
    return jnp.array_equal(found, expected, equal_nan=True)


def attention_cases(
    spec: AttentionSpec,
    dtype: str,
    sinks: bool,
    page_size: int,
    lanes: int,
    one_block: bool,
    width: int = 1,
    fp8: bool = False,
) -> list[AttentionCase]:
    """Small batches that take every path through a layer's kernels.

    Only the number of KV heads and the window shrink, on which no kernel's structure depends.
    `one_block` says whether a page of the layer's group is one block of the pool. `width` is that
    of a step that verifies drafts.
    """
    # Random queries need the usual scale, or rounding would decide which key wins.
    spec = dataclasses.replace(spec, kv_heads=min(spec.kv_heads, 2), scale=spec.head_dim**-0.5)
    tiles = None if one_block else spec.kv_heads * 2 * spec.head_dim // lanes
    pool: dict[str, Any] = {"page_size": page_size, "lanes": lanes, "tiles": tiles, "fp8": fp8}

    # One row in several splits, each of which refills the ring, and short rows in one.
    longest = LONGEST_DECODE // spec.kv_heads
    for_decodes = _with_window_up_to(spec, longest - 100)
    decodes = [
        AttentionCase(
            "decode",
            for_decodes,
            ((new, longest), (1, 5), (1, 9), (0, 0), (min(new, 2), 66)),
            dtype,
            sinks,
            width=new,
            stores=new == 1,
            poisoned=(2,),
            **pool,
        )
        for new in sorted({1, width})
    ]

    # Whole and partial tiles of queries.
    for_prompts = _with_window_up_to(spec, 300)
    chunks = (2, 70), (9, 9), (140, 530), (0, 0)
    prompts = (5, 5), (270, 270), (9, 9)
    return [
        *decodes,
        AttentionCase(
            "ragged", for_prompts, chunks, dtype, sinks, poisoned=(1,), stores=True, **pool
        ),
        AttentionCase("prefill", for_prompts, prompts, dtype, sinks, poisoned=(0, 2)),
    ]


def cpu_attention_case(
    spec: AttentionSpec, dtype: str, sinks: bool, page_size: int, lanes: int, fp8: bool
) -> AttentionCase:
    """One batch for the LLVM kernel: a decode in splits, and a chunk of several tiles."""
    spec = dataclasses.replace(spec, kv_heads=min(spec.kv_heads, 2), scale=spec.head_dim**-0.5)
    lengths = (1, 1200), (3, 3), (100, 170)
    pool: dict[str, Any] = {"page_size": page_size, "lanes": lanes, "fp8": fp8}
    return AttentionCase("ragged", spec, lengths, dtype, sinks, poisoned=(1,), **pool)


def _with_window_up_to(spec: AttentionSpec, most: int) -> AttentionSpec:
    return dataclasses.replace(spec, window=spec.window and min(spec.window, most))
