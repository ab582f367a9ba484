"""Compares a back end's reductions with NumPy's, in float64."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax_kernels.comparison import Case, worst_error
from cbjax_kernels.reductions.xla import XlaRowwise

EPS = 0.1


@dataclasses.dataclass(frozen=True)
class RowwiseCase(Case):
    """A norm over rows of `hidden` numbers, and the maximum and normalizer of `vocab` logits."""

    hidden: int
    vocab: int
    dtype: str = "float32"

    def inputs(self) -> tuple[Any, ...]:
        random = np.random.default_rng(0)
        x = random.standard_normal((3, self.hidden), np.float32)
        gain = random.standard_normal(self.hidden, np.float32)
        normalized = x / np.sqrt(np.square(x, dtype=float).mean(axis=1, keepdims=True) + EPS) * gain
        logits = 4 * random.standard_normal((3, self.vocab), np.float32)
        top = logits.max(axis=1, keepdims=True)
        total = np.exp(logits.astype(float) - top).sum(axis=1, keepdims=True)
        expected = normalized, top, logits.argmax(axis=1, keepdims=True), total
        return x, gain, logits, [array.astype(np.float32) for array in expected]

    def compare(self, backend: XlaRowwise, /, *inputs: Any) -> Array:
        x, gain, logits, expected = inputs
        top, place = backend.top(logits)
        found = backend.normalize(x, EPS, gain), top, place, backend.total_exp(logits, top)
        return jnp.stack([worst_error(*pair) for pair in zip(found, expected, strict=True)]).max()
