"""Rotary position embeddings, and the ways in which checkpoints scale them to longer contexts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cbjax_kernels import rowwise

Parameters = Mapping[str, Any]


class Phases(NamedTuple):
    """The cosines and sines that rotate a step's queries and keys, and any factor for queries."""

    cos: Float[Array, "tokens half_head"]
    sin: Float[Array, "tokens half_head"]
    query_scale: Float[Array, "tokens"] | None = None

    def rotate(self, x: Float[Array, "tokens *heads head_dim"]) -> Array:
        """Applies the rotary embedding. Any dimensions past the rotated ones stay as they are."""
        size = 2 * self.cos.shape[1]
        if size < x.shape[-1]:
            return jnp.concatenate([self.rotate(x[..., :size]), x[..., size:]], axis=-1)
        cos = jnp.expand_dims(self.cos, range(1, x.ndim))
        sin = jnp.expand_dims(self.sin, range(1, x.ndim))
        # A flip replaces the usual concatenation of halves, which a CPU does not vectorize.
        halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
        crossed = jnp.flip(halves, -2) * sin * np.array([[-1], [1]], np.float32)
        turned = rowwise().rounded(halves * cos) + rowwise().rounded(crossed)
        return turned.reshape(x.shape).astype(x.dtype)


class QueryGrowth(NamedTuple):
    """A scale for queries that grows with position: `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """A rotary embedding's frequencies. As constants, they stay float32 in any model."""

    frequencies: tuple[float, ...]
    amplitude: float
    query_growth: QueryGrowth | None = None

    @classmethod
    def from_parameters(cls, rope: Parameters, head_dim: int) -> Self:
        """Reads one layer type's `rope_parameters`, as transformers standardizes them."""
        kind = rope["rope_type"]
        kinds = [*_SCALINGS, "longrope"]
        if kind not in kinds:
            raise ValueError(f"rope_type {kind!r} is not supported; use {', '.join(kinds)}")
        rotated = rope.get("partial_rotary_factor", 1)
        if rotated != 1 and kind != "proportional":
            raise ValueError(f"a partial_rotary_factor is not supported with rope_type {kind!r}")
        # Rounded where transformers rounds: far positions magnify a frequency's last bit.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        frequencies = 1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
        rotated_pairs = int(rotated * head_dim // 2)
        frequencies[rotated_pairs:] = 0
        if kind == "longrope":
            slowed = frequencies / np.array(rope["short_factor"], np.float32)
            return cls(tuple(slowed.tolist()), _longrope_amplitude(rope))
        kept = _SCALINGS[kind](rope, frequencies)
        scaled = frequencies * kept + frequencies / rope.get("factor", 1) * (1 - kept)
        amplitude = _yarn_amplitude(rope) if kind == "yarn" else 1.0
        return cls(tuple(scaled.tolist()), amplitude)

    def phases(self, positions: Int[Array, "tokens *frequencies"]) -> Phases:
        """Computes the cosines and sines for a step's positions, which may differ by frequency."""

        def at(position: Array) -> Phases:
            angles = position.astype(jnp.float32) * np.array(self.frequencies, np.float32)
            return Phases(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)

        # Only a loop stops a CPU from computing the phases again for every head of every layer.
        looped = functools.partial(jax.lax.map, at)
        phases = jax.lax.platform_dependent(positions, cpu=looped, default=jax.vmap(at))
        if self.query_growth is None:
            return phases
        rate, period = self.query_growth
        return phases._replace(query_scale=1 + rate * jnp.log1p(positions.clip(0) // period))


def _llama3(rope: Parameters, frequencies: np.ndarray) -> np.ndarray:
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    return np.clip((turns - low) / (high - low), 0, 1)


def _yarn(rope: Parameters, frequencies: np.ndarray) -> np.ndarray:
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        wavelengths = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(wavelengths, rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    ramp_width = (last - first) or 1e-3
    ramp = (np.arange(pairs, dtype=np.float32) - first) / ramp_width
    return 1 - np.clip(ramp, 0, 1)


def _yarn_amplitude(rope: Parameters) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def _longrope_amplitude(rope: Parameters) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    return math.sqrt(1 + math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"]))


# Each gives the share of every frequency that is kept; the rest is slowed by `factor`.
_SCALINGS: dict[str, Callable[[Parameters, np.ndarray], np.ndarray]] = {
    "default": lambda rope, frequencies: np.ones_like(frequencies),
    "linear": lambda rope, frequencies: np.zeros_like(frequencies),
    "proportional": lambda rope, frequencies: np.zeros_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}
