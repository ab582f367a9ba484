"""The rule one token at a time: the standard that the back ends are held to."""

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.recurrence.spec import Filters, RecurrenceSpec, Signals, Values


def stepwise_recurrence(spec: RecurrenceSpec, signals: Signals, filters: Filters) -> Values:
    """Runs one whole sequence in float32, but rounds the convolution's result to its dtype.

    Every back end gets that rounded result. Where Q and K nearly cancel, the rounding alone would
    look like a back end's error.
    """
    precision = jnp.finfo(signals.qkv.dtype)

    def step(state: tuple[Array, Array], token: Signals) -> tuple[tuple[Array, Array], Array]:
        matrix, window = state
        window = jnp.concatenate([window[..., 1:], token.qkv[..., None]], axis=-1)
        qkv = getattr(jax.nn, spec.activation)((window * filters).sum(axis=-1))
        qkv = jax.lax.reduce_precision(qkv, precision.nexp, precision.nmant)
        q, k, v = token._replace(qkv=qkv).split(spec)
        matrix *= jnp.exp(token.log_decay)[..., None, None]
        error = v - (matrix * k[:, None, None]).sum(axis=-1)
        matrix += (token.rate[..., None] * error)[..., None] * k[:, None, None]
        return (matrix, window), (matrix * q[:, None, None]).sum(axis=-1)

    empty = jnp.zeros(spec.matrix_shape, jnp.float32), jnp.zeros(filters.shape, jnp.float32)
    return jax.lax.scan(step, empty, signals)[1].astype(signals.qkv.dtype)
