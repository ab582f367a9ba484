"""The memory that a back end needs beside its inputs and its result, known with no device."""

import dataclasses

from cbjax_kernels.attention.spec import AttentionSpec
from cbjax_kernels.attention.xla.blocks import Tiling
from cbjax_kernels.attention.xla.decode import blocks_a_pass
from cbjax_kernels.experts.sorting import LARGEST_MOSAIC_TILE, row_capacity, tile_capacity
from cbjax_kernels.experts.spec import ExpertSpec
from cbjax_kernels.recurrence.spec import RecurrenceSpec
from cbjax_kernels.xla import XlaBackend

RESIDENT_WARPGROUPS = 3 * 144  # The most that the decode kernel has on any Hopper card.


@dataclasses.dataclass(frozen=True)
class Workspace:
    """Bytes for any batch of up to `tokens` tokens in `rows` rows, whatever the pool's size."""

    platform: str
    tokens: int
    rows: int
    itemsize: int

    def attention(self, backend: str, spec: AttentionSpec, page_size: int) -> int:
        tokens, rows, itemsize = self.tokens, self.rows, self.itemsize
        if backend == "mosaic":
            columns = spec.group + -spec.group % 8
            splits = rows * spec.kv_heads + RESIDENT_WARPGROUPS
            partials = splits * columns * (spec.head_dim + 128)
            return 4 * partials + itemsize * rows * spec.kv_heads * columns * spec.head_dim

        def one_pass(tiling: Tiling, tiles: int) -> int:
            block, size = max(tiling.block, page_size), min(tiling.size, tokens)
            gathered = 2 * block * spec.head_dim * itemsize
            scores_and_sums = 4 * size * spec.group * (2 * block + 3 * spec.head_dim)
            return min(tiling.together, tiles) * spec.kv_heads * (gathered + scores_and_sums)

        xla = XlaBackend.for_platform(self.platform)
        return max(
            one_pass(xla.decode, blocks_a_pass(xla.decode, rows)),
            one_pass(xla.ragged, rows + tokens // xla.ragged.size),
        )

    def experts(self, backend: str | None, spec: ExpertSpec, hidden: int) -> int:
        pairs, routing = self.tokens * spec.chosen, 3 * 4 * self.tokens * spec.count
        if backend == "mosaic":
            rows = row_capacity(pairs, spec.count, LARGEST_MOSAIC_TILE)
            return routing + self.itemsize * rows * (hidden + spec.inner)
        xla = XlaBackend.for_platform(self.platform)
        size = xla.expert_tile(spec, self.tokens)
        together = xla.experts_a_pass(spec, hidden, tile_capacity(pairs, spec.count, size))
        tile = self.itemsize * 3 * hidden * spec.inner + 4 * size * (2 * hidden + 3 * spec.inner)
        # A CPU may gather all the results before it adds them up.
        rows = row_capacity(pairs, spec.count, size) + pairs * (self.platform == "cpu")
        return routing + self.itemsize * rows * hidden + together * tile

    def recurrence(self, backend: str | None, spec: RecurrenceSpec) -> int:
        xla = XlaBackend.for_platform(self.platform)
        together, size = xla.recurrent_chunks
        inputs = spec.key_heads * spec.channels
        copies = 4 if self.platform == "cpu" else 2  # A CPU fuses less of the convolution.
        convolution = inputs * (copies * self.itemsize * self.tokens + 4 * spec.taps * self.rows)
        scores = spec.key_heads * spec.group * size
        chunks = 4 * together * size * (2 * inputs + 6 * scores) + 3 * spec.state_bytes
        decodes = 0 if backend == "mosaic" else min(xla.recurrent_rows, self.rows)
        return convolution + max(chunks, 2 * decodes * spec.state_bytes)
