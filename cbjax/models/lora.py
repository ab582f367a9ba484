"""A low-rank adapter on a linear map. `checkpoints/adapters.py` adds and merges them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cbjax_kernels import matmul


class Adapter(nnx.Module):
    """The adapter of one of Hugging Face's projections, which adds `scale * b @ a` to its weight.

    A `Linear` may fuse several projections. `parts` says where the rows of `b` lie in its outputs:
    each has a range along each of their first axes.
    An engine may replace `product`, as for a `Linear`.
    """

    product: Callable[[Array, Array, DTypeLike], Array] = staticmethod(matmul)

    def __init__(
        self,
        a: Float[Array, "rank inputs"],
        b: Float[Array, "outputs rank"],
        alpha: float,
        parts: tuple[tuple[range, ...], ...],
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
        return self.a.shape[0]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def add_to(self, y: Float[Array, "tokens *outputs"], x: Float[Array, "tokens inputs"]) -> Array:
        a, b = (weight[...].astype(x.dtype) for weight in (self.a, self.b))
        change = self.product(self.product(x, a, x.dtype), b, y.dtype) * self.scale
        for ranges, piece in self.pieces(change, y.shape[1:]):
            margins = [(r.start, n - r.stop) for r, n in zip(ranges, y.shape[1:], strict=True)]
            y += jnp.pad(piece, [(0, 0), *margins])
        return y

    def pieces(self, change: Any, outputs: tuple[int, ...]) -> Iterator[tuple[list[range], Any]]:
        """Cuts the second axis of `change` into the parts, each with its range on every axis."""
        for part in self.parts:
            ranges = [*part, *map(range, outputs[len(part) :])]
            shape = [len(x) for x in ranges]
            yield ranges, change[:, : math.prod(shape)].reshape(len(change), *shape)
            change = change[:, math.prod(shape) :]
