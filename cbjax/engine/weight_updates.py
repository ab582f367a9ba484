"""New weights for a live engine: checked, then fused, cast and resharded on its devices."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.mxfp4 import Expanded
from cbjax.checkpoints.names import DRAFT_ROOT, Names
from cbjax.checkpoints.sources import StoredTensor, fuse_on_host
from cbjax.checkpoints.tensors import FLOATS, Header, Tensors, Unwrapped
from cbjax.models.attributes import Attributes, first_difference, static_attributes
from cbjax.models.decoder import Decoder
from cbjax.models.protocol import Module, named_weights
from cbjax.parallel.meshes import put

FORMS = "a model, its parameter pytree, a checkpoint folder, or (tensor name, array) pairs"
HEAD = "lm_head.weight"  # Both a decoder's name for its weight and Hugging Face's.
EMBEDDING = "embed_tokens.weight"
ADAPTERS_WOULD_STAY = (
    "the engine's model has adapters, which would stay on top of all these new weights; "
    "give the adapters too, or after merge_lora build a new engine"
)


class WeightUpdate:
    """New weights that have been checked against an engine's model.

    Args:
        model: The engine's, with shapes and shardings for weights.
        attributes: Its static attributes, as they were when the engine was built.
    """

    def __init__(self, model: Module, attributes: Attributes, source: Any) -> None:
        self._shapes = named_weights(model)
        self._lone_head: str | None = None
        is_stored = isinstance(source, str | os.PathLike)
        adapters = _names_of(nnx.LoRAParam, model) if isinstance(model, Decoder) else set()
        if adapters and is_stored:
            raise ValueError(ADAPTERS_WOULD_STAY)
        checkpoint = Checkpoint.open(source) if is_stored else None
        self._tensors = Expanded(checkpoint.tensors if checkpoint else _in_memory(model, source))
        given = self._tensors.headers.keys()
        if adapters and given >= _names_of(nnx.Param, model) - adapters and not given & adapters:
            raise ValueError(ADAPTERS_WOULD_STAY)
        # The draft layer's tensors, like the head's, have names that may be ours too.
        ours = {name for name in self._shapes if name != HEAD and not name.startswith(DRAFT_ROOT)}
        ours |= self._shapes.keys() if isinstance(source, nnx.State) else set()
        if isinstance(model, Decoder) and not given & ours - {HEAD}:
            wanted, strays = self._by_stored_names(model, is_stored)
        else:
            sown = _names_of(nnx.Intermediate, model, source)
            wanted = {
                n: [StoredTensor(n, x.shape)] for n, x in self._shapes.items() if n not in sown
            }
            strays = sorted(given - wanted.keys() - sown)
        if strays and ".lora." in strays[0]:
            raise ValueError(
                f"the engine's model lacks {strays[0]}; call add_lora before building it"
            )
        if strays:
            raise ValueError(f"the engine's model has no weight for {strays[0]}")

        self._sources: dict[int, list[StoredTensor]] = {}
        self._partial: set[int] = set()
        for index, name in enumerate(self._shapes):
            sources = wanted.get(name, [])
            lacking = [x.name for x in sources if x.name not in given]
            if lacking and (is_stored or isinstance(source, nnx.Module)):
                raise ValueError(f"the new weights lack {lacking[0]}")
            for found in (x for x in sources if x.name in given):
                self._check(found, self._shapes[name].dtype)
                self._sources.setdefault(index, []).append(found)
                self._partial.update([index] if lacking else [])
        if not self._sources:
            raise ValueError("there are no weights in the update; was an iterator used up?")
        if checkpoint:
            _check_config(model, checkpoint)
        elif isinstance(source, nnx.Module):
            _check_attributes(attributes, static_attributes(source))

    @property
    def indices(self) -> list[int]:
        """Those of the model's leaves that it changes."""
        return list(self._sources)

    def check_tie(self, old: Sequence[jax.Array]) -> None:
        """A tied head that comes without its embedding has to equal the one that the engine has."""
        if self._lone_head is None:
            return
        embedding = old[list(self._shapes).index(EMBEDDING)]
        head = _snapshot(next(self._tensors.read([self._lone_head])), embedding.dtype)
        if embedding.is_deleted() or not (put(head, embedding.sharding) == embedding).all():
            raise ValueError(
                f"{self._lone_head} differs from the engine's embedding, but they are tied; "
                "to change both, give the embedding with it or ahead of it"
            )

    def arrays(self, old: Sequence[jax.Array]) -> Iterator[jax.Array]:
        """An array that needs no change is shared, and not copied."""
        shapes = list(self._shapes.values())
        stream = self._tensors.read([x.name for own in self._sources.values() for x in own])
        for index, sources in self._sources.items():
            like, tensors = shapes[index], [next(stream) for _ in sources]
            if sources == [StoredTensor("", like.shape)]:
                yield place(tensors[0], like)
            elif index in self._partial or any(isinstance(x, jax.Array) for x in tensors):
                everywhere = like.sharding.update(spec=jax.P())
                placed = [put(_snapshot(x, like.dtype), everywhere) for x in tensors]
                yield _fused(
                    old[index] if index in self._partial else None, placed, like, tuple(sources)
                )
            else:  # A device then needs room only for its shard of a layer's experts.
                yield put(fuse_on_host(sources, iter(tensors), like), like.sharding)

    def _by_stored_names(
        self, model: Decoder, is_stored: bool
    ) -> tuple[dict[str, list[StoredTensor]], list[str]]:
        """Each weight's tensors, and the names that are none of theirs."""
        given = self._tensors.headers.keys()
        names = Names.find(model.config, given)
        weights = _names_of(nnx.Param, model) - _names_of(nnx.LoRAParam, model)
        wanted = {n: names.sources(n, x.shape) for n, x in self._shapes.items() if n in weights}
        needed = {x.name for sources in wanted.values() for x in sources}
        unused = given - needed
        if names.embedding == names.head and not needed <= given:
            self._lone_head = names.head
        if model.config.tied_head and names.head in unused:
            head, embedding = self._tensors.read([names.head, names.embedding])
            if head.shape != embedding.shape or not (head == embedding).all():
                raise ValueError(f"{names.head} differs from {names.embedding}, but they are tied")
            unused.remove(names.head)
        # What lies outside the decoder is another modality's, or in memory more likely a mistake.
        is_nested = is_stored or "language_model" in names.root
        outside = (
            []
            if is_nested
            else sorted(x for x in unused if not x.startswith((names.root, DRAFT_ROOT)))
        )
        return wanted, names.unexpected(unused) + outside

    def _check(self, source: StoredTensor, dtype: Any) -> None:
        header = self._tensors.headers[source.name]
        if header.shape != source.shape:
            raise ValueError(f"{source.name} has shape {header.shape}, and must be {source.shape}")
        if header.dtype not in (FLOATS if str(dtype) in FLOATS else [str(dtype)]):
            raise ValueError(f"{source.name} is {header.dtype}, and must be like {dtype}")


