"""Reductions along the last axis in XLA, which also define what any other back end computes."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class XlaRowwise:
    """Every input is float32, and every reduction keeps its axis, with a size of 1."""

    def normalize(self, x: Array, eps: float, gain: Array | None = None) -> Array:
        """Divides by the root mean square, and multiplies by the gain."""
        y = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
        return y if gain is None else y * gain

    def total(self, x: Array) -> Array:
        return x.sum(axis=-1, keepdims=True)

    def total_exp(self, x: Array, top: Array) -> Array:
        """The sum of `exp(x - top)`, where `top` is the maximum."""
        return self.total(jnp.exp(x - top))

    def top(self, x: Array) -> tuple[Array, Array]:
        """The maximum, and the first place that has it. With NaN it is NaN, at any place."""
        return x.max(axis=-1, keepdims=True), x.argmax(axis=-1, keepdims=True)

    def softmax(self, x: Array) -> Array:
        return jax.nn.softmax(x)

    def logsumexp(self, x: Array) -> Array:
        return jax.nn.logsumexp(x, axis=-1, keepdims=True)

    def rounded(self, product: Array) -> Array:
        """Marks a product that is added to another, of which a compiler could fuse either."""
        return product
