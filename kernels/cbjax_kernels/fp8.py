"""Conversions to and from 8-bit floats, which are always `float8_e4m3fn`."""

import jax.numpy as jnp
from jax import Array, lax

FP8 = jnp.dtype("float8_e4m3fn")
LARGEST = 448.0


def to_fp8(x: Array) -> Array:
    """Rounds to the nearest. Values past the range saturate, where a cast would give NaN."""
    return jnp.clip(x, -LARGEST, LARGEST).astype(FP8)


def from_fp8(x: Array) -> Array:
    """Widens 8-bit floats, or bytes that hold their bits, to float32.

    A cast is slower on a CPU and absent on Ampere, and XLA may drop one together with `to_fp8`'s.
    """
    # Shifts extend the sign, since Mosaic's Lane semantics ignore a bitcast from uint8 to int8.
    high_byte = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int16) << 8
    # The fields move to their places in a float16, whose exponent's bias is greater by 8.
    half = lax.bitcast_convert_type((high_byte >> 1) & ~0x4000, jnp.float16)
    wide = half.astype(jnp.float32) * 2**8
    return jnp.where(jnp.abs(wide) > LARGEST, jnp.nan, wide)
