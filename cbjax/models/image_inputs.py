"""`ImageInputs`: what images change in a decoder's forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from cbjax.models.layers import Hidden
from cbjax.models.rotary import Phases, Rotary


class ImageInputs(NamedTuple):
    """The images' part of a forward pass, with an entry for every token.

    Attributes:
        vectors: The tower's result. It is read only where `is_image`.
        rotary_positions: For time, row and column. They replace the positions in the rotation.
    """

    is_image: Bool[Array, "tokens"]
    vectors: Float[Array, "tokens levels hidden"]
    rotary_positions: Int[Array, "tokens 3"]

    def embedded(self, text: Hidden) -> Hidden:
        """Puts the images' embeddings in their placeholders' place."""
        return jnp.where(self.is_image[:, None], self.vectors[:, 0].astype(text.dtype), text)

    def after_layer(self, layer: int, x: Hidden) -> Hidden:
        """Adds the deepstack's vectors, which only the first few layers have."""
        level = layer + 1
        if level >= self.vectors.shape[1]:
            return x
        return jnp.where(self.is_image[:, None], x + self.vectors[:, level].astype(x.dtype), x)

    def phases(self, rotary: Rotary, sections: Sequence[int]) -> Phases:
        """The frequencies take turns among the three positions, and time has those left over."""
        axes = np.zeros(len(rotary.frequencies), np.int32)
        for axis in 1, 2:
            axes[axis : 3 * sections[axis] : 3] = axis
        return rotary.phases(self.rotary_positions[:, axes])
