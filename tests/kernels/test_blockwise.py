"""The training pass's attention and its gradient, against dense attention over each segment."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import AttentionSpec, blockwise_attention, dense_attention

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

    def blockwise(q, k, v, sinks):
        with mock.patch("cbjax_kernels.attention.blockwise.SMALLEST_BLOCK", 8):
            return blockwise_attention(spec, q, k, v, positions, sinks)

    def with_gradients(attend):
        results, pull_back = jax.vjp(attend, q, k, v, sinks if has_sinks else None)
        return jax.tree.leaves((results, pull_back(weights)))

    found, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (blockwise, dense))
    assert len(found) == 4 + has_sinks
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
