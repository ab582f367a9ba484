"""The sampler on given logits, against transformers' logits processors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from cbjax import SamplingParams
from cbjax.config import EngineConfig
from cbjax.execution.features.penalties import token_tables
from cbjax.execution.sampler import filters, sampler
from cbjax.execution.sampler.options import Options
from cbjax.execution.state import State
from cbjax.planning.program_keys import Variant
from cbjax.planning.slots import mask_words
from cbjax.request import Request, Sample
from cbjax.sampling import CheckpointDefaults, sample_key, with_defaults
from cbjax.text.stops import Stops

pytestmark = pytest.mark.newest_jax

LOGITS = np.random.default_rng(0).standard_normal(24).astype(np.float32) * 1.5
WIDE = np.random.default_rng(1).standard_normal(8300).astype(np.float32) * 2
TIED = np.float32([0, 5, 1, 5, -np.inf, 5, 4, -np.inf] + [0] * 16)
PROMPT, OUTPUT = [3, 7, 7], [1, 1, 1, 7, 9]


@functools.partial(jax.jit, static_argnums=0)
def run(variant, logits, slots, lengths, options, token_stats, bias):
    masks = jnp.zeros((1, mask_words(logits.shape[1])), jnp.int32)
    last_tokens = jnp.zeros(len(options), jnp.int32)
    state = State(**dict.fromkeys(State._fields))._replace(
        last_tokens=last_tokens,
        lengths=last_tokens,
        token_stats=token_stats,
        bias=bias,
        masks=masks,
    )
    config = EngineConfig()
    _, (tokens, _) = sampler.sample(state, logits, slots, lengths, None, options, variant, config)
    return tokens


def draw(logits, settings, count=1, variant=None):
    """`count` tokens for each of the settings, all in one batch, at successive positions."""
    rows, tables = [], []
    for slot, fields in enumerate(settings):
        params = with_defaults(SamplingParams(**{"temperature": 1} | fields), CheckpointDefaults())
        request = Request(
            prompt_ids=PROMPT,
            prompt_index=0,
            params=params,
            portable_params=params,
            max_length=99,
            stop_ids=frozenset(params.stop_token_ids),
            stops=Stops([], {}),
            keys={0: sample_key(0, 0, 0)},
            tokenizer=None,
        )
        where = {"request_id": 0, "index": 0, "submitted_at": 0}
        sample = Sample(
            token_ids=PROMPT + OUTPUT, max_length=99, request=request, slot=slot, **where
        )
        rows.append(Options.of(sample).pack())
        tables.append(token_tables(sample, len(logits)))
    variant = variant or Variant.serving(np.array([Options(*row).variant for row in rows]))
    slots, positions = np.indices((len(rows), count), np.int32).reshape(2, -1)
    batch = np.tile(logits, (len(slots), 1)), slots, 8 + positions, np.stack(rows)
    tokens = run(variant, *batch, *map(np.stack, zip(*tables, strict=True)))
    return np.asarray(tokens).reshape(len(settings), count)


def expected_probabilities(fields, logits=LOGITS):
    scores = torch.tensor(logits)[None].clone()
    for token, bias in fields.get("logit_bias", {}).items():
        scores[0, token] += bias
    history = torch.tensor([PROMPT + OUTPUT])
    scores = logits_process.RepetitionPenaltyLogitsProcessor(fields.get("repetition_penalty", 1.0))(
        history, scores
    )
    for token in set(OUTPUT):  # As OpenAI defines these two.
        scores[0, token] -= fields.get("presence_penalty", 0)
        scores[0, token] -= fields.get("frequency_penalty", 0) * OUTPUT.count(token)
    for name, warper in {
        "temperature": logits_process.TemperatureLogitsWarper,
        "top_k": logits_process.TopKLogitsWarper,
        "top_p": logits_process.TopPLogitsWarper,
        "min_p": logits_process.MinPLogitsWarper,
    }.items():
        if name in fields:
            scores = warper(fields[name])(history, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "min_p": 0.1},
        {"top_k": 5},
        {"top_p": 0.7},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.75},
        {"repetition_penalty": 2.5, "logit_bias": {3: 3.0, 9: 1.0, 6: -np.inf}},
        {"presence_penalty": -1.0, "frequency_penalty": -0.7, "top_p": 0.9},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(fields):
    count, expected = 8000, expected_probabilities(fields)
    found = np.bincount(draw(LOGITS, [fields], count)[0], minlength=len(LOGITS)) / count
    assert not found[expected == 0].any()
    standard_error = np.sqrt(expected * (1 - expected) / count)
    assert (np.abs(found - expected) <= 4 * standard_error + 1 / count).all()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.0},
        {"top_k": 64, "top_p": 0.9},  # From the shortlist.
        {"top_k": 30, "min_p": 0.1},
        {"top_p": 0.8},  # By rejection.
        {"top_p": 0.15, "min_p": 0.01},  # Rejection often takes more rounds.
        {"top_k": 100, "top_p": 0.9},  # Within the cut.
    ],
    ids=str,
)
def test_draws_from_a_large_vocabulary_follow_transformers_distribution(fields):
    """Tokens are counted in eight bins of equal probability, by rank and by id."""
    count, expected = 1000, expected_probabilities(fields, WIDE)
    found = np.bincount(draw(WIDE, [fields], count)[0], minlength=len(WIDE))
    assert not found[expected == 0].any()
    for order in np.argsort(-WIDE), np.arange(len(WIDE)):
        bins = np.minimum(expected[order].cumsum() * 8, 7).astype(int)
        due, got = (np.bincount(bins, x[order]) for x in (expected * count, found))
        assert (np.abs(got - due) <= 4 * np.sqrt(due)).all()


def test_a_draw_does_not_depend_on_the_way_that_its_neighbours_take():
    settings = [{"temperature": 1.0}, {"top_k": 9}, {"top_p": 0.9}, {"top_k": 500}]
    together = draw(WIDE, settings, 50)
    for fields, tokens in zip(settings, together, strict=True):
        np.testing.assert_array_equal(draw(WIDE, [fields] * 4, 50)[0], tokens)


@pytest.mark.slow
def test_the_forms_for_a_gpu_draw_the_same_tokens(monkeypatch):
    settings = [{"top_p": 0.9}, {"top_p": 0.2}, {"top_k": 500, "top_p": 0.7}]
    expected = draw(WIDE, settings, 50)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    run.clear_cache()
    found = draw(WIDE, settings, 50)
    run.clear_cache()
    np.testing.assert_array_equal(found, expected)


def test_the_shortlist_of_a_long_row_breaks_ties_as_a_stable_sort_would():
    scores = -np.random.default_rng(0).integers(0, [[3], [400], [10**6]], (3, 20_000)) / 1.0
    _, ids = jax.jit(filters.shortlist, static_argnums=1)(np.float32(scores), (128, 8))
    np.testing.assert_array_equal(ids, np.argsort(-scores, kind="stable")[:, : filters.SHORTLIST])


def test_every_variant_gives_a_request_the_same_tokens():
    settings = [{"temperature": 0}, {"temperature": 0.8, "min_p": 0.02}]
    plain = draw(LOGITS, settings, 100)
    for variant in Variant.TOP_P, Variant.PENALTIES:
        np.testing.assert_array_equal(draw(LOGITS, settings, 100, variant), plain)
    for filtered in {"top_p": 0.1}, {"top_k": 5, "top_p": 0.8}:
        alone = draw(LOGITS, [settings[0], filtered], 100)
        assert (alone[0] == plain[0]).all()
        assert (draw(LOGITS, [settings[0], filtered], 100, Variant.PENALTIES) == alone).all()


def test_rejection_ends_on_a_flat_row_whose_first_draws_all_fail():
    drawn = draw(np.zeros(8300, np.float32), [{"top_p": 2.5 / 8300}], 300)
    counts = np.bincount(drawn[0])
    assert len(counts) == 3
    assert counts.min() > 70


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize(
    ("fields", "candidates"),
    [
        ({"top_k": 1}, {1}),
        ({"top_p": 1e-300}, {1}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 3}, {1, 3, 5}),
    ],
)
def test_ties_go_to_the_lowest_ids(fields, candidates, batch):
    assert {*draw(TIED, [fields] * batch, 60).ravel()} == candidates


def test_extreme_temperatures_beside_banned_tokens():
    temperatures = [0, 1e-30, 1e-4, 1, 1e300]
    logits = np.where(np.arange(24) % 3, LOGITS, -np.inf).astype(np.float32)
    drawn = draw(logits, [{"temperature": t} for t in temperatures], 200)
    assert (drawn[:3] == logits.argmax()).all()
    assert {*drawn[3]} <= {*drawn[4]} == {*np.flatnonzero(np.isfinite(logits))}


def test_stop_tokens_are_banned_until_the_minimum_length():
    best, second = np.argsort(-LOGITS)[:2].tolist()
    fields = {"temperature": 0, "min_new_tokens": len(OUTPUT) + 2, "stop_token_ids": [best]}
    assert draw(LOGITS, [fields], 4).tolist() == [[second, second, best, best]]


def test_options_that_overflow_a_logit_still_give_its_token():
    fields = {"repetition_penalty": 1e-30, "logit_bias": {3: 9e29}}
    assert draw(LOGITS, [fields | {"temperature": t} for t in (0, 1)]).tolist() == [[3], [3]]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_give_no_token(value):
    logits = np.where(np.arange(24) == 20, value, LOGITS).astype(np.float32)
    assert (draw(logits, [{"temperature": 0}, {"top_p": 0.5}]) == sampler.NO_TOKEN).all()
    banned = draw(np.full(24, -np.inf, np.float32), [{"temperature": 0}, {"top_p": 0.5}])
    assert (banned == sampler.ALL_BANNED).all()


@pytest.mark.parametrize("levels", [3, 10_000], ids=["ties", "distinct"])
def test_the_filters_keep_what_a_stable_sort_would_in_a_long_row(levels):
    rng = np.random.default_rng(0)
    top_k = np.float32([1, 2, 255, 256, 257, 700, 1000, 5000, np.inf, np.inf, 600])[:, None]
    top_p = np.float32([np.inf] * 8 + [0.3, 0.9, 0.8])[:, None]
    scores = (-rng.integers(0, levels, (len(top_k), 1000)) / levels).astype(np.float32)
    scores -= scores.max(axis=1, keepdims=True)
    kept = np.isfinite(jax.jit(filters.filter_scores)(scores, top_k, top_p))
    for row, k, p, found in zip(scores, top_k[:, 0], top_p[:, 0], kept, strict=True):
        order = np.argsort(-row, kind="stable")[: int(min(k, 1000))]
        weights = np.exp(row[order].astype(np.float64))
        expected = order[weights.cumsum() - weights < p * weights.sum()]
        assert np.flatnonzero(found).tolist() == sorted(expected)
