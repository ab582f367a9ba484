"""Sizes the pool: what the budget leaves after a generous estimate of everything else."""

import dataclasses

from cbjax.memory.layout import KVLayout

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Widths:
    """The sizes of a model's activations, in elements per token."""

    hidden: int
    qkv: int
    mlp: int
    vocab: int


def working_bytes(widths: Widths, tokens: int, requests: int) -> int:
    """An upper estimate of a step's temporaries and the samplers' state, all taken as float32."""
    layer = tokens * (4 * widths.hidden + 3 * widths.qkv + 3 * widths.mlp)
    sampler = requests * widths.vocab * 10  # Two arrays of state, and eight of temporaries.
    return 4 * (layer + sampler)


def default_blocks(layout: KVLayout, room: int, requests: int, max_len: int) -> int:
    """As many blocks as fit in `room` bytes, but no more than all requests could ever use."""
    fitting = max(room // layout.block_bytes, 0)
    # The count is a shape, so it keeps 5 bits: free memory varies, and the programs should not.
    coarse = max(fitting.bit_length() - 5, 0)
    return min(fitting >> coarse << coarse, requests * layout.blocks_for(max_len))


def format_bytes(count: int) -> str:
    for unit, size in ("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