def _check_config(model: Module, checkpoint: Checkpoint) -> None:
    if isinstance(model, Decoder):
        # The stored tensors decide whether a head is tied, and whether there is a draft layer.
        config = dataclasses.replace(
            checkpoint.config.for_length(model.config.max_positions),
            tied_head=model.config.tied_head,
            draft_layer=model.config.draft_layer,
        )
        _check_attributes(*(static_attributes({"config": x}) for x in (model.config, config)))


def _check_attributes(old: Attributes, new: Attributes) -> None:
    if difference := first_difference(old, new):
        raise ValueError(
            f"the new model's {difference}; only weights can be updated, "
            "so undo that difference, or build a new engine"
        )


def _names_of(kind: type[nnx.Variable], *trees: Any) -> set[str]:
    """The names of the arrays in variables of this kind."""
    modules = (tree for tree in trees if isinstance(tree, nnx.Module | nnx.State))
    return {name for tree in modules for name in named_weights(nnx.state(tree, kind))}


def check_arrays(tree: Any) -> None:
    for name, x in named_weights(tree).items():
        if not isinstance(x, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} must be a JAX or NumPy array, not {type(x).__name__}")
        if isinstance(x, jax.Array) and x.is_deleted():
            raise ValueError(f"{name} has been donated or deleted")


def place(array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    return put(_snapshot(array, like.dtype), like.sharding)


def _snapshot(array: Any, dtype: Any) -> Any:
    """In `dtype`, and safe from later writes to `array`."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    return np.array(array, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _fused(
    old: jax.Array | None, tensors: list[jax.Array], like: Any, sources: tuple[StoredTensor, ...]
) -> Any:
    weight = jnp.zeros(like.shape, like.dtype) if old is None else old
    for source, tensor in zip(sources, tensors, strict=True):
        for index, piece in source.pieces(tensor, like.shape):
            weight = weight.at[index].set(piece)
    return jax.lax.with_sharding_constraint(weight, like.sharding)


def _in_memory(model: Module, source: Any) -> Tensors:
    """A user's own module may have an attribute with the name of one of PyTorch's wrappers."""
    return Unwrapped(_Arrays(source)) if isinstance(model, Decoder) else _Arrays(source)


class _Arrays(Tensors):
    """Arrays in memory, by their names or by their places in a pytree."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, Iterable) and not isinstance(source, nnx.Module | Mapping):
            source = _from_pairs(list(source))
        elif not isinstance(source, nnx.Module | Mapping):
            raise TypeError(f"update_weights takes {FORMS}, not {type(source).__name__}")
        check_arrays(source)
        self._arrays = named_weights(source)
        self.headers = {n: Header(x.shape, str(x.dtype), x.nbytes) for n, x in self._arrays.items()}

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        return map(self._arrays.__getitem__, names)


def _from_pairs(pairs: list[Any]) -> dict[str, Any]:
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(f"update_weights takes {FORMS}, but one item is {pair!r:.60}")
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name} is given twice")
    return dict(pairs)
