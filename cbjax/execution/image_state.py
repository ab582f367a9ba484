"""The arrays that an engine with `vision` keeps on the device."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, UInt

from cbjax.planning.image_room import ImageRoom


class ImageLayout(NamedTuple):
    """Where the next step has images, and how they move its rotary positions.

    Attributes:
        slot_shifts: For each slot, the shift of the text behind its sample's last image.
        token_shifts: For each of the step's tokens, what it adds to that. A decode adds nothing.
    """

    slot_shifts: Int[Array, "slots"]
    token_shifts: Int[Array, "step_tokens 3"]
    is_image: Bool[Array, "step_tokens"]


class ImageState(NamedTuple):
    """The tower's results, as the bits of floats: a CPU would copy narrow floats to scatter.

    Attributes:
        cache: A ring with the vectors of the latest images.
        staged: Those of the next step's tokens.
    """

    layout: ImageLayout
    cache: UInt[Array, "cached_tokens levels hidden"]
    staged: UInt[Array, "step_tokens levels hidden"]

    @classmethod
    def zeros(cls, room: ImageRoom, slots: int, dtype: DTypeLike) -> Self:
        vector = room.tower.levels, room.tower.output_size
        bits = f"uint{8 * jnp.dtype(dtype).itemsize}"
        layout = ImageLayout(
            slot_shifts=jnp.zeros(slots, jnp.int32),
            token_shifts=jnp.zeros((room.step_tokens, 3), jnp.int32),
            is_image=jnp.zeros(room.step_tokens, bool),
        )
        cache = jnp.zeros((room.cached_tokens, *vector), bits)
        return cls(layout, cache, jnp.zeros((room.step_tokens, *vector), bits))
