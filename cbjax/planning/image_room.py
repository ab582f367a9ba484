"""The sizes that the vision tower is compiled for, and the memory that images take."""

import dataclasses
from typing import Self

from cbjax.config import EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.models.vision import CHANNELS, queries_at_once
from cbjax.models.vision_config import VisionConfig
from cbjax.planning.buckets import Buckets
from cbjax.planning.peaks import WORD, Compiler

SMALLEST_SIZE = 64


def tower_sizes(config: EngineConfig, model: DecoderConfig, max_len: int) -> tuple[int, ...]:
    """Returns the token counts that an image is padded to. An engine without vision has none."""
    if not (config.vision and model.vision):
        return ()
    # A power of two, so that nearby length limits share compiled programs.
    longest = 1 << (max_len - 1).bit_length()
    largest = min(model.vision.most_tokens(config.max_image_pixels), longest)
    doubling = (SMALLEST_SIZE << step for step in range(largest.bit_length()))
    return *(size for size in doubling if size < largest), largest


@dataclasses.dataclass(frozen=True)
class ImageRoom:
    """An engine's room for images.

    Attributes:
        sizes: As `tower_sizes` returns them.
        step_tokens: The tokens of the largest step.
    """

    tower: VisionConfig
    sizes: tuple[int, ...]
    step_tokens: int

    @classmethod
    def of(
        cls, config: EngineConfig, model: DecoderConfig, max_len: int, buckets: Buckets
    ) -> Self | None:
        sizes = tower_sizes(config, model, max_len)
        if not (sizes and model.vision):
            return None
        return cls(model.vision, sizes, max(*buckets.tokens, *buckets.decodes))

    @property
    def cached_tokens(self) -> int:
        """The tokens of the latest images whose vectors stay on the device."""
        return self.sizes[-1] + self.step_tokens

    def state_bytes(self, requests: int, itemsize: int) -> int:
        vectors = (self.cached_tokens + self.step_tokens) * self._vector_size * itemsize
        return vectors + self.step_tokens * (3 * WORD + 1) + requests * WORD

    def step_bytes(self, compiler: Compiler) -> int:
        """Returns the bytes of a copy of a step's vectors."""
        return self.step_tokens * self._vector_size * compiler.itemsize

    def peak(self, compiler: Compiler) -> int:
        """Returns the peak bytes of encoding the largest image, or of staging a step's vectors."""
        tower = self.tower
        tokens = self.sizes[-1]
        patches = tokens * tower.merge_size**2
        pixels = 2 * CHANNELS * tower.frames * tower.patch_size**2
        widest = max(pixels, 10 * tower.hidden_size, 2 * tower.mlp_size + 2 * tower.hidden_size)
        deepstack_inputs = len(tower.deepstack) * tower.hidden_size
        activations = patches * (widest + 2 * tower.hidden_size + deepstack_inputs)
        vectors = 2 * tokens * self._vector_size
        scores = 3 * WORD * tower.heads * patches * queries_at_once(tower.heads, patches)
        encoding = compiler.itemsize * (activations + vectors) + scores
        widened = WORD * self._weights if compiler.widens_weights else 0
        return max(encoding + widened, 2 * self.step_bytes(compiler)) + compiler.scratch

    @property
    def _vector_size(self) -> int:
        return self.tower.levels * self.tower.output_size

    @property
    def _weights(self) -> int:
        tower = self.tower
        block = tower.hidden_size * (4 * tower.hidden_size + 2 * tower.mlp_size)
        merged = tower.hidden_size * tower.merge_size**2
        return tower.depth * block + tower.levels * merged * (merged + tower.output_size)
