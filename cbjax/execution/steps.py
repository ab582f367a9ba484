"""The three steps: pure functions over one forward pass, which differ only in how tokens mix."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from cbjax.execution.batch import LAST_SAMPLED, NO_SLOT, Batch
from cbjax.execution.state import State
from cbjax.models.layers import Hidden
from cbjax.models.protocol import Module, config_of, forward
from cbjax.parallel.layers import ExpertSplit, HeadSplit, RecurrenceSplit
from cbjax.parallel.meshes import AnyMesh
from cbjax.planning.backends import Backends
from cbjax.scheduling.kv_layout import Place
from cbjax.scheduling.sequence import StepKind
from cbjax_kernels import (
    AttentionBackend,
    AttentionSpec,
    ExpertBackend,
    ExpertSpec,
    ExpertWeights,
    Filters,
    Heads,
    KeysOrValues,
    PagedKV,
    Routes,
    Rows,
    Signals,
    Sinks,
    Values,
    mix_experts,
    plan_mixed,
    recur,
    write_kv,
)
from cbjax_kernels.rows import spread_counts

# Gets a layer's new Q, K and V, and its view of the pool with that K and V already written.
Attention = Callable[[Heads, KeysOrValues, KeysOrValues, PagedKV, Sinks], Heads]


class LastHidden(NamedTuple):
    """Each row's last hidden state, for the sampler. A row that does not sample has `NO_SLOT`."""

    hidden: Hidden
    slots: Int[Array, "rows"]
    lengths: Int[Array, "rows"]

    def padded(self, rows: int) -> "LastHidden":
        extra = 0, rows - len(self.slots)
        slots = jnp.pad(self.slots, extra, constant_values=NO_SLOT)
        return LastHidden(
            jnp.pad(self.hidden, (extra, (0, 0))), slots, jnp.pad(self.lengths, extra)
        )


def _plan_attention(
    kind: StepKind, backend: AttentionBackend, spec: AttentionSpec, rows: Rows, tokens: int
) -> Attention:
    if kind == "prefill":
        flat = backend.plan_prefill(spec, rows, tokens)
        return lambda q, k, v, cache, sinks: flat(q, k, v, sinks)
    if kind == "decode":
        paged = backend.plan_decode(spec, rows)
    else:
        paged = plan_mixed(backend, spec, rows, tokens)
    return lambda q, k, v, cache, sinks: paged(q, cache, sinks)


def _step(
    kind: StepKind,
    model: Module,
    state: State,
    batch: Batch,
    *,
    places: Mapping[int, Place],
    backends: Backends,
    mesh: AnyMesh,
) -> tuple[State, LastHidden]:
    """Writes the batch's KV and recurrent states, and returns what the head needs of each row."""
    state = state.with_pages(batch.new_pages)
    rows = Rows(batch.slots, jnp.cumsum(batch.q_lens) - batch.q_lens, batch.q_lens, batch.kv_lens)
    slots, positions = _locate_tokens(rows, len(batch.token_ids))
    given = batch.token_ids
    token_ids = jnp.where(given == LAST_SAMPLED, state.last_tokens[slots], given)

    config, pool, states = config_of(model), state.pool, state.recurrent
    plans: dict[AttentionSpec, Attention] = {}

    def attend(layer: int, q: Heads, k: KeysOrValues, v: KeysOrValues, sinks: Sinks) -> Heads:
        nonlocal pool
        (group, first_tile), spec = places[layer], config.attentions[layer]
        split, backend = HeadSplit.of(config, layer, mesh), backends.attention[group]

        @split.on_each_device
        def write_and_attend(
            pool: Array, q: Heads, k: Array, v: Array, sinks: Sinks, where: Any
        ) -> Any:
            table, rows, *tokens = where
            cache = PagedKV(pool, table, jnp.int32(first_tile))
            if config.layers[layer].kv_from is None:
                cache = write_kv(cache, k, v, *tokens)
            # A plan cannot leave its shard_map. XLA merges the layers' copies.
            if spec not in plans or mesh.size > 1:
                plans[spec] = _plan_attention(kind, backend, split.local, rows, len(q))
            return cache.pool, plans[spec](q, k, v, cache, sinks)

        where = state.tables[group], rows, slots, positions
        pool, heads = write_and_attend(pool, q, k, v, sinks, where)
        return heads

    def advance(layer: int, signals: Signals, filters: Filters) -> Values:
        nonlocal states
        split = RecurrenceSplit.of(config.recurrences[layer], mesh)
        nth = [*config.recurrences].index(layer)

        @split.on_each_device
        def run(*inputs: Any) -> Any:
            return recur(backends.recurrence, split.local, kind, *inputs, jnp.int32(nth))

        values, states = run(rows, signals, filters, states)
        return values

    mix = jax.tree_util.Partial(functools.partial(_mix, backends.experts, mesh), positions >= 0)
    dtype = state.hidden.dtype
    hidden = forward(model, token_ids, positions, attend, dtype, advance, mix, jit_layers=True)
    if kind != "decode":
        state = state._replace(hidden=state.hidden.at[: len(hidden)].set(hidden))
    last = hidden[rows.q_starts + rows.q_lens - 1]
    last_hidden = LastHidden(last, jnp.where(batch.samples, rows.slots, NO_SLOT), rows.kv_lens)
    return state._replace(pool=pool, recurrent=states), last_hidden


def _mix(
    backend: ExpertBackend,
    mesh: AnyMesh,
    is_real: Array,
    spec: ExpertSpec,
    x: Hidden,
    routes: Routes,
    weights: ExpertWeights,
) -> Hidden:
    """Padding goes to no expert, or a step would read more weights for it."""
    split = ExpertSplit.of(spec, mesh)
    routes = routes._replace(experts=jnp.where(is_real[:, None], routes.experts, -1))
    mix = split.on_each_device(functools.partial(mix_experts, backend, split.local))
    return mix(x, routes, weights)


def _locate_tokens(rows: Rows, tokens: int) -> tuple[Array, Array]:
    """Each token's slot, and its position: -1 for padding."""
    row, nth, used = spread_counts(rows.q_lens, tokens)
    return rows.slots[row], jnp.where(used, (rows.kv_lens - rows.q_lens)[row] + nth, -1)


# Rows with no past attend to their own keys, and never read the pool back.
prefill_step = functools.partial(_step, "prefill")
# One token a row, through the block table.
decode_step = functools.partial(_step, "decode")
# Prompt chunks and decodes together, each in the kernel that suits it.
mixed_step = functools.partial(_step, "mixed")

STEPS: dict[str, Callable[..., Any]] = {
    "prefill": prefill_step,
    "decode": decode_step,
    "mixed": mixed_step,
}
