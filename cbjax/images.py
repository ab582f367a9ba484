"""`PromptImage`: an image at its place in a prompt, and the rotary positions that follow."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt8


@dataclasses.dataclass(frozen=True, eq=False)
class PromptImage:
    """A resized image, cut into a square for each of its tokens.

    Attributes:
        start: The index of its first token in the prompt. The tokens go row by row.
    """

    start: int
    squares: UInt8[np.ndarray, "rows columns side side 3"] = dataclasses.field(repr=False)

    @property
    def grid(self) -> tuple[int, int]:
        """Its rows and columns of tokens."""
        rows, columns, *_ = self.squares.shape
        return rows, columns

    @property
    def tokens(self) -> int:
        rows, columns = self.grid
        return rows * columns

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @functools.cached_property
    def digest(self) -> bytes:
        """The hash of its shape and its pixels."""
        digest = hashlib.sha256(repr(self.squares.shape).encode())
        digest.update(np.ascontiguousarray(self.squares).data)
        return digest.digest()

    def cells(self) -> Int[np.ndarray, "tokens 2"]:
        """Returns each token's row and column."""
        return np.indices(self.grid).reshape(2, -1).T


def rotary_shifts(
    images: Sequence[PromptImage], start: int, end: int
) -> Int[np.ndarray, "tokens 3"]:
    """Returns how far the rotary positions of the tokens [start, end) lie from their indices.

    The three positions are for time, row and column. Those of text are equal.
    """
    shifts = np.zeros((end - start, 3), np.int32)
    for image in images:
        shifts[max(image.end - start, 0) :] += shift_behind([image])
        shown = np.arange(max(image.start, start), min(image.end, end)) - image.start
        from_corner = np.pad(image.cells()[shown], [(0, 0), (1, 0)])
        shifts[shown + image.start - start] += from_corner - shown[:, None]
    return shifts


def shift_behind(images: Sequence[PromptImage]) -> int:
    """Returns the shift of the text behind images. Each advances positions by its longer side."""
    return sum(max(image.grid) - image.tokens for image in images)
