"""What stays on the device between steps. Every program takes it donated, and gives it back."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from cbjax.resolve import Plan


class State(NamedTuple):
    """The KV pool, and per-request arrays indexed by slot.

    Attributes:
        tables: The block table of each layer group.
        last_tokens: The input of a decode whose token has not reached the host yet.
        marks, bias: For requests with penalties, a bias or a minimum length; see `sampler`.
    """

    pool: Shaped[Array, "blocks tiles page_size lanes"]
    tables: tuple[Int[Array, "slots pages blocks_per_page"], ...]
    last_tokens: Int[Array, "slots"]
    marks: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]

    @classmethod
    def zeros(cls, plan: Plan, vocab_size: int, platform: str) -> Self:
        layout, slots = plan.layout, plan.max_requests
        # XLA on a CPU copies a whole array of 16-bit floats to scatter into it, so keep their bits.
        as_bits = platform == "cpu" and layout.itemsize == 2 and "mosaic" not in plan.backends
        pool_shape = plan.blocks, layout.tiles, layout.page_size, layout.lanes
        # A power of two, so that nearby length limits share compiled programs.
        pages = 1 << (math.ceil(plan.max_len / layout.page_size) - 1).bit_length()
        widths = [(min(pages, g.ring or pages), g.blocks_per_page) for g in layout.groups]
        return cls(
            pool=jnp.zeros(pool_shape, jnp.uint16 if as_bits else plan.dtype),
            tables=tuple(jnp.zeros((slots, *width), jnp.int32) for width in widths),
            last_tokens=jnp.zeros(slots, jnp.int32),
            marks=jnp.zeros((slots, vocab_size), jnp.int32),
            bias=jnp.zeros((slots, vocab_size), jnp.float32),
        )
