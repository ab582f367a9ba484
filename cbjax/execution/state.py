"""The arrays that stay on the device between steps."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from cbjax.execution.image_state import ImageState
from cbjax.models.adapter_stacks import Stack
from cbjax.models.config import DecoderConfig
from cbjax.planning.adapter_room import stacks_of
from cbjax.planning.plan import Plan
from cbjax.planning.slots import SlotSizes, slot_arrays
from cbjax_kernels import States


class State(NamedTuple):
    """The KV pool, and the running samples' arrays, which `planning/slots.py` lists.

    Every program takes the state and returns it, in place. An array that an engine has no use for
    has no columns.

    Attributes:
        recurrent: The state of the recurrent layers, if there are any. After the slots of
            samples, it has those of the states that are kept for prefixes.
        counters: For the Mosaic GPU decode kernel.
        tables: The block table of each layer group.
        last_tokens: Each decode's input, which may not have reached the host yet.
        lengths: Each sample's tokens, that one included. With drafts, only the device knows them.
        drafts: What a draft layer predicts after that token.
        token_stats, bias: For samples with penalties, a bias or a minimum length.
        masks: For constrained samples, a bit for each token that may come next.
        history: Each sample's tokens, for `logits_processors`.
        model_args: Each sample's arrays for the model's layers and hooks, by name.
        hidden: The result of the last step with prompts in it, for their logprobs.
        adapters: The named adapters' weights, by the path of their linear map.
        images: For an engine with `vision`.
    """

    pool: Shaped[Array, "blocks tiles page_size lanes"]
    recurrent: States | None
    counters: Int[Array, "counters"]
    tables: tuple[Int[Array, "slots pages blocks_per_page"], ...]
    last_tokens: Int[Array, "slots"]
    lengths: Int[Array, "slots"]
    drafts: Int[Array, "slots drafts"]
    token_stats: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]
    masks: Int[Array, "slots words"]
    history: Int[Array, "slots tokens"]
    model_args: dict[str, Shaped[Array, "slots ..."]]
    hidden: Float[Array, "tokens hidden"]
    adapters: dict[str, Stack]
    images: ImageState | None

    @classmethod
    def zeros(cls, plan: Plan, model: DecoderConfig, platform: str, devices: int) -> Self:
        layout = plan.layout
        pool_shape = plan.blocks, devices * layout.tiles, layout.page_size, layout.lanes
        recurrent = None
        if specs := list(model.recurrences.values()):
            recurrent = States.zeros(specs[0], len(specs), plan.cached_state_slots.stop)

        sizes = SlotSizes(
            table_width=model.vocab_size if plan.has_token_tables else 0,
            max_len=plan.max_len,
            max_tokens=plan.max_tokens,
            max_drafts=plan.drafting.max_drafts,
        )
        rows = slot_arrays(plan.config, layout, sizes)
        per_slot = jax.tree.map(lambda x: jnp.zeros((plan.max_requests, *x.shape), x.dtype), rows)
        stacks = stacks_of(plan.adapter_rooms, plan.config.max_adapters, plan.dtype)
        images = None
        if plan.images:
            images = ImageState.zeros(plan.images, plan.max_requests, plan.dtype)
        return cls(
            pool=jnp.zeros(pool_shape, _pool_dtype(plan, platform)),
            recurrent=recurrent,
            counters=jnp.zeros(plan.kernels.counters, jnp.int32),
            hidden=jnp.zeros((plan.buckets.kept_rows, model.hidden_size), plan.dtype),
            adapters=jax.tree.map(jnp.zeros_like, stacks),
            images=images,
            **per_slot,
        )

    def with_pages(self, entries: Sequence[Int[Array, "pages 2+blocks_per_page"]]) -> Self:
        """Writes each layer group's new (slot, page number, *blocks) into its block table."""
        tables = []
        for table, new in zip(self.tables, entries, strict=True):
            slots = new[:, 0]
            columns = new[:, 1] % table.shape[1]  # A windowed group's table is a ring.
            tables.append(table.at[slots, columns].set(new[:, 2:], mode="drop"))
        return self._replace(tables=tuple(tables))


def _pool_dtype(plan: Plan, platform: str) -> DTypeLike:
    if plan.has_fp8_pool:
        return jnp.uint8
    # XLA on a CPU copies a whole array of 16-bit floats to scatter into it, so keep their bits.
    kernels_take_bits = "mosaic" not in plan.kernels.attention_names
    if platform == "cpu" and plan.layout.itemsize == 2 and kernels_take_bits:
        return jnp.uint16
    return plan.dtype
