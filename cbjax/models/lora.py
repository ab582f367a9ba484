"""A low-rank adapter on a linear map. `checkpoints/adapters.py` adds and merges them."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax_kernels import LowRank, matmul
from cbjax_kernels.indexing import take

Matrix = TypeVar("Matrix", Array, np.ndarray)
Parts = tuple[tuple[range, ...], ...]


class Adapter(nnx.Module):
    """The adapter of one of Hugging Face's projections, which adds `scale * b @ a` to its weight.

    On routed experts, `a` and `b` have a first axis for the experts.

    Attributes:
        parts: Where the rows of `b` lie in the outputs of a `Linear`, which may fuse several
            projections. Each part has a range along each of the leading output axes.
        product: The matmul, which an engine may replace.
    """

    product: Callable[[Array, Array, DTypeLike], Array] = staticmethod(matmul)

    def __init__(
        self,
        a: Float[Array, "*experts rank inputs"],
        b: Float[Array, "*experts outputs rank"],
        alpha: float,
        parts: Parts,
    ) -> None:
        self.a = nnx.LoRAParam(a, split_axes=())
        # As metadata, the alpha goes wherever the adapter's state does.
        self.b = nnx.LoRAParam(b, split_axes=(), alpha=alpha)
        self.parts = parts

    @property
    def alpha(self) -> float:
        return self.b.alpha

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def add_to(self, y: Float[Array, "tokens *outputs"], x: Float[Array, "tokens inputs"]) -> Array:
        """Adds the adapter's output for `x` to the linear map's output `y`."""
        a = self.a[...].astype(x.dtype)
        b = self.b[...].astype(x.dtype)
        # On a GPU, XLA would merge two products of `x`, and for that copy both weights into one.
        low_rank = self.product(jax.lax.optimization_barrier(x), a, x.dtype)
        change = self.product(low_rank, b, y.dtype) * self.scale
        for ranges, piece in pieces(self.parts, change, y.shape[1:]):
            axes = zip(ranges, y.shape[1:], strict=True)
            margins = [(span.start, size - span.stop) for span, size in axes]
            y += jnp.pad(piece, [(0, 0), *margins])
        return y

    def add_to_rows(self, rows: Float[Array, "tokens inputs"], ids: Array) -> Array:
        """Adds nothing: a tied head's adapter leaves the embedding as it is."""
        return rows

    def for_experts(self, x: Float[Array, "tokens hidden"], outputs: tuple[int, ...]) -> LowRank:
        """Returns the change to experts whose weight has these axes ahead of its inputs."""
        a = self.a[...].astype(x.dtype)
        b = self.b[...].astype(x.dtype).reshape(*outputs, self.rank)
        return LowRank(a, b, jnp.full((len(x), self.rank), self.scale, jnp.float32))


class TableAdapter(Adapter):
    """The adapter of an embedding table. It leaves a head that is tied to the table as it is."""

    def add_to(self, y: Array, x: Array) -> Array:
        return y

    def add_to_rows(self, rows: Float[Array, "tokens inputs"], ids: Array) -> Array:
        low_rank = take(self.b[...], ids).astype(rows.dtype)
        return rows + matmul(low_rank, self.a[...].T.astype(rows.dtype), rows.dtype) * self.scale


def pieces(
    parts: Parts, change: Matrix, outputs: tuple[int, ...]
) -> Iterator[tuple[list[range], Matrix]]:
    """Cuts the second axis of `change` into the parts, each with its range on every axis."""
    for part in parts:
        ranges = list(part)
        ranges += [range(size) for size in outputs[len(part) :]]  # The other axes are whole.
        shape = [len(span) for span in ranges]
        columns = math.prod(shape)
        yield ranges, change[:, :columns].reshape(len(change), *shape)
        change = change[:, columns:]
