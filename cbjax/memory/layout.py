"""How unlike layers share one pool of equal blocks, and how many blocks a request needs."""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self


class KVShape(NamedTuple):
    """What a layer keeps for each token, and for how many tokens (None is all of them)."""

    kv_heads: int
    head_dim: int
    window: int | None


class Place(NamedTuple):
    """Where a layer's tiles lie in each page of its group."""

    group: int
    first_tile: int


@dataclasses.dataclass(frozen=True)
class LayerGroup:
    """The layers of one `KVShape`, which share a block table.

    A windowed group's table is a ring: page `p` is entry `p % ring`, and takes over its blocks.
    """

    shape: KVShape
    blocks_per_page: int
    ring: int | None


@dataclasses.dataclass(frozen=True)
class KVLayout:
    """The pool is `[blocks, tiles, page_size, lanes]`; a tile is one page of one head's K or V.

    `lanes` divides every head size and `tiles` every group's tiles per page, so any group can use
    any block.
    """

    tiles: int
    page_size: int
    lanes: int
    itemsize: int
    groups: tuple[LayerGroup, ...]
    places: tuple[Place, ...]

    @classmethod
    def build(
        cls, layers: Sequence[KVShape], page_size: int, itemsize: int, max_chunk: int
    ) -> Self:
        lanes = math.gcd(*(layer.head_dim for layer in layers))
        shapes = list(dict.fromkeys(layers))
        tiles_per_page: Counter[KVShape] = Counter()
        places = []
        for layer in layers:
            places.append(Place(shapes.index(layer), tiles_per_page[layer]))
            tiles_per_page[layer] += 2 * layer.kv_heads * layer.head_dim // lanes
        tiles = math.gcd(*tiles_per_page.values())

        def ring(window: int | None) -> int | None:
            # A chunk and the window before it are live together, and may start mid-page.
            return window and math.ceil((window - 1 + max_chunk - 1) / page_size) + 1

        groups = (LayerGroup(s, tiles_per_page[s] // tiles, ring(s.window)) for s in shapes)
        return cls(tiles, page_size, lanes, itemsize, tuple(groups), tuple(places))

    @property
    def block_bytes(self) -> int:
        return self.tiles * self.page_size * self.lanes * self.itemsize

    def pages_for(self, tokens: int) -> list[int]:
        """The pages that a request of `tokens` tokens holds in each group."""
        pages = -(-tokens // self.page_size)
        return [min(pages, group.ring or pages) for group in self.groups]

    def blocks_for(self, tokens: int) -> int:
        held = zip(self.groups, self.pages_for(tokens), strict=True)
        return sum(group.blocks_per_page * pages for group, pages in held)

    def longest_request(self, blocks: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one request can keep in `blocks` blocks."""
        return bisect.bisect_right(range(1, limit + 1), blocks, key=self.blocks_for)
