"""Makes a weight on its devices from the tensors that it fuses, packed or not as it has to be.

`like` is always the weight's shapes, with their shardings.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from cbjax.checkpoints.sources import StoredTensor, fuse_on_host
from cbjax.parallel.meshes import put, replicated
from cbjax.parallel.splits import weight_shapes
from cbjax_kernels import Packed, Packing, Weight
from cbjax_kernels.packed import MXFP4, expand, packing_of, quantize

EXACT = {"fp8": jnp.float32, "mxfp4": jnp.bfloat16}  # What holds each format's numbers.


def assemble(
    sources: Sequence[StoredTensor], tensors: Sequence[Any], like: Any, old: Weight | None = None
) -> Weight:
    """Takes a tensor for each source. Rows that they do not fill keep their values in `old`."""
    tensors = [_packed_by_row(source, x) for source, x in zip(sources, tensors, strict=True)]
    if list(sources) == [StoredTensor("", like.shape)]:
        return place(tensors[0], like)
    packing, *others = {packing_of(x) for x in tensors}
    has_tail = isinstance(like, Packed) and like.tail is not None
    if old is None and not others and not (packing and has_tail):
        # Converting the whole weight at once takes one program, and each device only its shard.
        dtype = tensors[0].dtype if isinstance(like, Packed) and not packing else None
        return place(_fuse(sources, tensors, _shapes_as(like, packing, dtype)), like)
    tensors = [_on_all_devices(x, like) for x in tensors]
    if not isinstance(like, Packed):
        return _fuse(sources, [_repack(x, None, like.dtype) for x in tensors], like, old)
    return _pack_and_fuse(sources, tensors, like, old)


def place(weight: Any, like: Any) -> Weight:
    """Puts a whole weight on its devices. An array that needs no change is shared, not copied."""
    if packing_of(weight) != packing_of(like):
        dtype = None if isinstance(weight, Packed) else weight.dtype
        own = place(weight, _shapes_as(like, packing_of(weight), dtype))
        weight = _repack(own, packing_of(like), _float_dtype(like))
    return jax.tree.map(lambda x, to: put(snapshot(x, to.dtype), to.sharding), weight, like)


def snapshot(array: Any, dtype: Any) -> Any:
    """In `dtype`, and safe from later writes to `array`."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    return np.array(array, dtype)


def row_packing(source: StoredTensor, packing: Packing | None) -> Packing | None:
    """A stored tensor's packing, if its groups lie along the weight's inputs.

    Of a tensor that is stored transposed, that holds only for MXFP4.
    """
    return packing if not source.axes or packing == MXFP4 else None


def is_in_tail(source: StoredTensor, body_rows: int) -> bool:
    """Whether it fills rows past those that are packed, on a weight's second axis."""
    return len(source.parts[0]) == 2 and source.parts[0][1].start >= body_rows


def _packed_by_row(source: StoredTensor, tensor: Any) -> Any:
    if isinstance(tensor, Packed) and not row_packing(source, tensor.packing):
        return _repack(tensor, None, jnp.float32)
    return tensor


def _on_all_devices(tensor: Any, like: Any) -> Any:
    """One that is on devices goes to all of the weight's, whatever mesh it came on."""
    sharding = replicated(jax.tree.leaves(like)[0].sharding)
    return jax.tree.map(lambda x: put(x, sharding) if isinstance(x, jax.Array) else x, tensor)


def _pack_and_fuse(
    sources: Sequence[StoredTensor], tensors: Sequence[Any], like: Packed, old: Any
) -> Packed:
    """Packs each tensor by itself, which comes to the same, as each row has its own scales."""
    rows, packing = like.values.shape[-2], like.packing._replace(tail=0)
    body, tail = [], []
    for source, x in zip(sources, tensors, strict=True):
        if like.tail is not None and is_in_tail(source, rows):
            ((heads, own),) = source.parts
            parts = ((heads, range(own.start - rows, own.stop - rows)),)
            tail.append((dataclasses.replace(source, parts=parts), _repack(x, None, jnp.float32)))
        else:
            body.append((source, _repack(x, packing, jnp.float32)))

    def fuse(pairs: list[Any], like: Any, old: Any) -> Any:
        return _fuse([x for x, _ in pairs], [x for _, x in pairs], like, old) if pairs else old

    packed = fuse(body, Packed(like.values, like.scales), old and Packed(old.values, old.scales))
    return Packed(packed.values, packed.scales, fuse(tail, like.tail, old and old.tail))


def _repack(weight: Any, packing: Packing | None, dtype: DTypeLike) -> Any:
    """`dtype` is that of what ends up as floats. FP8 keeps its values if its groups only divide."""
    own = packing_of(weight)
    if own == packing:
        return weight
    if packing is None:
        return _expand(weight, dtype)
    if own and own.format == packing.format and own.group % packing.group == 0:
        return weight.regrouped(packing.group)
    return quantize(_expand(weight, EXACT[own.format]) if own else weight, packing, dtype)


_expand = jax.jit(expand, static_argnums=1)


def _fuse(
    sources: Sequence[StoredTensor], tensors: Sequence[Any], like: Any, old: Any = None
) -> Any:
    """For tensors that are packed as `like` is."""
    if isinstance(like, Packed):
        if sources[0].axes:  # Only MXFP4 is still packed here. It is gpt-oss's floats, transposed.
            (source,), tensors = sources, jax.tree.map(lambda x: x.swapaxes(1, 2), tensors)
            sources = [dataclasses.replace(source, view=(source.view[0], -1, *source.view[2:]))]
        return Packed(
            _fuse(sources, [x.values for x in tensors], like.values, old and old.values),
            _fuse(sources, [x.scales for x in tensors], like.scales, old and old.scales),
        )
    if old is None and not any(isinstance(x, jax.Array) for x in tensors):
        # A device then needs room only for its shard of a layer's experts.
        return put(fuse_on_host(sources, iter(tensors), like), like.sharding)
    placed = [put(snapshot(x, like.dtype), replicated(like.sharding)) for x in tensors]
    return _fuse_on_device(old, placed, like, tuple(sources))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _fuse_on_device(
    old: jax.Array | None, tensors: list[jax.Array], like: Any, sources: tuple[StoredTensor, ...]
) -> Any:
    weight = jnp.zeros(like.shape, like.dtype) if old is None else old.astype(like.dtype)
    for source, tensor in zip(sources, tensors, strict=True):
        for index, piece in source.pieces(tensor, like.shape):
            weight = weight.at[index].set(piece)
    return jax.lax.with_sharding_constraint(weight, like.sharding)


def _shapes_as(like: Any, packing: Packing | None, dtype: DTypeLike | None) -> Any:
    """Those of the same weight on the same devices, with another packing, and perhaps dtype."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or _float_dtype(like))
    return weight_shapes(like.shape, packing, dtype, jax.tree.leaves(like)[0].sharding)


def _float_dtype(like: Any) -> Any:
    floats = like.tail if isinstance(like, Packed) else like
    return jnp.float32 if floats is None else floats.dtype
