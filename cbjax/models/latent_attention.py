"""Multi-head latent attention (MLA), which keeps one short vector for a token and all its heads.

In the textbook form, `kv_b_proj` expands each token's latent to a key and a value for every head.
Here its key half is applied to the queries instead, and its value half to attention's result. What
is left is attention with one KV head, whose key is the latent and the rotated key side by side, and
whose value is the latent.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax.models.attention import KV
from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.layers import WHOLE, Hidden, Linear, RMSNorm
from cbjax.models.rotary import Phases
from cbjax_kernels import AttentionSpec, Heads
from cbjax_kernels.packed import expand

LATENT_NORM_EPS = 1e-6  # The two norms ignore the config's `rms_norm_eps`.

ByHead = Float[Array, "tokens heads width"]


class LatentAttention(nnx.Module):
    """The projections around latent attention.

    Nothing that derives from `kv_b_proj` is kept between calls, so new weights, adapters and FP8
    scales always take effect.
    """

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        spec = layer.attention
        shape = config.latent_heads
        assert isinstance(spec, AttentionSpec)
        assert shape is not None
        hidden = config.hidden_size
        heads = spec.group
        latent = spec.value_dim
        bias = config.qkv_bias
        self.shape = shape

        queries = heads, shape.key_dim + spec.head_dim - latent
        if shape.query_rank is None:
            self.q_proj = Linear((*queries, hidden), ("heads",), dtype, rngs)
        else:
            self.q_a_proj = Linear((shape.query_rank, hidden), WHOLE, dtype, rngs, bias)
            self.q_a_layernorm = _latent_norm(config, shape.query_rank, dtype)
            self.q_b_proj = Linear((*queries, shape.query_rank), ("heads",), dtype, rngs)
        self.kv_a_proj_with_mqa = Linear((spec.head_dim, hidden), WHOLE, dtype, rngs, bias)
        self.kv_a_layernorm = _latent_norm(config, latent, dtype)
        expanded = heads, shape.key_dim + shape.value_dim
        self.kv_b_proj = Linear((*expanded, latent), ("heads",), dtype, rngs)
        self.o_proj = Linear(
            (hidden, heads * shape.value_dim), (None, "heads"), dtype, rngs, config.output_bias
        )

    def __call__(
        self, x: Hidden, phases: Phases | None, reused: KV | None, attend: Callable[..., Heads]
    ) -> tuple[Hidden, None]:
        """Returns the result, and None for the K and V that another layer could reuse."""
        assert phases is not None
        latent_size = self.kv_b_proj.weight.shape[-1]
        q_plain, q_rotary = jnp.split(self._queries(x), [self.shape.key_dim], axis=-1)
        q = jnp.concatenate([self._absorb_keys(q_plain), self._rotate(q_rotary, phases)], axis=-1)

        latent, k_rotary = jnp.split(self.kv_a_proj_with_mqa(x), [latent_size], axis=-1)
        k = jnp.concatenate([self.kv_a_layernorm(latent), self._rotate(k_rotary, phases)], axis=-1)
        k = k[:, None]

        attended = attend(q[:, None], k, k)[:, 0, :, :latent_size]
        return self.o_proj(self._expand_values(attended).reshape(len(x), -1)), None

    def _queries(self, x: Hidden) -> ByHead:
        if self.shape.query_rank is None:
            return self.q_proj(x)
        return self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))

    def _rotate(self, x: Array, phases: Phases) -> Array:
        """Rotates Q or K. Both are reordered alike, which leaves their product as it is."""
        if self.shape.interleaved:
            x = x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)
        return phases.rotate(x)

    def _absorb_keys(self, q: ByHead) -> ByHead:
        """Returns queries whose product with a latent is that of `q` with the latent's keys."""
        keys = slice(0, self.shape.key_dim)
        heads_first = q.swapaxes(0, 1)  # A CPU multiplies this order faster.
        absorbed = _product("htd,hdl->htl", heads_first, self._weight(q.dtype)[:, keys])
        for a, b, gains in self.kv_b_proj.changes(q):
            low_rank = _product("htd,hdr->htr", heads_first, b[:, keys]) * gains
            absorbed += _product("htr,rl->htl", low_rank.astype(q.dtype), a)
        return absorbed.astype(q.dtype).swapaxes(0, 1)

    def _expand_values(self, latents: ByHead) -> ByHead:
        """Turns each head's weighted sum of latents into the same sum of its values."""
        dtype = latents.dtype
        values = slice(self.shape.key_dim, None)
        heads_first = latents.swapaxes(0, 1)
        expanded = _product("htl,hdl->htd", heads_first, self._weight(dtype)[:, values])
        for a, b, gains in self.kv_b_proj.changes(latents):
            low_rank = _product("htl,rl->htr", heads_first, a) * gains
            expanded += _product("htr,hdr->htd", low_rank.astype(dtype), b[:, values])
        return expanded.astype(dtype).swapaxes(0, 1)

    def _weight(self, dtype: DTypeLike) -> Float[Array, "heads key_and_value latent"]:
        return expand(self.kv_b_proj.matrix, dtype)


def _latent_norm(config: DecoderConfig, size: int, dtype: DTypeLike) -> RMSNorm:
    norm = RMSNorm(config, size, dtype)
    norm.eps = LATENT_NORM_EPS
    return norm


def _product(subscripts: str, x: Array, y: Array) -> Array:
    """An einsum that sums in float32. On a CPU, XLA has no such product of 16-bit floats."""

    def widened(x: Array, y: Array) -> Array:
        wide = x.astype(jnp.float32), y.astype(jnp.float32)
        return jnp.einsum(subscripts, *wide, precision="highest")

    if x.dtype == jnp.float32:
        return widened(x, y)
    narrow = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
    return jax.lax.platform_dependent(x, y, cpu=widened, default=narrow)
