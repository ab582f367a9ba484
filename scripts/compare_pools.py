"""Prints how many requests fit in 16 GiB of bfloat16 KV, under three ways to divide it."""

import math

from cbjax.bench.shapes import shape
from cbjax.planning.footprint import kv_layout
from cbjax.scheduling.kv_layout import KVLayout, LayerGroup
from cbjax.utils.units import GIB

POOL, PAGE = 16 * GIB, 64
LENGTHS = 512, 4096, 32768, 131072


def shared(layout: KVLayout, tokens: int) -> int:
    return POOL // (layout.blocks_for(tokens) * layout.block_bytes)


def uniform(layout: KVLayout, tokens: int) -> int:
    """Every layer keeps every token."""
    page_bytes = sum(group.blocks_per_page for group in layout.groups) * layout.block_bytes
    return POOL // (page_bytes * math.ceil(tokens / PAGE))


def fixed_split(layout: KVLayout, tokens: int, max_len: int) -> int:
    """Each group has a pool of its own, in proportion to its window, layers and KV heads."""

    def weight(group: LayerGroup) -> float:
        # A page's blocks are in proportion to layers, KV heads and head size.
        return (group.shape.window or max_len) * group.blocks_per_page / group.shape.head_dim

    blocks = POOL // layout.block_bytes / sum(map(weight, layout.groups))
    return min(
        int(blocks * weight(group)) // (group.blocks_per_page * group.pages_for(tokens))
        for group in layout.groups
    )


def main() -> None:
    print("| Model | Tokens a request | cbjax | Uniform pool | Fixed split |")
    print("| --- | --- | --- | --- | --- |")
    for name in "Gemma 3 27B", "Gemma 4 31B", "Gemma 4 E2B":
        model = shape(name)
        layout = kv_layout(model, PAGE, "bfloat16")
        for tokens in LENGTHS:
            split = fixed_split(layout, tokens, model.max_positions)
            counts = tokens, shared(layout, tokens), uniform(layout, tokens), split
            print("|", name, "|", " | ".join(f"{count:,}" for count in counts), "|")


if __name__ == "__main__":
    main()
