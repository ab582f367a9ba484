"""Attention in plain XLA, for any device.

Loops make its time follow the real lengths, and its memory the size of one pass.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

from cbjax_kernels.attention.spec import AttentionSpec, Heads
from cbjax_kernels.attention.xla import decode, ragged
from cbjax_kernels.attention.xla.blocks import Tiling
from cbjax_kernels.rows import Load, Rows


@dataclasses.dataclass(frozen=True)
class XlaAttention:
    """The `AttentionBackend` in XLA, with a tiling for each of its two loops."""

    decode: Tiling
    ragged: Tiling
    has_one_kernel = False

    @classmethod
    def for_platform(cls, platform: str) -> Self:
        # A CPU pays for padding, and an accelerator for each pass of a loop.
        if platform == "cpu":
            return cls(Tiling(8, 1, 64), Tiling(2, 64, 64))
        return cls(Tiling(128, 1, 256), Tiling(8, 128, 512))

    def obstacle(self, spec: AttentionSpec, page_size: int, lanes: int, width: int = 1) -> None:
        return None

    def workspace(self, spec: AttentionSpec, page_size: int, load: Load) -> int:
        def one_pass(tiling: Tiling, tiles: int) -> int:
            block, size = max(tiling.block, page_size), min(tiling.size, load.tokens)
            gathered = 2 * block * spec.head_dim * load.itemsize
            scores_and_sums = 4 * size * spec.group * (2 * block + 3 * spec.head_dim)
            return min(tiling.together, tiles) * spec.kv_heads * (gathered + scores_and_sums)

        return max(
            one_pass(self.decode, decode.blocks_a_pass(self.decode, load.rows)),
            one_pass(self.ragged, load.rows + load.tokens // self.ragged.size),
        )

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        work = ragged.plan(spec, self.ragged, rows, tokens, paged=False)
        return functools.partial(ragged.flat_attention, spec, *work)

    def plan_decode(self, spec: AttentionSpec, rows: Rows, width: int = 1) -> Callable[..., Heads]:
        table = decode.plan(spec, rows, width)
        return functools.partial(decode.attention, spec, self.decode, table)

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        work = ragged.plan(spec, self.ragged, rows, tokens, paged=True)
        return functools.partial(ragged.paged_attention, spec, *work)
