"""How unlike layers share one pool of equal blocks, and how many blocks a request needs."""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self


class KVShape(NamedTuple):
    """What a layer caches for each token, and for how many tokens (None means all).

    With a `latent`, the layer caches only K, whose first `latent` columns serve as V.
    """

    kv_heads: int
    head_dim: int
    window: int | None
    latent: int | None = None

    @property
    def size(self) -> int:
        """The numbers that a token stores."""
        sides = 2 if self.latent is None else 1
        return sides * self.kv_heads * self.head_dim


class Place(NamedTuple):
    """Where a layer's tiles lie in each page of its group."""

    group: int
    first_tile: int


@dataclasses.dataclass(frozen=True)
class LayerGroup:
    """The layers of one `KVShape`, which share a block table."""

    shape: KVShape
    blocks_per_page: int
    page_size: int

    def first_page(self, position: int) -> int:
        """Returns the earliest page that the token at `position` reads."""
        window = self.shape.window
        if window is None:
            return 0
        return max(position + 1 - window, 0) // self.page_size

    def pages_for(self, tokens: int, chunk: int = 1) -> int:
        """Returns the most pages held by a request of `tokens` tokens, in chunks of `chunk`."""
        pages = math.ceil(tokens / self.page_size)
        if self.shape.window is None:
            return pages
        # A chunk and the window before it are live together, and may start mid-page.
        live_tokens = self.shape.window - 1 + chunk
        return min(pages, math.ceil((live_tokens - 1) / self.page_size) + 1)


@dataclasses.dataclass(frozen=True)
class KVLayout:
    """The layout of the KV pool, which is `[blocks, tiles, page_size, lanes]`.

    A tile is one page of one head's K or V.

    `lanes` divides every head size and latent, and `tiles` every group's tiles per page, so any
    group can use any block.
    """

    tiles: int
    page_size: int
    lanes: int
    itemsize: int
    groups: tuple[LayerGroup, ...]
    places: Mapping[int, Place]

    @classmethod
    def build(cls, layers: Sequence[KVShape | int | None], page_size: int, itemsize: int) -> Self:
        """Lays out a pool for a model's layers.

        Args:
            layers: Each layer's shape, or the index of the layer whose KV it reuses, or None if
                the layer has no KV.
        """
        shapes = list(dict.fromkeys(layer for layer in layers if isinstance(layer, KVShape)))
        lanes = math.gcd(*(math.gcd(shape.head_dim, shape.latent or 0) for shape in shapes))
        tiles_per_page: Counter[KVShape] = Counter()
        places: dict[int, Place] = {}
        for index, layer in enumerate(layers):
            if isinstance(layer, KVShape):
                places[index] = Place(shapes.index(layer), tiles_per_page[layer])
                tiles_per_page[layer] += layer.size // lanes
            elif layer is not None:
                places[index] = places[layer]
        tiles = math.gcd(*tiles_per_page.values())
        groups = (LayerGroup(shape, tiles_per_page[shape] // tiles, page_size) for shape in shapes)
        return cls(tiles, page_size, lanes, itemsize, tuple(groups), places)

    @property
    def block_bytes(self) -> int:
        return self.tiles * self.page_size * self.lanes * self.itemsize

    def blocks_for(self, tokens: int, chunk: int = 1) -> int:
        """Returns the most blocks that a request holds. Chunks can shrink to 1 token to fit."""
        return sum(group.blocks_per_page * group.pages_for(tokens, chunk) for group in self.groups)

    def longest_request(self, blocks: int, limit: int) -> int:
        """Returns the most tokens, up to `limit`, that one request can keep in `blocks` blocks."""
        return bisect.bisect_right(range(1, limit + 1), blocks, key=self.blocks_for)

    def table_rows(self, max_len: int, max_chunk: int) -> list[tuple[int, int]]:
        """Returns the shape of a row of each group's block table. Page `p` is entry `p % pages`."""
        # A power of two, so that nearby length limits share compiled programs.
        pages = math.ceil(max_len / self.page_size)
        tokens = self.page_size * 2 ** (pages - 1).bit_length()
        return [
            (group.pages_for(tokens, max_chunk), group.blocks_per_page) for group in self.groups
        ]
