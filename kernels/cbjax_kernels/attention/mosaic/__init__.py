"""Attention in Mosaic GPU kernels, for NVIDIA cards from Ampere on."""

import dataclasses
import functools
from collections.abc import Callable

from cbjax_kernels.attention.mosaic import decode, ragged
from cbjax_kernels.attention.mosaic.pipelined import Pipelined
from cbjax_kernels.attention.mosaic.warp_specialized import WIDEST_FP8_HEAD, WarpSpecialized
from cbjax_kernels.attention.spec import AttentionSpec, Heads
from cbjax_kernels.cards import Card
from cbjax_kernels.rows import Load, Rows

HEAD_SIZES = 64, 128, 192, 256, 512


@dataclasses.dataclass(frozen=True)
class MosaicAttention:
    """The `AttentionBackend` for a card, and for a pool of 16-bit floats or of `fp8`.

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
        columns = spec.kv_heads * tiling.columns
        partials = 4 * (load.rows + tiling.shares) * columns * (spec.head_dim + 128)
        decoding = partials + load.itemsize * load.rows * columns * spec.head_dim
        # For cp.async, prompts' Q, K and V are copied with padding.
        padded = load.itemsize * load.tokens * spec.kv_heads * (spec.group + 2) * spec.head_dim
        return decoding + padded * (not self.card.has_tma)

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        schedule = self._schedule(spec, fp8=False)
        tiles = ragged.plan(schedule, rows, tokens, paged=False)
        return functools.partial(ragged.flat_attention, schedule, tiles)

    def plan_decode(self, spec: AttentionSpec, rows: Rows, width: int = 1) -> Callable[..., Heads]:
        tiling = self._decode_tiling(spec, width)
        if not tiling.resident:
            raise ValueError(f"a decode width of {width} does not fit this card's shared memory")
        return functools.partial(decode.attention, tiling, decode.plan(tiling, rows))

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        schedule = self._schedule(spec, self.fp8)
        tiles = ragged.plan(schedule, rows, tokens, paged=True)
        return functools.partial(ragged.paged_attention, schedule, tiles)

    def _decode_tiling(self, spec: AttentionSpec, width: int) -> decode.DecodeTiling:
        return decode.DecodeTiling(self.card, spec, width, self.decode_stages, self.fp8)

    def _schedule(self, spec: AttentionSpec, fp8: bool) -> ragged.Schedule:
        widest = WIDEST_FP8_HEAD if fp8 else ragged.WIDEST_RESULT
        if self.card.has_wgmma and spec.head_dim <= widest:
            return WarpSpecialized(self.card, spec, fp8)
        return Pipelined(self.card, spec, fp8)
