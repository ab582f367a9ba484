"""The table of arrays that an engine keeps on the device for each slot.

Both the arrays of `execution.state.State` and the bytes that the plan counts follow from it.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbjax.config import EngineConfig
from cbjax.planning.adapter_room import SLOT_ARG
from cbjax.scheduling.kv_layout import KVLayout

MASK_BITS = 32  # In a word of a constraint's mask.


class SlotSizes(NamedTuple):
    """The sizes that a slot's arrays follow from.

    Attributes:
        table_width: The vocabulary's size, or 0 if no request will need a table by token.
    """

    table_width: int
    max_len: int
    max_tokens: int
    max_drafts: int


def slot_arrays(config: EngineConfig, layout: KVLayout, sizes: SlotSizes) -> dict[str, Any]:
    """Returns the shapes of one slot's row in each per-slot field of `State`, by its name."""

    def ints(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    model_args = {
        name: jax.ShapeDtypeStruct(default.shape, default.dtype)
        for name, default in (config.model_args or {}).items()
    }
    if config.max_adapters:
        model_args[SLOT_ARG] = ints()
    table_rows = layout.table_rows(sizes.max_len, sizes.max_tokens)
    return {
        "tables": tuple(ints(*row) for row in table_rows),
        "last_tokens": ints(),
        "lengths": ints(),
        "drafts": ints(sizes.max_drafts),
        "token_stats": ints(sizes.table_width),
        "bias": jax.ShapeDtypeStruct((sizes.table_width,), jnp.float32),
        "masks": ints(mask_words(sizes.table_width)),
        "history": ints(history_width(config, sizes.max_len)),
        "model_args": model_args,
    }


def slot_bytes(arrays: dict[str, Any]) -> int:
    """Returns the bytes of a slot's arrays, and of a second mask on its way to the device."""
    shapes = jax.tree.leaves([arrays, arrays["masks"]])
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in shapes)


def mask_words(vocab_size: int) -> int:
    """Returns the length of a constraint's mask, which has a bit for each token."""
    return math.ceil(vocab_size / MASK_BITS)


def history_width(config: EngineConfig, max_len: int) -> int:
    """Returns how many token ids a slot keeps for the logits processors.

    It is a power of two, so that nearby length limits share compiled programs.
    """
    if not config.logits_processors:
        return 0
    return 1 << (max_len - 1).bit_length()
