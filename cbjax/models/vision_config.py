"""The description of a vision tower, and of how images are resized for it."""

import dataclasses
import math

MAX_ASPECT_RATIO = 200  # As in transformers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The settings of a checkpoint's image processor.

    Attributes:
        min_pixels, max_pixels: An image outside these areas is scaled to fit.
        resample: The number of Pillow's filter.
        scale, offset: For each channel, the map from a byte to the tower's input.
    """

    min_pixels: int
    max_pixels: int
    resample: int
    scale: tuple[float, ...]
    offset: tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The shape of the vision tower of Qwen3-VL and Qwen3.5.

    Attributes:
        patch_size: The side of a patch, in pixels.
        merge_size: The side of a token, in patches.
        frames: The copies of an image that the patch embedding reads, as if of a video.
        table_side: The side of the square table of learned positions.
        deepstack: The blocks whose outputs are added after the decoder's first layers.
        rotary_sections: The decoder's rotary frequencies for time, row and column.
    """

    depth: int
    hidden_size: int
    mlp_size: int
    heads: int
    activation: str
    patch_size: int
    merge_size: int
    frames: int
    table_side: int
    rope_theta: float
    output_size: int
    deepstack: tuple[int, ...]
    image_token_id: int
    rotary_sections: tuple[int, ...]
    preprocessing: Preprocessing
    norm_eps: float = 1e-6

    @property
    def token_side(self) -> int:
        """The side of a token, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def levels(self) -> int:
        """The vectors that the tower gives each token: its embedding, and the deepstack's."""
        return 1 + len(self.deepstack)

    def grid_for(self, height: int, width: int, max_pixels: int | None) -> tuple[int, int]:
        """Returns the rows and columns of tokens that transformers resizes an image to."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise ValueError(
                f"it is {width} x {height} pixels, and one side may be at most "
                f"{MAX_ASPECT_RATIO} times the other"
            )
        side = self.token_side
        smallest, largest = self._areas(max_pixels)
        rows = round(height / side)
        columns = round(width / side)
        if rows * columns * side**2 > largest:
            shrink = math.sqrt(height * width / largest)
            rows = max(math.floor(height / shrink / side), 1)
            columns = max(math.floor(width / shrink / side), 1)
        elif rows * columns * side**2 < smallest:
            growth = math.sqrt(smallest / (height * width))
            rows = math.ceil(height * growth / side)
            columns = math.ceil(width * growth / side)
        return rows, columns

    def most_tokens(self, max_pixels: int | None) -> int:
        """Returns a bound on the tokens of `grid_for`, whose rounding can pass `max_pixels`."""
        smallest, largest = (area / self.token_side**2 for area in self._areas(max_pixels))
        one_row = math.sqrt(MAX_ASPECT_RATIO * largest)
        longer_side = math.sqrt(MAX_ASPECT_RATIO * smallest)
        rounded_up = (longer_side + 1) * (longer_side / MAX_ASPECT_RATIO + 1)
        return math.ceil(max(largest, one_row, rounded_up))

    def _areas(self, max_pixels: int | None) -> tuple[int, int]:
        largest = max_pixels or self.preprocessing.max_pixels
        return min(self.preprocessing.min_pixels, largest), largest
