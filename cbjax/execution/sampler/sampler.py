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
NO_TOKEN, ALL_BANNED = -1, -2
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
    processors = config.logits_processors
    arg_names = config.processor_args or ()
    # A row with no slot gets zeros, and so is greedy.
    packed = option_table.at[slots].get(mode="fill", fill_value=0)
    options = Options.unpack(packed)
    raw = logits
    for process in processors:
        args = packed[:, len(options) :].view(jnp.float32).T
        rows = ProcessorRows(options.prompt_length[:, 0], dict(zip(arg_names, args, strict=True)))
        token_ids = state.history.at[slots].get(mode="clip")
        logits = call_processor(process, logits, token_ids, lengths, rows)
    if variant >= Variant.PENALTIES:
        token_stats, bias = (
            table.at[slots].get(mode="clip") for table in (state.token_stats, state.bias)
        )
        if drafts is not None:
            token_stats = with_drafts(token_stats, drafts, state.drafts.shape[1])
        # Other requests' slots still hold some earlier request's tables.
        wanted = options.variant == Variant.PENALTIES
        logits = jnp.where(wanted, _adjust(logits, token_stats, bias, options), logits)
        allowed = jnp.where(options.constrained, state.masks.at[slots].get(mode="clip"), -1)
        logits = jnp.where(_bits(allowed, logits.shape[1]), logits, -jnp.inf)
        logits = jnp.where(wanted, _prolong(logits, token_stats, lengths, options), logits)

    top, likeliest = rowwise().top(logits)
    tokens = likeliest[:, 0]
    failure = jnp.where(jnp.isnan(log_total(logits, top)[:, 0]), NO_TOKEN, 0)
    failure = jnp.where(top[:, 0] == -jnp.inf, ALL_BANNED, failure)
    greedy = options.temperature == 0
    scores = (logits - top) / jnp.where(greedy, 1, options.temperature)
    if variant >= Variant.RANDOM:
        noise = Noise(options.key_high, options.key_low, lengths[:, None])
        if variant > Variant.RANDOM:
            # The barrier lets the adjusted logits go before the filters make their arrays.
            scores, tokens, failure = lax.optimization_barrier((scores, tokens, failure))
            drawn = FILTERS.get(variant, draw_filtered)(scores, options, noise)
        else:
            drawn = draw(scores, options.min_p, noise)[:, 0]
        tokens = jnp.where(greedy[:, 0], tokens, drawn)
    tokens = tokens.astype(jnp.int32)
    if config.logprobs_mode == "processed":
        reported = as_sampled(scores, tokens, options, filtered=variant > Variant.RANDOM)
    else:
        reported = raw
    logprobs = logprobs_of(reported, tokens, ranked=variant >= Variant.RANKED)

    results, last = jnp.where(failure, failure, tokens), slots
    if drafts is not None:
        stands, is_last = verify(results, drafts)
        results = jnp.where(stands, results, REJECTED)
        slots, last = (jnp.where(which, slots, NO_SLOT) for which in (stands, is_last))
    state = state._replace(
        last_tokens=state.last_tokens.at[last].set(tokens, mode="drop"),
        lengths=state.lengths.at[last].set(lengths + 1, mode="drop"),
    )
    if variant >= Variant.PENALTIES:
        state = state._replace(
            token_stats=state.token_stats.at[slots, tokens].add(ONE_OCCURRENCE, mode="drop")
        )
    if processors:
        state = state._replace(history=state.history.at[slots, lengths].set(tokens, mode="drop"))
    return state, (results, logprobs)


def _bits(words: Int[Array, "rows words"], count: int) -> Array:
    bits = words[:, :, None] >> jnp.arange(32, dtype=words.dtype) & 1 > 0
    return bits.reshape(len(words), -1)[:, :count]


def _adjust(logits: Logits, token_stats: Array, bias: Array, options: Options) -> Logits:
    is_finite = jnp.isfinite(logits)
    logits += bias
    count, penalty = token_stats // ONE_OCCURRENCE, options.repetition_penalty
    repeated = (count > 0) | (token_stats & IN_PROMPT > 0)
    logits = jnp.where(repeated, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    logits -= options.frequency_penalty * count + options.presence_penalty * (count > 0)
    # An overflow here is the options' doing, and must not pass for the model's.
    return jnp.where(is_finite, jnp.minimum(logits, jnp.finfo(logits.dtype).max), logits)


def _prolong(logits: Logits, token_stats: Array, lengths: Array, options: Options) -> Logits:
    """Bans stop tokens below the minimum length, unless a constraint allows nothing else."""
    too_early = (token_stats & STOPS > 0) & (lengths[:, None] < options.min_length)
    can_go_on = (~too_early & (logits != -jnp.inf)).any(axis=1, keepdims=True)
    return jnp.where(too_early & (can_go_on | (options.constrained == 0)), -jnp.inf, logits)
