"""The three steps: pure functions over one forward pass, which differ only in their attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax.execution.batch import LAST_SAMPLED, NO_SLOT, Batch
from cbjax.execution.state import State
from cbjax.memory.layout import Place
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Hidden
from cbjax_kernels import (
    AttentionSpec,
    Backend,
    Heads,
    KeysOrValues,
    PagedKV,
    Rows,
    plan_mixed,
    write_kv,
)
from cbjax_kernels.tiles import spread_counts

# Gets a layer's new Q, K and V, and its view of the pool with that K and V already written.
Attention = Callable[[Heads, KeysOrValues, KeysOrValues, PagedKV], Heads]
Planner = Callable[[Backend, AttentionSpec, Rows, int], Attention]


class Ends(NamedTuple):
    """What the head needs of each row. One that does not sample has `NO_SLOT`."""

    hidden: Hidden
    slots: Int[Array, "rows"]
    lengths: Int[Array, "rows"]

    def padded(self, rows: int) -> "Ends":
        extra = 0, rows - len(self.slots)
        slots = jnp.pad(self.slots, extra, constant_values=NO_SLOT)
        return Ends(jnp.pad(self.hidden, (extra, (0, 0))), slots, jnp.pad(self.lengths, extra))


def _prefill_attention(backend: Backend, spec: AttentionSpec, rows: Rows, tokens: int) -> Attention:
    attend = backend.plan_prefill(spec, rows, tokens)
    return lambda q, k, v, cache: attend(q, k, v)


def _decode_attention(backend: Backend, spec: AttentionSpec, rows: Rows, tokens: int) -> Attention:
    attend = backend.plan_decode(spec, rows)
    return lambda q, k, v, cache: attend(q, cache)


def _mixed_attention(backend: Backend, spec: AttentionSpec, rows: Rows, tokens: int) -> Attention:
    attend = plan_mixed(backend, spec, rows, tokens)
    return lambda q, k, v, cache: attend(q, cache)


def _step(
    plan_attention: Planner,
    model: Decoder,
    state: State,
    batch: Batch,
    *,
    places: Sequence[Place],
    backends: Sequence[Backend],
) -> tuple[State, Ends]:
    """Writes the batch's KV, and returns the hidden state of each row's last token."""
    state = state.with_pages(batch.new_pages)
    rows = Rows(batch.slots, jnp.cumsum(batch.q_lens) - batch.q_lens, batch.q_lens, batch.kv_lens)
    slots, positions = _locate_tokens(rows, len(batch.token_ids))
    given = batch.token_ids
    token_ids = jnp.where(given == LAST_SAMPLED, state.last_tokens[slots], given)

    specs = [layer.attention for layer in model.config.layers]
    groups = {spec: place.group for spec, place in zip(specs, places, strict=True)}
    attentions = {
        spec: plan_attention(backends[group], spec, rows, len(token_ids))
        for spec, group in groups.items()
    }
    pool = state.pool

    def attend(layer: int, q: Heads, k: KeysOrValues, v: KeysOrValues) -> Heads:
        nonlocal pool
        group, first_tile = places[layer]
        cache = PagedKV(pool, state.tables[group], jnp.int32(first_tile))
        if model.config.layers[layer].kv_from is None:
            cache = write_kv(cache, k, v, slots, positions)
            pool = cache.pool
        return attentions[specs[layer]](q, k, v, cache)

    hidden = model(token_ids, positions, attend)[rows.q_starts + rows.q_lens - 1]
    ends = Ends(hidden, jnp.where(batch.samples, rows.slots, NO_SLOT), rows.kv_lens)
    return state._replace(pool=pool), ends


def _locate_tokens(rows: Rows, tokens: int) -> tuple[Array, Array]:
    """Each token's slot, and its position: -1 for padding."""
    row, nth, used = spread_counts(rows.q_lens, tokens)
    return rows.slots[row], jnp.where(used, (rows.kv_lens - rows.q_lens)[row] + nth, -1)


# Rows with no past attend to their own keys, and never read the pool back.
prefill_step = functools.partial(_step, _prefill_attention)
# One token a row, through the block table.
decode_step = functools.partial(_step, _decode_attention)
# Prompt chunks and decodes together, each in the kernel that suits it.
mixed_step = functools.partial(_step, _mixed_attention)

STEPS: dict[str, Callable[..., Any]] = {
    "prefill": prefill_step,
    "decode": decode_step,
    "mixed": mixed_step,
}
