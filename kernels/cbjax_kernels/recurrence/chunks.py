"""The rule for a chunk of tokens at once, as matmuls.

A token's update depends on those before it, which makes a triangular system. Solving it needs no
state, so only `Chunk.apply` has to run in order.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from cbjax_kernels.recurrence.convolution import convolve
from cbjax_kernels.recurrence.spec import Filters, RecurrenceSpec, Signals, Values

TRAINING_CHUNK = 64
FORGETS_ALL = -1e4  # As a `log_decay`.


class Chunk(NamedTuple):
    """The terms of the gated delta rule for a run of tokens.

    A token with a `rate` and a `log_decay` of zero changes nothing, and so can be padding.

    Attributes:
        kept, lasting: How much of the matrix is left at a token, and of its update at the end.
        solution: From the tokens' errors against the first matrix to their updates.
        scores: How much a token reads of each one's update.
    """

    q: Float[Array, "key_heads size key_dim"]
    k: Float[Array, "key_heads size key_dim"]
    v: Float[Array, "key_heads group size value_dim"]
    kept: Float[Array, "key_heads group size 1"]
    lasting: Float[Array, "key_heads group size 1"]
    solution: Float[Array, "key_heads group size size"]
    scores: Float[Array, "key_heads group size size"]

    @classmethod
    def of(cls, spec: RecurrenceSpec, signals: Signals) -> Self:
        product = _product(signals.qkv.dtype)
        q, k, v = (jnp.moveaxis(x, 0, -2) for x in signals.split(spec))
        log_decay, rate = (jnp.moveaxis(x, 0, -1)[..., None] for x in signals[1:])
        causal = np.tri(len(signals.qkv), dtype=bool)
        # Summed for each pair. A difference of running sums would lose the small ones' digits.
        between = jnp.cumsum(jnp.where(causal.T, 0, log_decay), axis=2)
        decay = jnp.where(causal, jnp.exp(between), 0)
        overlap = rate * decay * product("htd,hsd->hts", k, k)[:, None]
        return cls(
            q=q,
            k=k,
            v=v,
            kept=decay[..., :1] * jnp.exp(log_decay[:, :, :1]),
            lasting=decay[:, :, -1, :, None],
            solution=_unit_lower_inverse(overlap, product) * rate.swapaxes(2, 3),
            scores=decay * product("htd,hsd->hts", q, k)[:, None],
        )

    def apply(self, matrix: Array, dtype: DTypeLike) -> tuple[Array, Values]:
        """The matrix after the chunk, and the tokens' results."""
        product = _product(dtype)
        recalled, read = (
            self.kept * product("htd,hgvd->hgtv", x, matrix) for x in (self.k, self.q)
        )
        updates = product("hgts,hgsv->hgtv", self.solution, self.v - recalled)
        results = read + product("hgts,hgsv->hgtv", self.scores, updates)
        learned = product("hgtv,htd->hgvd", self.lasting * updates, self.k)
        return self.kept[:, :, -1:] * matrix + learned, jnp.moveaxis(results, 2, 0).astype(dtype)


def dense_recurrence(
    spec: RecurrenceSpec, signals: Signals, filters: Filters, positions: Array | None = None
) -> Values:
    """Over one whole sequence, or over several, each of which starts at a position of 0.

    Its gradient keeps a matrix for each chunk, not for each token.
    """
    length, dtype = len(signals.qkv), signals.qkv.dtype
    size = min(TRAINING_CHUNK, length)

    def in_chunks(x: Array) -> Array:
        return jnp.pad(x, ((0, -length % size), (0, 0), (0, 0))).reshape(-1, size, *x.shape[1:])

    @jax.checkpoint
    def advance(matrix: Array, chunk: Signals) -> tuple[Array, Values]:
        return Chunk.of(spec, chunk).apply(matrix, dtype)

    lagged = [jnp.pad(signals.qkv, ((n, 0), (0, 0), (0, 0)))[:length] for n in range(spec.taps)]
    if positions is not None:
        at = positions[:, None, None]
        lagged = [jnp.where(at >= n, x, 0) for n, x in enumerate(lagged)]
        signals = signals._replace(log_decay=jnp.where(at == 0, FORGETS_ALL, signals.log_decay))
    convolved = signals._replace(qkv=convolve(spec, filters, lagged).astype(dtype))
    empty = jnp.zeros(spec.matrix_shape, jnp.float32)
    _, results = jax.lax.scan(advance, empty, jax.tree.map(in_chunks, convolved))
    return results.reshape(-1, *results.shape[2:])[:length]


def _product(dtype: DTypeLike) -> Callable[..., Array]:
    return functools.partial(jnp.einsum, precision="highest" if dtype == jnp.float32 else None)


def _unit_lower_inverse(x: Array, product: Callable[..., Array]) -> Array:
    """Of the identity plus what `x` has below its diagonal, by blocks that double in size."""
    size = x.shape[-1]
    row, column = np.indices((size, size))

    def corners(block: int) -> Array:
        return jnp.where((row // block % 2 == 1) & (column // block == row // block - 1), x, 0)

    inverse = jnp.eye(size, dtype=jnp.float32) - corners(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= product("...ab,...bc,...cd->...ad", inverse, corners(1 << level), inverse)
    return inverse
