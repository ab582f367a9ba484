"""The three steps: pure functions over one forward pass, which differ only in their attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax.execution.batch import LAST_SAMPLED, NO_SLOT, Batch
from cbjax.execution.state import State
from cbjax.memory.layout import Place
from cbjax.models.layers import Hidden
from cbjax.models.protocol import Module, config_of, forward
from cbjax.parallel.splits import AnyMesh, HeadSplit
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
    model: Module,
    state: State,
    batch: Batch,
    *,
    places: Sequence[Place],
    backends: Sequence[Backend],
    mesh: AnyMesh,
) -> tuple[State, Ends]:
    """Writes the batch's KV, and returns the hidden state of each row's last token."""
    state = state.with_pages(batch.new_pages)
    rows = Rows(batch.slots, jnp.cumsum(batch.q_lens) - batch.q_lens, batch.q_lens, batch.kv_lens)
    slots, positions = _locate_tokens(rows, len(batch.token_ids))
    given = batch.token_ids
    token_ids = jnp.where(given == LAST_SAMPLED, state.last_tokens[slots], given)

    layers, pool = config_of(model).layers, state.pool
    plans: dict[AttentionSpec, Attention] = {}

    def attend(layer: int, q: Heads, k: KeysOrValues, v: KeysOrValues) -> Heads:
        nonlocal pool
        (group, first_tile), spec = places[layer], layers[layer].attention
        split = HeadSplit.of(spec, mesh)

        @split.on_each_device
        def write_and_attend(pool: Array, q: Heads, k: Array, v: Array, where: Any) -> Any:
            table, rows, *tokens = where
            cache = PagedKV(pool, table, jnp.int32(first_tile))
            if layers[layer].kv_from is None:
                cache = write_kv(cache, k, v, *tokens)
            # A plan cannot leave its shard_map. XLA merges the layers' copies.
            if spec not in plans or mesh.size > 1:
                plans[spec] = plan_attention(backends[group], split.local, rows, len(q))
            return cache.pool, plans[spec](q, k, v, cache)

        pool, heads = write_and_attend(pool, q, k, v, (state.tables[group], rows, slots, positions))
        return heads

    hidden = forward(model, token_ids, positions, attend, state.hidden.dtype)
    if plan_attention is not _decode_attention:
        state = state._replace(hidden=state.hidden.at[: len(hidden)].set(hidden))
    last = hidden[rows.q_starts + rows.q_lens - 1]
    ends = Ends(last, jnp.where(batch.samples, rows.slots, NO_SLOT), rows.kv_lens)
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
