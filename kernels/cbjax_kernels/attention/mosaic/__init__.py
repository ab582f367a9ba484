"""Attention in Mosaic GPU kernels, for NVIDIA cards from Ampere on."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp

from cbjax_kernels.attention.mosaic import decode, new_tokens, ragged, splits
from cbjax_kernels.attention.mosaic.new_tokens import Projected
from cbjax_kernels.attention.mosaic.pipelined import Pipelined
from cbjax_kernels.attention.mosaic.warp_specialized import WIDEST_FP8_HEAD, WarpSpecialized
from cbjax_kernels.attention.pool import (
    Attended,
    Counters,
    NewTokens,
    PagedKV,
    new_counters,
    write_kv,
)
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Sinks
from cbjax_kernels.cards import Card
from cbjax_kernels.rows import Load, Rows

HEAD_SIZES = 64, 128, 192, 256, 512


@dataclasses.dataclass(frozen=True)
class MosaicAttention:
    """The `FusingBackend` for a card, and for a pool of 16-bit floats or of `fp8`.

    The decode kernel reads up to `decode_stages` of 16-bit floats ahead.
    """

    card: Card
    fp8: bool = False
    decode_stages: int = 2
    has_one_kernel = False

    def obstacle(
        self, spec: AttentionSpec, page_size: int, lanes: int, width: int = 1
    ) -> str | None:
        """Why these kernels cannot serve a layer, or None if they can."""
        if spec.head_dim not in HEAD_SIZES or lanes % 64:
            sizes = ", ".join(map(str, HEAD_SIZES[:-1])) + f" or {HEAD_SIZES[-1]}"
            return f"they need heads of {sizes} in every layer, and here are {spec.head_dim}"
        if page_size % 16:
            return f"they need pages in multiples of 16 tokens, and page_size is {page_size}"
        depths = (Pipelined(self.card, spec, fp8).depth for fp8 in (False, self.fp8))
        if not self._decode_tiling(spec, 1).resident or not all(depths):
            return f"{spec.group} heads of {spec.head_dim} do not fit this card's shared memory"
        if not self._decode_tiling(spec, width).resident:
            return (
                f"{width - 1} drafts do not fit this card's shared memory; lower max_draft_tokens"
            )
        return None

    def workspace(self, spec: AttentionSpec, page_size: int, load: Load) -> int:
        tiling = self._decode_tiling(spec, 1)
        partials = 4 * tiling.shares * spec.kv_heads * tiling.columns * (spec.head_dim + 1)
        if self.card.has_tma:
            return partials
        # For cp.async, prompts' Q, K and V are copied with padding.
        heads = spec.kv_heads * (spec.group + 2)
        return partials + load.itemsize * load.tokens * heads * spec.head_dim

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        schedule = self._schedule(spec, fp8=False)
        work = ragged.plan(schedule, rows, tokens, paged=False)
        return functools.partial(ragged.flat_attention, schedule, work)

    def plan_decode(self, spec: AttentionSpec, rows: Rows, width: int = 1) -> Callable[..., Heads]:
        tiling = self._decode_tiling(spec, width)
        if not tiling.resident:
            raise ValueError(f"a decode width of {width} does not fit this card's shared memory")
        work = splits.plan(tiling, rows)

        def attend(q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads:
            return decode.attention(tiling, work, Projected(q), kv, new_counters(), sinks).heads

        return attend

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        schedule = self._schedule(spec, self.fp8)
        work = ragged.plan(schedule, rows, tokens, paged=True)
        return functools.partial(ragged.paged_attention, schedule, work)

    def can_rotate(self, spec: AttentionSpec) -> bool:
        return not self.fp8 and new_tokens.can_rotate(spec)

    def store(self, spec: AttentionSpec, new: NewTokens, kv: PagedKV) -> tuple[Heads, PagedKV]:
        if new.rotation is None:
            return new.q, write_kv(kv, new.k, new.v, new.slots, new.positions)
        return new_tokens.rotate_and_store(self.card, spec, new, kv)

    def store_and_decode(
        self,
        spec: AttentionSpec,
        rows: Rows,
        new: NewTokens,
        kv: PagedKV,
        counters: Counters,
        sinks: Sinks,
    ) -> Attended:
        tiling = self._decode_tiling(spec, 1)
        if self.fp8:  # Ampere has no instruction that narrows to FP8, so XLA stores.
            q, kv = self.store(spec, new, kv)
            projected = Projected(q)
        else:
            projected = Projected.of(new)
        return decode.attention(tiling, splits.plan(tiling, rows), projected, kv, counters, sinks)

    def attend_mixed(
        self,
        spec: AttentionSpec,
        rows: Rows,
        q: Heads,
        kv: PagedKV,
        counters: Counters,
        sinks: Sinks,
    ) -> Attended:
        is_single = rows.q_lens == 1
        singles = rows._replace(q_lens=is_single.astype(jnp.int32))
        chunks = rows._replace(q_lens=jnp.where(is_single, 0, rows.q_lens))
        out = self.plan_ragged(spec, chunks, len(q))(q, kv, sinks)
        tiling = self._decode_tiling(spec, 1)
        work = splits.plan(tiling, singles)
        return decode.attention(tiling, work, Projected(q), kv, counters, sinks, out)

    def _decode_tiling(self, spec: AttentionSpec, width: int) -> splits.DecodeTiling:
        return splits.DecodeTiling(self.card, spec, width, self.decode_stages, self.fp8)

    def _schedule(self, spec: AttentionSpec, fp8: bool) -> ragged.Schedule:
        widest = WIDEST_FP8_HEAD if fp8 else ragged.WIDEST_RESULT
        if self.card.has_wgmma and spec.head_dim <= widest:
            return WarpSpecialized(self.card, spec, fp8)
        return Pipelined(self.card, spec, fp8)
