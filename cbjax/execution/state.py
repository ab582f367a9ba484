"""The arrays that stay on the device between steps, and the small programs that copy into them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from cbjax.models.config import DecoderConfig
from cbjax.planning.peaks import history_width, mask_words
from cbjax.planning.plan import Plan
from cbjax_kernels import States
from cbjax_kernels.indexing import put, take


class State(NamedTuple):
    """The KV pool, and per-request arrays indexed by slot.

    Attributes:
        recurrent: The state of the recurrent layers, if there are any. After the slots of
            requests, it has those of the states that are kept for prefixes.
        tables: The block table of each layer group.
        last_tokens: Each decode's input, which may not have reached the host yet.
        lengths: Each request's tokens, that one included. With drafts, only the device knows them.
        drafts: What a draft layer predicts after that token.
        token_stats, bias: For requests with penalties, a bias or a minimum length; see `sampler`.
        masks: For constrained requests, a bit for each token that may come next.
        history: Each request's tokens, for `logits_processors`. Without any it has no columns.
        hidden: The result of the last step with prompts in it, for their logprobs.
    """

    pool: Shaped[Array, "blocks tiles page_size lanes"]
    recurrent: States | None
    tables: tuple[Int[Array, "slots pages blocks_per_page"], ...]
    last_tokens: Int[Array, "slots"]
    lengths: Int[Array, "slots"]
    drafts: Int[Array, "slots drafts"]
    token_stats: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]
    masks: Int[Array, "slots words"]
    history: Int[Array, "slots tokens"]
    hidden: Float[Array, "tokens hidden"]

    @classmethod
    def zeros(cls, plan: Plan, model: DecoderConfig, platform: str, devices: int) -> Self:
        layout, slots, vocab_size = plan.layout, plan.max_requests, model.vocab_size
        # XLA on a CPU copies a whole array of 16-bit floats to scatter into it, so keep their bits.
        takes_bits = "mosaic" not in plan.kernels.attention_names
        as_bits = platform == "cpu" and layout.itemsize == 2 and takes_bits
        dtype = jnp.uint8 if plan.has_fp8_pool else jnp.uint16 if as_bits else plan.dtype
        pool_shape = plan.blocks, devices * layout.tiles, layout.page_size, layout.lanes
        rows = layout.table_rows(plan.max_len, plan.max_tokens)
        history = history_width(plan.max_len) if plan.config.logits_processors else 0
        specs = list(model.recurrences.values())
        return cls(
            pool=jnp.zeros(pool_shape, dtype),
            recurrent=States.zeros(specs[0], len(specs), plan.cached_state_slots.stop)
            if specs
            else None,
            tables=tuple(jnp.zeros((slots, *row), jnp.int32) for row in rows),
            last_tokens=jnp.zeros(slots, jnp.int32),
            lengths=jnp.zeros(slots, jnp.int32),
            drafts=jnp.zeros((slots, plan.drafting.max_drafts), jnp.int32),
            token_stats=jnp.zeros((slots, vocab_size), jnp.int32),
            bias=jnp.zeros((slots, vocab_size), jnp.float32),
            masks=jnp.zeros((slots, mask_words(vocab_size)), jnp.int32),
            history=jnp.zeros((slots, history), jnp.int32),
            hidden=jnp.zeros((plan.buckets.kept_rows, model.hidden_size), plan.dtype),
        )

    def with_pages(self, entries: Sequence[Int[Array, "pages 2+blocks_per_page"]]) -> Self:
        """Enters each group's (slot, page, *blocks) in its table."""
        tables = tuple(
            table.at[new[:, 0], new[:, 1] % table.shape[1]].set(new[:, 2:], mode="drop")
            for table, new in zip(self.tables, entries, strict=True)
        )
        return self._replace(tables=tables)


def load_token_tables(
    state: State, slot: Array, token_stats: Array, bias: Array
) -> tuple[State, None]:
    token_stats, bias = state.token_stats.at[slot].set(token_stats), state.bias.at[slot].set(bias)
    return state._replace(token_stats=token_stats, bias=bias), None


def load_masks(state: State, slots: Array, masks: Array) -> tuple[State, None]:
    return state._replace(masks=state.masks.at[slots].set(masks, mode="drop")), None


def load_history(state: State, slot: Array, token_ids: Array) -> tuple[State, None]:
    return state._replace(history=state.history.at[slot].set(token_ids)), None


def save_blocks(state: State, blocks: Array) -> tuple[State, Array]:
    return state, take(state.pool, blocks)


def restore_blocks(state: State, blocks: Array, piece: Array) -> tuple[State, None]:
    return state._replace(pool=put(state.pool, blocks, piece)), None


def save_state(state: State, slot: Array) -> tuple[State, States]:
    own = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, slot, 1, 1), state.recurrent)
    return state, own


def restore_state(state: State, slot: Array, own: States) -> tuple[State, None]:
    def restore(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot, 1)

    return state._replace(recurrent=jax.tree.map(restore, state.recurrent, own)), None


def copy_state(state: State, source: Array, target: Array) -> tuple[State, None]:
    # Without this, XLA copies all the states, to read them beside writing one.
    state, own = jax.lax.optimization_barrier(save_state(state, source))
    return restore_state(state, target, own)
