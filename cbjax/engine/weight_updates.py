"""New weights for a live engine: checked, then fused, converted and resharded on its devices."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from flax import nnx

from cbjax.checkpoints.assembly import assemble, place, snapshot
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.kv_scales import KVScales, kv_scales_for, neutral_kv_scales, read_kv_scales
from cbjax.checkpoints.names import DRAFT_ROOT, Names
from cbjax.checkpoints.packed_tensors import PackedTensors, is_scale, read_floats
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import FLOATS, Header, Tensors, Unwrapped, packed_header
from cbjax.models.attributes import Attributes, first_difference, static_attributes
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen
from cbjax.models.protocol import Module, named_weights, without_dropout
from cbjax.parallel.meshes import put
from cbjax_kernels import Packed
from cbjax_kernels.packed import MXFP4, packing_of

FORMS = "a model, its parameter pytree, a checkpoint folder, or (tensor name, array) pairs"
HEAD = "lm_head.weight"  # Both a decoder's name for its weight and Hugging Face's.
WEIGHTS = nnx.Param, Frozen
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
        has_fp8_pool: Whether the engine has a use for scales of K and V.
    """

    def __init__(
        self, model: Module, attributes: Attributes, source: Any, has_fp8_pool: bool
    ) -> None:
        self._structure: Any = jax.tree.structure(model)
        self._shapes = named_weights(model)
        self._lone_head: str | None = None
        is_stored = isinstance(source, str | os.PathLike)
        adapters = _names_of(nnx.LoRAParam, model) if isinstance(model, Decoder) else set()
        if adapters and is_stored:
            raise ValueError(ADAPTERS_WOULD_STAY)
        checkpoint = Checkpoint.open(source) if is_stored else None
        tensors = checkpoint.tensors if checkpoint else _in_memory(model, source)
        self._tensors, given = tensors, tensors.headers.keys()
        kv_scales = neutral_kv_scales(model.config).keys() if isinstance(model, Decoder) else set()
        base = _names_of(WEIGHTS, model) - adapters - kv_scales
        if adapters and given >= base and not given & adapters:
            raise ValueError(ADAPTERS_WOULD_STAY)
        # The draft layer's tensors, like the head's, have names that may be ours too.
        ours = {name for name in self._shapes if name != HEAD and not name.startswith(DRAFT_ROOT)}
        ours |= self._shapes.keys() if isinstance(source, nnx.State) else set()
        if isinstance(model, Decoder) and not given & ours - {HEAD}:
            described = checkpoint or model.checkpoint
            self._tensors = described.packed(tensors) if described else PackedTensors(tensors)
            wanted, strays = self._by_stored_names(model, base, is_stored)
        else:
            wanted, strays = self._by_own_names(
                _names_of(nnx.Intermediate, model, source), kv_scales
            )
        if strays and ".lora." in strays[0]:
            raise ValueError(
                f"the engine's model lacks {strays[0]}; call add_lora before building it"
            )
        if strays:
            raise ValueError(f"the engine's model has no weight for {strays[0]}")

        self._sources: dict[str, list[StoredTensor]] = {}
        self._partial: set[str] = set()
        self._add_sources(wanted, needs_all=is_stored or isinstance(source, nnx.Module))
        self._kv_scales: KVScales = {}
        if has_fp8_pool and isinstance(model, Decoder):
            self._kv_scales = _new_kv_scales(model, checkpoint or source, tensors)
        if not self._sources and not any(map(is_scale, tensors.headers)):
            raise ValueError("there are no weights in the update; was an iterator used up?")
        if checkpoint:
            _check_config(model, checkpoint)
        elif isinstance(source, nnx.Module):
            _check_attributes(attributes, static_attributes(without_dropout(source)))
        if not is_stored:
            _check_alphas(model, source)

    @property
    def indices(self) -> list[int]:
        """Those of the model's leaves that it changes."""
        numbers = self._by_name(range(self._structure.num_leaves))
        return jax.tree.leaves([numbers[name] for name in [*self._sources, *self._kv_scales]])

    def check_tie(self, old: Sequence[jax.Array]) -> None:
        """A tied head that comes without its embedding has to equal the one that the engine has."""
        if self._lone_head is None:
            return
        embedding = self._by_name(old)[EMBEDDING]
        dtype = self._shapes[EMBEDDING].dtype
        head = snapshot(next(read_floats(self._tensors, [self._lone_head])), dtype)
        if embedding.is_deleted() or not (put(head, embedding.sharding) == embedding).all():
            raise ValueError(
                f"{self._lone_head} differs from the engine's embedding, but they are tied; "
                "to change both, give the embedding with it or ahead of it"
            )

    def arrays(self, old: Sequence[jax.Array]) -> Iterator[jax.Array]:
        """The new leaves, in the order of `indices`. One that needs no change is not copied."""
        partial = {name: x for name, x in self._by_name(old).items() if name in self._partial}
        stream = self._tensors.read([x.name for own in self._sources.values() for x in own])
        for name, sources in self._sources.items():
            like, tensors = self._shapes[name], [next(stream) for _ in sources]
            yield from jax.tree.leaves(assemble(sources, tensors, like, partial.pop(name, None)))
        for name, scales in self._kv_scales.items():
            yield from jax.tree.leaves(place(scales, self._shapes[name]))

    def _by_name(self, leaves: Iterable[Any]) -> dict[str, Any]:
        return named_weights(jax.tree.unflatten(self._structure, leaves))

    def _add_sources(self, wanted: Mapping[str, list[StoredTensor]], needs_all: bool) -> None:
        """Checks and keeps those of each weight's tensors that are given."""
        given = self._tensors.headers
        for name, sources in wanted.items():
            lacking = [x.name for x in sources if x.name not in given]
            if lacking and needs_all:
                raise ValueError(f"the new weights lack {lacking[0]}")
            for found in (x for x in sources if x.name in given):
                self._check(found, self._shapes[name])
                self._sources.setdefault(name, []).append(found)
                self._partial.update([name] if lacking else [])

    def _by_own_names(
        self, sown: Set[str], kv_scales: Set[str]
    ) -> tuple[dict[str, list[StoredTensor]], list[str]]:
        """As `_by_stored_names`, for arrays that are named as the model's weights are."""
        weights = ((n, x) for n, x in self._shapes.items() if n not in sown and n not in kv_scales)
        wanted = {name: [StoredTensor(name, like.shape)] for name, like in weights}
        return wanted, sorted(self._tensors.headers.keys() - wanted.keys() - sown)

    def _by_stored_names(
        self, model: Decoder, weights: set[str], is_stored: bool
    ) -> tuple[dict[str, list[StoredTensor]], list[str]]:
        """Each weight's tensors, and the names that are none of theirs."""
        given = self._tensors.headers.keys()
        names = Names.find(model.config, given)
        wanted = {n: names.sources(n, x.shape) for n, x in self._shapes.items() if n in weights}
        needed = {x.name for sources in wanted.values() for x in sources}
        unused = given - needed
        if names.embedding == names.head and not needed <= given:
            self._lone_head = names.head
        if model.config.tied_head and names.head in unused:
            head, embedding = read_floats(self._tensors, [names.head, names.embedding])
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

    def _check(self, source: StoredTensor, like: Any) -> None:
        header = self._tensors.headers[source.name]
        dtype = "float32" if isinstance(like, Packed) else like.dtype
        if header.shape != source.shape:
            raise ValueError(f"{source.name} has shape {header.shape}, and must be {source.shape}")
        if header.dtype not in (FLOATS if str(dtype) in FLOATS else [str(dtype)]):
            raise ValueError(f"{source.name} is {header.dtype}, and must be like {dtype}")
        if packing_of(like) == MXFP4 and header.packing != MXFP4:
            raise ValueError(
                f"{source.name} is not in MXFP4, in which the engine keeps that weight; "
                'to update it with floats, build the engine with quantization="none"'
            )


