"""Requests that outgrow the pool give way, and go on by recomputing or from host memory."""

import numpy as np
import pytest

from tests.helpers import exactly, random_prompts, tokens
from tests.tiny import TIE, VOCAB, Tiny

SHAPE = {"max_position_embeddings": 2**15, "num_attention_heads": 2, "num_key_value_heads": 1}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
MODELS = {"llama": {"num_hidden_layers": 1}, "gemma3_text": WINDOWED}  # One full layer each.
LAYER_BYTES = 2 * 8 * 4


@pytest.fixture(scope="module", params=MODELS)
def tiny(request, tmp_path_factory):
    settings = SHAPE | MODELS[request.param]
    return Tiny(tmp_path_factory.mktemp(request.param), request.param, head_dim=8, **settings)


def restless(logits, token_ids, lengths):
    """Keeps greedy output from falling into a cycle, where no error would tip a choice."""
    return logits + lengths[:, None] * np.arange(1, VOCAB + 1) % 997 / 100


@pytest.mark.parametrize("swapping", [False, True], ids=["recomputing", "swapping"])
def test_three_requests_in_room_for_two_and_a_half(tiny, swapping):
    check_three_requests(tiny, 600, 4, swapping)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "swapping"), [("llama", False), ("gemma3_text", True)], indirect=["tiny"]
)
def test_16384_tokens_each(tiny, swapping):
    check_three_requests(tiny, 16384, 256, swapping)


def check_three_requests(tiny, new, page, swapping):
    options = {
        "page_size": page,
        "token_buckets": (8, 256),
        "kv_cache_bytes": 5 * new // 2 * LAYER_BYTES,
        "host_cache_bytes": swapping * 2**24,
        "async_batching": swapping,
        "logits_processors": [restless],
    }
    with tiny.engine(**options) as engine:
        completions = engine.generate(random_prompts([9, 30, 2]), exactly([new] * 3))
        stats = engine.stats()
    assert 0 < stats.preemptions <= 3
    assert (stats.swaps, stats.pages_in_use) == (swapping * stats.preemptions, 0)
    for completion in completions:
        assert len(completion.token_ids) == new
        lengths = len(completion.prompt_ids) + np.arange(new)
        logits = restless(tiny.output_logits(completion), None, lengths)
        assert (logits.max(axis=1) - logits[np.arange(new), completion.token_ids]).max() < TIE


def test_a_swapped_request_keeps_its_penalties_and_its_draws(llama, engine):
    prompts = random_prompts([3, 6, 2, 5])
    sampling = exactly([45] * 4, seed=3, temperature=0.8, frequency_penalty=0.7)
    with llama.cramped_engine(host_cache_bytes=2**20) as cramped:
        assert tokens(cramped.generate(prompts, sampling)) == tokens(
            engine.generate(prompts, sampling)
        )
        assert cramped.stats().swaps > 0


def test_a_logits_processor_sees_each_requests_own_tokens(llama):
    def repeat_third_last(logits, token_ids, lengths):
        third_last = token_ids[np.arange(len(lengths)), lengths - 3]
        return logits + 1e3 * (np.arange(VOCAB) == third_last[:, None])

    prompts = random_prompts([3, 6, 4, 5])
    with llama.cramped_engine(logits_processors=[repeat_third_last], async_batching=True) as engine:
        assert tokens(engine.generate(prompts, exactly([45] * 4))) == [p[-3:] * 15 for p in prompts]
        assert engine.stats().preemptions > 0
