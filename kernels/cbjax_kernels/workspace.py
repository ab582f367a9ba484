"""The memory that a back end needs beside its queries and its result, known with no device."""

from cbjax_kernels.spec import AttentionSpec
from cbjax_kernels.xla import XlaBackend
from cbjax_kernels.xla.blocks import Tiling
from cbjax_kernels.xla.decode import blocks_a_pass

RESIDENT_WARPGROUPS = 3 * 144  # The most that the decode kernel has on any Hopper card.


def workspace_bytes(
    backend: str,
    platform: str,
    spec: AttentionSpec,
    *,
    tokens: int,
    rows: int,
    page_size: int,
    itemsize: int,
) -> int:
    """For any batch of up to `tokens` tokens in `rows` rows. It does not depend on the pool."""
    if backend == "mosaic":
        columns = spec.group + -spec.group % 8
        partials = (rows * spec.kv_heads + RESIDENT_WARPGROUPS) * columns * (spec.head_dim + 128)
        return 4 * partials + itemsize * rows * spec.kv_heads * columns * spec.head_dim

    def one_pass(tiling: Tiling, tiles: int) -> int:
        block, size = max(tiling.block, page_size), min(tiling.size, tokens)
        gathered = 2 * block * spec.head_dim * itemsize
        scores_and_sums = 4 * size * spec.group * (2 * block + 3 * spec.head_dim)
        return min(tiling.together, tiles) * spec.kv_heads * (gathered + scores_and_sums)

    xla = XlaBackend.for_platform(platform)
    return max(
        one_pass(xla.decode, blocks_a_pass(xla.decode, rows)),
        one_pass(xla.ragged, rows + tokens // xla.ragged.size),
    )
