"""Chooses each row's next token, on the device.

After the user's processors, the order is transformers': bias, penalties, constraint,
minimum length, temperature, top-k, top-p, min-p.
A draw follows from the sample's key and position alone, so the batch cannot change it.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from cbjax.config import EngineConfig
from cbjax.execution.batch import NO_SLOT
from cbjax.execution.sampler.draws import Noise, draw
from cbjax.execution.sampler.filters import draw_by_rejection, draw_filtered, draw_from_shortlist
from cbjax.execution.sampler.logprobs import as_sampled, log_total, logprobs_of
from cbjax.execution.sampler.options import IN_PROMPT, ONE_OCCURRENCE, STOPS, Options
from cbjax.execution.sampler.processors import ProcessorRows, call_processor
from cbjax.execution.sampler.verification import verify, with_drafts
from cbjax.execution.state import State
from cbjax.planning.program_keys import Variant
from cbjax.request import Logprobs
from cbjax_kernels import rowwise

Logits = Float[Array, "rows vocab"]

# In place of a token, for a row whose logits hold NaN or +inf, and for one in which all are -inf.
NO_TOKEN = -1
ALL_BANNED = -2
REJECTED = -3  # For a row that follows a wrong draft.
FILTERS = {Variant.TOP_P: draw_by_rejection, Variant.TOP_K: draw_from_shortlist}


def sample(
    state: State,
    logits: Logits,
    slots: Int[Array, "rows"],
    lengths: Int[Array, "rows"],
    drafts: Int[Array, "rows"] | None,
    option_table: Int[Array, "slots fields"],
    variant: Variant,
    config: EngineConfig,
) -> tuple[State, tuple[Int[Array, "rows"], Logprobs]]:
    """Samples a token for each row, and records it in the state. `option_table` is by slot."""
    # A row with no slot gets zeros, and so is greedy.
    packed = option_table.at[slots].get(mode="fill", fill_value=0)
    options = Options.unpack(packed)
    uses_token_tables = variant >= Variant.PENALTIES and state.token_stats.size > 0
    raw_logits = logits
    for process in config.logits_processors:
        rows = _processor_rows(packed, options, config)
        token_ids = state.history.at[slots].get(mode="clip")
        logits = call_processor(process, logits, token_ids, lengths, rows)
    if uses_token_tables:
        logits = _apply_token_tables(state, logits, slots, lengths, drafts, options)

    tokens, scores, failure = _choose(logits, lengths, options, variant)
    reported = raw_logits
    if config.logprobs_mode == "processed":
        reported = as_sampled(scores, tokens, options, filtered=variant > Variant.RANDOM)
    logprobs = logprobs_of(reported, tokens, ranked=variant >= Variant.RANKED)

    results = jnp.where(failure, failure, tokens)
    last_slots = slots  # Those of the rows that hold their sample's last token.
    if drafts is not None:
        is_accepted, is_last = verify(results, drafts)
        results = jnp.where(is_accepted, results, REJECTED)
        slots = jnp.where(is_accepted, slots, NO_SLOT)
        last_slots = jnp.where(is_last, last_slots, NO_SLOT)

    state = state._replace(
        last_tokens=state.last_tokens.at[last_slots].set(tokens, mode="drop"),
        lengths=state.lengths.at[last_slots].set(lengths + 1, mode="drop"),
    )
    if uses_token_tables:
        token_stats = state.token_stats.at[slots, tokens].add(ONE_OCCURRENCE, mode="drop")
        state = state._replace(token_stats=token_stats)
    if config.logits_processors:
        state = state._replace(history=state.history.at[slots, lengths].set(tokens, mode="drop"))
    return state, (results, logprobs)


def _choose(
    logits: Logits, lengths: Array, options: Options, variant: Variant
) -> tuple[Int[Array, "rows"], Logits, Int[Array, "rows"]]:
    """Returns each row's token, its scores after the temperature, and its failure or 0."""
    top, likeliest = rowwise().top(logits)
    tokens = likeliest[:, 0]
    failure = jnp.where(jnp.isnan(log_total(logits, top)[:, 0]), NO_TOKEN, 0)
    failure = jnp.where(top[:, 0] == -jnp.inf, ALL_BANNED, failure)
    is_greedy = options.temperature == 0
    scores = (logits - top) / jnp.where(is_greedy, 1, options.temperature)
    if variant >= Variant.RANDOM:
        noise = Noise(options.key_high, options.key_low, lengths[:, None])
        if variant > Variant.RANDOM:
            # The barrier lets the adjusted logits go before the filters make their arrays.
            scores, tokens, failure = lax.optimization_barrier((scores, tokens, failure))
            drawn = FILTERS.get(variant, draw_filtered)(scores, options, noise)
        else:
            drawn = draw(scores, options.min_p, noise)[:, 0]
        tokens = jnp.where(is_greedy[:, 0], tokens, drawn)
    return tokens.astype(jnp.int32), scores, failure


def _processor_rows(packed: Array, options: Options, config: EngineConfig) -> ProcessorRows:
    values = packed[:, len(options) :].view(jnp.float32).T
    args = dict(zip(config.processor_args or (), values, strict=True))
    return ProcessorRows(options.prompt_length[:, 0], args)


def _apply_token_tables(
    state: State,
    logits: Logits,
    slots: Array,
    lengths: Array,
    drafts: Array | None,
    options: Options,
) -> Logits:
    """Applies each row's bias, penalties, constraint and minimum length."""
    token_stats = state.token_stats.at[slots].get(mode="clip")
    bias = state.bias.at[slots].get(mode="clip")
    if drafts is not None:
        token_stats = with_drafts(token_stats, drafts, state.drafts.shape[1])
    # Other requests' slots still hold some earlier request's tables.
    has_tables = options.variant == Variant.PENALTIES
    logits = jnp.where(has_tables, _penalize(logits, token_stats, bias, options), logits)
    masks = jnp.where(options.constrained, state.masks.at[slots].get(mode="clip"), -1)
    logits = jnp.where(_unpack_bits(masks, logits.shape[1]), logits, -jnp.inf)
    return jnp.where(has_tables, _prolong(logits, token_stats, lengths, options), logits)


def _unpack_bits(words: Int[Array, "rows words"], count: int) -> Array:
    shifted = words[:, :, None] >> jnp.arange(32, dtype=words.dtype)
    bits = (shifted & 1) > 0
    return bits.reshape(len(words), -1)[:, :count]


def _penalize(logits: Logits, token_stats: Array, bias: Array, options: Options) -> Logits:
    is_finite = jnp.isfinite(logits)
    logits += bias
    count = token_stats // ONE_OCCURRENCE
    is_repeated = (count > 0) | ((token_stats & IN_PROMPT) > 0)
    penalty = options.repetition_penalty
    penalized = jnp.where(logits > 0, logits / penalty, logits * penalty)
    logits = jnp.where(is_repeated, penalized, logits)
    logits -= options.frequency_penalty * count + options.presence_penalty * (count > 0)
    # An overflow here is the options' doing, and must not pass for the model's.
    return jnp.where(is_finite, jnp.minimum(logits, jnp.finfo(logits.dtype).max), logits)


def _prolong(logits: Logits, token_stats: Array, lengths: Array, options: Options) -> Logits:
    """Bans stop tokens below the minimum length, unless a constraint allows nothing else."""
    too_early = ((token_stats & STOPS) > 0) & (lengths[:, None] < options.min_length)
    can_go_on = (~too_early & (logits != -jnp.inf)).any(axis=1, keepdims=True)
    return jnp.where(too_early & (can_go_on | (options.constrained == 0)), -jnp.inf, logits)