def _new_kv_scales(model: Decoder, source: Any, tensors: Tensors) -> KVScales:
    """Those that an engine with a pool in FP8 takes from an update.

    A checkpoint, or a module from one, replaces them all. Other tensors replace those they name.
    """
    checkpoint = source.checkpoint if isinstance(source, Decoder) else source
    neutral = neutral_kv_scales(model.config)
    if isinstance(checkpoint, Checkpoint):
        stored, others = checkpoint.kv_scales, neutral
    else:
        stored, others = read_kv_scales(tensors), {}
    given = kv_scales_for(model.config, stored)
    if neutral.keys() <= named_weights(model).keys():
        return others | given
    if given:
        raise ValueError(
            "the new weights have scales for K and V, and the engine was built without any; "
            "build a new engine"
        )
    return {}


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


def _check_alphas(model: Module, source: Any) -> None:
    """Refuses adapters with another scale than the one that is compiled into the programs."""
    given = _alphas_in(source)
    compiled = {name: alpha for name, alpha in _alphas_in(model).items() if name in given}
    _check_attributes(compiled, given)


def _alphas_in(tree: Any) -> Attributes:
    nodes, _ = jax.tree.flatten_with_path(tree, lambda node: isinstance(node, nnx.Variable))
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator=".") + ".alpha": repr(node.alpha)
        for path, node in nodes
        if isinstance(node, nnx.LoRAParam) and hasattr(node, "alpha")
    }


def _names_of(kind: Any, *trees: Any) -> set[str]:
    """The names of the arrays in variables of this kind."""
    modules = (tree for tree in trees if isinstance(tree, nnx.Module | nnx.State))
    return {name for tree in modules for name in named_weights(nnx.state(tree, kind))}


def check_arrays(tree: Any) -> None:
    parts = ((n, part) for n, x in named_weights(tree).items() for part in jax.tree.leaves(x))
    for name, x in parts:
        if not isinstance(x, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} must be a JAX or NumPy array, not {type(x).__name__}")
        if isinstance(x, jax.Array) and x.is_deleted():
            raise ValueError(f"{name} has been donated or deleted")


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
        self.headers = {n: _header(x) for n, x in self._arrays.items()}

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        return map(self._arrays.__getitem__, names)


def _header(weight: Any) -> Header:
    if isinstance(weight, Packed):
        return packed_header(weight.shape, weight.packing)
    return Header(weight.shape, str(weight.dtype), weight.nbytes)


def _from_pairs(pairs: list[Any]) -> dict[str, Any]:
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(f"update_weights takes {FORMS}, but one item is {pair!r:.60}")
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name} is given twice")
    return dict(pairs)
