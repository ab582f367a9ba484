"""The images of a `RolloutBatch`: how they are packed, and how the training pass reads them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Int

from cbjax.images import PromptImage, rotary_shifts
from cbjax.models.config import DecoderConfig
from cbjax.models.image_inputs import ImageInputs
from cbjax.models.vision import ImageTokens, NDArray, VisionTower

TEXT = -1


class Prompted(NamedTuple):
    """A segment of a row: its columns, and the images of its prompt."""

    columns: range
    images: Sequence[PromptImage]


class RolloutImages(NamedTuple):
    """The images of a batch's rows. A row holds each of its distinct images once.

    Attributes:
        tokens: The tower's input. Its width is a power of two, so that few shapes occur.
        sources: For each of a row's tokens, its index in `tokens`, or -1 for text.
        rotary_positions: For time, row and column.
    """

    tokens: ImageTokens
    sources: Int[NDArray, "rows length"]
    rotary_positions: Int[NDArray, "rows length 3"]

    @classmethod
    def of(cls, rows: Sequence[Sequence[Prompted]], positions: np.ndarray) -> Self | None:
        """Packs the images of each row's segments. It returns None if there are no images."""
        distinct = [{x.digest: x for segment in row for x in segment.images} for row in rows]
        sides = {image.squares.shape[2] for images in distinct for image in images.values()}
        if not sides:
            return None
        if len(sides) > 1:
            raise ValueError("the completions' images were resized for different models")
        (side,) = sides
        most_tokens = max(sum(image.tokens for image in images.values()) for images in distinct)
        width = 1 << (most_tokens - 1).bit_length()
        by_row = [ImageTokens.of(list(images.values()), width, side) for images in distinct]

        sources = np.full(positions.shape, TEXT, np.int32)
        rotary_positions = positions[..., None].repeat(3, axis=2)
        for number, (row, images) in enumerate(zip(rows, distinct, strict=True)):
            for columns, of_prompt in row:
                # Behind the prompt the shift is constant, so it suits each of several outputs.
                rotary_positions[number, columns] += rotary_shifts(of_prompt, 0, len(columns))
                for image in of_prompt:
                    is_held = by_row[number].owners == list(images).index(image.digest)
                    sources[number, columns[image.start : image.end]] = np.flatnonzero(is_held)
        tokens = jax.tree.map(lambda *arrays: np.stack(arrays), *by_row)
        return cls(tokens, sources, rotary_positions)

    def check(self, config: DecoderConfig) -> None:
        if config.vision is None:
            raise ValueError("the batch has images; load the model with vision=True")
        if self.tokens.squares.shape[2] != config.vision.token_side:
            raise ValueError("the batch's images were resized for another model")

    def encoded(self, tower: VisionTower) -> ImageInputs:
        """Runs the tower, and returns the decoder's inputs with the rows end to end."""

        def encode_row(tokens: ImageTokens, sources: NDArray) -> Array:
            return tower(tokens)[sources]

        vectors = jax.vmap(encode_row)(self.tokens, self.sources)
        by_row = self.sources != TEXT, vectors, self.rotary_positions
        return ImageInputs._make(x.reshape(-1, *x.shape[2:]) for x in by_row)
