"""`update_weights` from a PEFT folder: the engine becomes that adapter on that adapter's base.

An update cannot change the programs. So an adapter goes into the one that the engine's model has
on the same projection, and where the model has none, it is merged into the weight.
"""

import functools
from collections.abc import Callable

import numpy as np

from cbjax.checkpoints.adapters import (
    HEAD,
    Factors,
    Projection,
    places_of,
    projections,
    weight_change,
)
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.packed_tensors import read_floats
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import Header, Overlay, Tensors
from cbjax.models.decoder import Decoder
from cbjax_kernels import Packed

REMEDY = "build the engine from a model with such an adapter, or use add_adapter"


def adapter_arrays(model: Decoder, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Returns new values for all the model's adapters. One that the checkpoint lacks is zero."""
    places_of(model, checkpoint.adapters)
    given = {(x.path, x.key): x for x in checkpoint.adapters}
    arrays: dict[str, np.ndarray] = {}
    for projection in projections(model):
        adapter = projection.adapter
        if adapter is None:
            continue
        a = np.zeros(adapter.a.shape, np.float32)
        b = np.zeros(adapter.b.shape, np.float32)
        if new := given.get((projection.path, projection.key)):
            if new.rank > adapter.rank:
                raise ValueError(
                    f"{new.name} has rank {new.rank}, and the engine's has {adapter.rank}; {REMEDY}"
                )
            a[..., : new.rank, :] = new.a
            b[..., : new.rank] = new.b * (new.scale / adapter.scale)
        is_tied_head = projection.path == HEAD and model.config.tied_head
        name = f"{'embed_tokens' if is_tied_head else projection.path}.lora.{projection.key}"
        arrays |= {f"{name}.a": a, f"{name}.b": b}
    return arrays


def merged_tensors(model: Decoder, checkpoint: Checkpoint) -> Tensors:
    """Returns the base's tensors, with those adapters merged for which the model has no place."""
    names = Names.find(model.config, checkpoint.packed().headers)
    available = {(x.path, x.key): x for x in projections(model)}
    to_merge: dict[str, list[Factors]] = {}
    for projection, factors in zip(
        places_of(model, checkpoint.adapters), checkpoint.adapters, strict=True
    ):
        if projection.adapter is None:
            _check_can_merge(model, projection)
            to_merge.setdefault(factors.path, []).append(factors)

    @functools.lru_cache(1)  # A weight's tensors are read one after the other.
    def change_of(path: str) -> np.ndarray:
        adapted = [(available[path, x.key], x) for x in to_merge[path]]
        shape = adapted[0][0].linear.weight.shape
        changes = (weight_change(shape, where.parts, x.a, x.scale * x.b) for where, x in adapted)
        return functools.reduce(np.add, changes)

    def merged(path: str, source: StoredTensor) -> np.ndarray:
        base = next(read_floats(checkpoint.packed(), [source.name]))
        return np.asarray(base, np.float32) + source.taken_from(change_of(path))

    readers: dict[str, tuple[Header, Callable[[], np.ndarray]]] = {}
    for path, (first, *_) in to_merge.items():
        shape = available[path, first.key].linear.weight.shape
        for source in names.sources(f"{path}.weight", shape):
            header = Header(source.shape, "float32", 4 * int(np.prod(source.shape)))
            readers[source.name] = header, functools.partial(merged, path, source)
    return Overlay(checkpoint.tensors, readers)


def check_keeps_base(model: Decoder, checkpoint: Checkpoint) -> None:
    """Refuses an adapter that would end up in the weights, and so under all named adapters."""
    merged = [x.name for x in places_of(model, checkpoint.adapters) if x.adapter is None]
    if changed := [*checkpoint.replaced, *merged]:
        raise ValueError(
            f"this adapter would change {changed[0]}, which named adapters share; {REMEDY}"
        )


def _check_can_merge(model: Decoder, projection: Projection) -> None:
    weight = projection.linear.matrix
    if projection.linear is model.embed_tokens and model.config.tied_head:
        cause = "its embedding and head are tied"
    elif isinstance(weight, Packed) or weight.dtype != np.float32:
        cause = "a weight that is not float32 would round most of an adapter away"
    else:
        return
    raise ValueError(
        f"the engine's model has no adapter on {projection.name}, and cannot merge one, "
        f"since {cause}; {REMEDY}"
    )
