"""The training pass's attention and its gradient, against dense attention over each segment."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import AttentionSpec, blockwise_attention, dense_attention
from cbjax_kernels.attention import blockwise

pytestmark = pytest.mark.newest_jax

SEGMENTS = [[43], [9, 1, 33]]


@pytest.mark.parametrize(
    ("options", "has_sinks"), [({}, False), ({"window": 11, "soft_cap": 1.5}, True)], ids=str
)
def test_results_and_gradients(options, has_sinks):
    spec, random = AttentionSpec(2, 3, 8, 0.4, **options), np.random.default_rng(0)
    shapes = (2, 43, 2, 3, 8), (2, 43, 2, 8), (2, 43, 2, 8), (2, 3), (2, 43, 2, 3, 8)
    q, k, v, sinks, weights = (random.standard_normal(x, np.float32) for x in shapes)
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in SEGMENTS])

    def dense(q, k, v, sinks):
        results = [
            dense_attention(spec, *(x[row, start:end] for x in (q, k, v)), sinks)
            for row, lengths in enumerate(SEGMENTS)
            for start, end in itertools.pairwise(np.cumsum([0, *lengths]))
        ]
        return jnp.concatenate(results).reshape(q.shape)

    def in_blocks(q, k, v, sinks):
        with mock.patch("cbjax_kernels.attention.blockwise.SMALLEST_BLOCK", 8):
            return blockwise_attention(spec, q, k, v, positions, sinks)

    def with_gradients(attend):
        results, pull_back = jax.vjp(attend, q, k, v, sinks if has_sinks else None)
        return jax.tree.leaves((results, pull_back(weights)))

    found, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (in_blocks, dense))
    assert len(found) == 4 + has_sinks
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("window", [None, 3, 14])
def test_only_the_blocks_that_some_token_sees_are_computed(window):
    """A prompt of 19 with three outputs, and then a sequence of 9."""
    spans = [(0, 19), (19, 32), (19, 36), (19, 25), (0, 9)]
    positions = np.concatenate([np.arange(*span) for span in spans])
    seen_until = np.repeat([55, 32, 49, 55, 64], [19, 13, 17, 6, 9])
    query, key = np.indices((64, 64))
    visible = (key <= query) & (query < seen_until[key])
    visible &= positions[query] - positions[key] < (window or 64)
    expected = np.argwhere(visible.reshape(8, 8, 8, 8).any(axis=(1, 3))).tolist()
    computed = []
    scores = blockwise._scores

    def noting(spec, products, mask, i, j):
        jax.debug.callback(lambda *block: computed.append([*map(int, block)]), i, j)
        return scores(spec, products, mask, i, j)

    spec = AttentionSpec(1, 1, 4, 1.0, window=window)
    k = np.random.default_rng(0).standard_normal((1, 64, 1, 4), np.float32)
    with mock.patch.multiple(blockwise, SMALLEST_BLOCK=8, _scores=noting):
        attend = jax.jit(functools.partial(blockwise_attention, spec))
        heads = attend(k[:, :, :, None], k, k, positions[None], seen_until=seen_until[None])
    keys = k[0, :, 0]
    weights = jax.nn.softmax(keys @ keys.T, where=visible)
    np.testing.assert_allclose(heads[0, :, 0, 0], weights @ keys, atol=2e-5)
    jax.effects_barrier()
    assert sorted(computed) == expected
