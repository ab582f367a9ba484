"""The matmul's API: one call for every kind of weight, and its back ends."""

from typing import Any, Protocol

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax_kernels.cards import Card
from cbjax_kernels.cpus import Cpu
from cbjax_kernels.matmuls.low_rank import LowRankSpec, Selected, add_by_masking
from cbjax_kernels.matmuls.spec import MatmulSpec
from cbjax_kernels.matmuls.xla import XlaMatmul
from cbjax_kernels.packed import Packed, Weight
from cbjax_kernels.rows import Load


class MatmulBackend(Protocol):
    """A back end for products with a weight."""

    def obstacle(self, spec: MatmulSpec) -> str | None:
        """Why it cannot serve such a weight, or None if it can."""

    def workspace(self, spec: MatmulSpec, load: Load) -> int:
        """The bytes that it needs beside its inputs and its result."""

    def run(self, x: Array, weight: Packed, dtype: DTypeLike) -> Array:
        """`matmul`, for a packed weight that has no tail."""

    def run_floats(self, x: Array, weight: Array, dtype: DTypeLike) -> Array:
        """`matmul`, for a weight of floats."""


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    dtype: DTypeLike,
    backend: MatmulBackend | None = None,
) -> Float[Array, "tokens *outputs"]:
    """Contracts the last axes of both, with a result in `dtype`. float32 has full precision.

    A packed weight counts as its expansion to the dtype of `x`. XLA does that, unless a `backend`
    is given.
    """
    backend = backend or XlaMatmul()
    if not isinstance(weight, Packed):
        return backend.run_floats(x, weight, dtype)
    y = backend.run(x, Packed(weight.values, weight.scales), dtype)
    if weight.tail is None:
        return y
    return jnp.concatenate([y, backend.run_floats(x, weight.tail.astype(x.dtype), dtype)], axis=-1)


def add_low_rank(
    spec: LowRankSpec,
    y: Float[Array, "tokens *outputs"],
    x: Float[Array, "tokens inputs"],
    a: Float[Array, "rows inputs"],
    b: Float[Array, "rows outputs"],
    selected: Selected,
    backend: MatmulBackend | None = None,
) -> Array:
    """Adds each token's adapter's change to `y`, with the back end's kernel if it has one."""
    return getattr(backend, "add_low_rank", add_by_masking)(spec, y, x, a, b, selected)


def matmul_backend(name: str, device: Any, decode_tokens: int = 0) -> MatmulBackend:
    """The back end called "xla", "llvm" or "mosaic", for a device and decode steps up to a size."""
    if name == "xla":
        return XlaMatmul()
    if name == "llvm":
        from cbjax_kernels.matmuls.llvm import LlvmMatmul  # An engine on a GPU needs no llvmlite.

        return LlvmMatmul(Cpu.host())
    from cbjax_kernels.matmuls.mosaic import MosaicMatmul  # Pallas is slow to import.

    return MosaicMatmul(Card.of(device), decode_tokens)
