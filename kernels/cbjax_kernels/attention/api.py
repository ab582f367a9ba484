"""Attention's API: plan a batch, then call the plan on a layer's heads."""

import dataclasses
import functools
from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp

from cbjax_kernels.attention.pool import Attended, Counters, NewTokens, PagedKV, new_counters
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Sinks
from cbjax_kernels.attention.xla import XlaAttention
from cbjax_kernels.cards import Card
from cbjax_kernels.cpus import Cpu
from cbjax_kernels.indexing import put, take
from cbjax_kernels.rows import Load, Rows


class FlatAttention(Protocol):
    """Planned attention over a step's own K and V."""

    def __call__(
        self, q: Heads, k: KeysOrValues, v: KeysOrValues, sinks: Sinks = None
    ) -> Heads: ...


class PagedAttention(Protocol):
    """Planned attention over the pool."""

    def __call__(self, q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads: ...


class AttentionBackend(Protocol):
    """A back end for attention. It plans a batch of `tokens` tokens, a multiple of 8.

    The pool must already hold the batch's own K and V. The result is undefined at tokens that
    belong to no row. No sequence's values, not even NaN, reach another's result.
    """

    @property
    def has_one_kernel(self) -> bool:
        """Whether `plan_ragged` serves every kind of row as well as the other plans would."""

    def obstacle(
        self, spec: AttentionSpec, page_size: int, lanes: int, width: int = 1
    ) -> str | None:
        """Why it cannot serve a layer, with decodes up to this wide, or None if it can."""

    def workspace(self, spec: AttentionSpec, page_size: int, load: Load) -> int:
        """The bytes that it needs beside its inputs and its result, whatever the pool's size."""

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> FlatAttention:
        """For rows with no past: `kv_lens == q_lens`."""

    def plan_decode(self, spec: AttentionSpec, rows: Rows, width: int = 1) -> PagedAttention:
        """For rows with at most `width` new tokens, which for row `i` start at `i * width`."""

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> PagedAttention:
        """For any rows."""


@runtime_checkable
class FusingBackend(AttentionBackend, Protocol):
    """A back end whose kernels also do the small work around attention, which saves launches.

    Its decodes' tokens may lie anywhere in the batch, as their `q_starts` say.
    """

    def can_rotate(self, spec: AttentionSpec) -> bool:
        """Says whether a layer's `NewTokens` may come with their rotation yet to be done."""

    def store(self, spec: AttentionSpec, new: NewTokens, kv: PagedKV) -> tuple[Heads, PagedKV]:
        """Stores all the tokens' K and V. Returns the queries, rotated, and the pool."""

    def store_and_decode(
        self,
        spec: AttentionSpec,
        rows: Rows,
        new: NewTokens,
        kv: PagedKV,
        counters: Counters,
        sinks: Sinks,
    ) -> Attended:
        """Stores and attends for rows of one token. No row may read what another row stores."""

    def attend_mixed(
        self,
        spec: AttentionSpec,
        rows: Rows,
        q: Heads,
        kv: PagedKV,
        counters: Counters,
        sinks: Sinks,
    ) -> Attended:
        """Attends for any rows, whose K and V are in the pool."""


@dataclasses.dataclass(frozen=True)
class CombinedAttention:
    """An `AttentionBackend` that takes decodes from one back end, and prompts from another."""

    decode: AttentionBackend
    ragged: AttentionBackend
    has_one_kernel = False

    def obstacle(
        self, spec: AttentionSpec, page_size: int, lanes: int, width: int = 1
    ) -> str | None:
        for_decodes = self.decode.obstacle(spec, page_size, lanes, width)
        return for_decodes or self.ragged.obstacle(spec, page_size, lanes)

    def workspace(self, spec: AttentionSpec, page_size: int, load: Load) -> int:
        return sum(part.workspace(spec, page_size, load) for part in (self.decode, self.ragged))

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> FlatAttention:
        return self.ragged.plan_prefill(spec, rows, tokens)

    def plan_decode(self, spec: AttentionSpec, rows: Rows, width: int = 1) -> PagedAttention:
        return self.decode.plan_decode(spec, rows, width)

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> PagedAttention:
        return self.ragged.plan_ragged(spec, rows, tokens)


def plan_mixed(
    backend: AttentionBackend, spec: AttentionSpec, rows: Rows, tokens: int
) -> PagedAttention:
    """Sends rows with one new token to the decode kernel, and the others to the ragged one."""
    if backend.has_one_kernel:
        return backend.plan_ragged(spec, rows, tokens)
    if isinstance(backend, FusingBackend):
        attend_mixed = functools.partial(backend.attend_mixed, spec, rows)
        return lambda q, kv, sinks=None: attend_mixed(q, kv, new_counters(), sinks).heads
    single = rows.q_lens == 1
    singles = rows._replace(q_starts=jnp.arange(len(single)), q_lens=single.astype(jnp.int32))
    decode = backend.plan_decode(spec, singles)
    chunks = rows._replace(q_lens=jnp.where(single, 0, rows.q_lens))
    ragged = backend.plan_ragged(spec, chunks, tokens)
    at = jnp.where(single, rows.q_starts, tokens)

    def attend(q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads:
        decoded = decode(take(q, at), kv, sinks)
        return put(ragged(q, kv, sinks), at, decoded)

    return attend


def plan_short(
    backend: AttentionBackend, spec: AttentionSpec, rows: Rows, tokens: int, width: int
) -> PagedAttention:
    """Sends rows of up to `width` new tokens, which lie end to end, to the decode kernel."""
    if backend.has_one_kernel:
        return backend.plan_ragged(spec, rows, tokens)
    if isinstance(backend, FusingBackend):
        return backend.plan_decode(spec, rows, width)
    at = rows.token_indices(width, padding=tokens).ravel()
    spaced = rows._replace(q_starts=jnp.arange(len(rows.slots)) * width)
    decode = backend.plan_decode(spec, spaced, width)

    def attend(q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads:
        return put(q, at, decode(jnp.take(q, at, axis=0, fill_value=0), kv, sinks))

    return attend


def attention_backend(name: str, device: Any, fp8: bool = False) -> AttentionBackend:
    """The back end called "xla", "llvm" or "mosaic", for a JAX device and for an `fp8` pool."""
    if name == "xla":
        return XlaAttention.for_platform(device.platform)
    if name == "llvm":
        from cbjax_kernels.attention.llvm import (
            LlvmAttention,  # An engine on a GPU needs no llvmlite.
        )

        return LlvmAttention(Cpu.host())
    from cbjax_kernels.attention.mosaic import MosaicAttention  # Pallas is slow to import.

    return MosaicAttention(Card.of(device), fp8)
