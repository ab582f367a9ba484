"""Quantized weights as a device holds them: values, and a scale for each group of a row's inputs.

| Format | `values` | `scales` |
| FP8 | `float8_e4m3fn` | float32 |
| MXFP4 | Bytes of two 4-bit floats, the low half first | Bytes of a power of two's exponent + 127 |

Every row has scales of its own, even if a checkpoint has one for a block of rows. So rows can be
fused, reordered and sharded as those of a float weight are.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from cbjax_kernels.fp8 import FP8, LARGEST, from_fp8, to_fp8

SMALLEST_SCALE = 1e-30  # That of a group of zeros.


class Packing(NamedTuple):
    """How a weight is packed.

    Attributes:
        group: The inputs that share a scale.
        tail: How many outputs at the end of the last output axis stay floats.
    """

    format: Literal["fp8", "mxfp4"]
    group: int
    tail: int = 0

    @property
    def per_byte(self) -> int:
        return 2 if self.format == "mxfp4" else 1


MXFP4 = Packing("mxfp4", 32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A packed weight of `[*outputs, inputs]`. Its parts may be arrays or only their shapes."""

    values: Any
    scales: Any
    tail: Any = None

    @classmethod
    def abstract(cls, shape: tuple[int, ...], packing: Packing, dtype: DTypeLike) -> Self:
        """The shapes of its parts. `dtype` is the tail's."""
        *outer, rows, inputs = shape
        values, scales = (FP8, jnp.float32) if packing.format == "fp8" else (jnp.uint8, jnp.uint8)
        return cls(
            jax.ShapeDtypeStruct((*outer, rows - packing.tail, inputs // packing.per_byte), values),
            jax.ShapeDtypeStruct((*outer, rows - packing.tail, inputs // packing.group), scales),
            jax.ShapeDtypeStruct((*outer, packing.tail, inputs), dtype) if packing.tail else None,
        )

    @property
    def packing(self) -> Packing:
        if self.values.dtype == jnp.uint8:
            return MXFP4
        tail = 0 if self.tail is None else self.tail.shape[-2]
        return Packing("fp8", self.values.shape[-1] // self.scales.shape[-1], tail)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight that it stands for."""
        (*outer, rows, columns), packing = self.values.shape, self.packing
        return *outer, rows + packing.tail, columns * packing.per_byte

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def regrouped(self, group: int) -> Self:
        """The same weight with a scale for each `group` inputs, which divides its own group."""
        repeats = self.packing.group // group
        return dataclasses.replace(self, scales=self.scales.repeat(repeats, axis=-1))


Weight = Array | Packed


def is_packed(weight: Any) -> TypeGuard[Packed]:
    return isinstance(weight, Packed)


def packing_of(weight: Any) -> Packing | None:
    return weight.packing if isinstance(weight, Packed) else None


def expand(weight: Weight, dtype: DTypeLike) -> Array:
    """A weight as floats of `dtype`. A packed one has no gradient."""
    if not isinstance(weight, Packed):
        return weight.astype(dtype)
    values, scales, tail = lax.stop_gradient((weight.values, weight.scales, weight.tail))
    if weight.packing == MXFP4:
        numbers = lax.collapse(jnp.stack(from_fp4_pairs(values), axis=-1), -2)
        factors = from_exponents(scales)
    else:
        numbers, factors = from_fp8(values), scales
    # The scales take the values' shape and not the reverse, since a group may span devices.
    each = lax.collapse(factors[..., None] * jnp.ones(weight.packing.group, jnp.float32), -2)
    rows = (numbers * each).astype(dtype)
    return rows if tail is None else jnp.concatenate([rows, tail.astype(dtype)], axis=-2)


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(weight: Array, packing: Packing, dtype: DTypeLike) -> Packed:
    """Packs a weight in FP8, with each group's largest value at the end of the range."""
    assert packing.format == "fp8"
    rows, tail = jnp.split(weight, [weight.shape[-2] - packing.tail], axis=-2)
    by_group = rows.astype(jnp.float32).reshape(*rows.shape[:-1], -1, packing.group)
    scales = jnp.maximum(jnp.abs(by_group).max(axis=-1) / LARGEST, SMALLEST_SCALE)
    values = to_fp8(by_group / scales[..., None]).reshape(rows.shape)
    return Packed(values, scales, tail.astype(dtype) if packing.tail else None)


def from_fp4_pairs(pairs: Array) -> list[Array]:
    """The 4-bit floats in the low and in the high halves of bytes, in float32."""
    wide = pairs.astype(jnp.int16)
    # The fields move to their places in a float16, whose exponent's bias is greater by 14.
    fields = (((wide << shift) >> 3) & ~0x71FF for shift in (12, 8))
    return [lax.bitcast_convert_type(x, jnp.float16).astype(jnp.float32) * 2**14 for x in fields]


def from_exponents(scales: Array) -> Array:
    """MXFP4's scales in float32, whose exponents have the same bias."""
    return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
