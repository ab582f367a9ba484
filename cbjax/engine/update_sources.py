"""Checks what `update_weights` is given against an engine's model, before any weight changes.

A source names its arrays in one of two ways: as the module does, or as a checkpoint does.
"""

import dataclasses
import os
from collections.abc import Mapping

import jax
from flax import nnx

from cbjax.checkpoints.adapters import for_loaded_parts
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.in_memory import ArraysInMemory
from cbjax.checkpoints.kv_scales import KVScales, kv_scales_for, neutral_kv_scales, read_kv_scales
from cbjax.checkpoints.loading import open_model
from cbjax.checkpoints.names import DRAFT_ROOT, OTHER_MODALITY, SCORE, TOWER_ROOT, Names
from cbjax.checkpoints.packed_tensors import PackedTensors, is_scale, read_floats
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import FLOATS, Header, Overlay, Tensors, Unwrapped
from cbjax.engine.adapter_updates import adapter_arrays, check_keeps_base, merged_tensors
from cbjax.engine.hook_updates import HookChecker
from cbjax.engine.weight_updates import WeightUpdate
from cbjax.models.attributes import Attributes, first_difference, static_attributes
from cbjax.models.decoder import Decoder
from cbjax.models.families import MULTIMODAL
from cbjax.models.layers import Frozen
from cbjax.models.protocol import Module, config_of, named_weights, without_dropout
from cbjax.planning.plan import Plan
from cbjax_kernels import Packed
from cbjax_kernels.packed import MXFP4, packing_of

HEAD = "lm_head.weight"  # Both a decoder's name for its weight and Hugging Face's.
ADAPTERS_WOULD_STAY = (
    "the engine's model has adapters, which would stay on top of all these new weights; "
    "give the adapters too, or after merge_lora build a new engine"
)

Sources = Mapping[str, list[StoredTensor]]  # For each weight, the tensors that it is made of.


class UpdateChecker:
    """Makes `WeightUpdate`s for an engine's model.

    Args:
        model: The engine's, with shapes and shardings in place of weights.
    """

    def __init__(self, model: Module, plan: Plan) -> None:
        self._model = model
        self._has_fp8_pool = plan.has_fp8_pool
        self._has_named_adapters = bool(plan.adapter_rooms)
        self._hooks = HookChecker(model, plan.config)
        self._shapes = named_weights(model)
        # Each walk over a module takes milliseconds, and a trainer may update every few steps.
        leaves, structure = jax.tree.flatten(model)
        self._leaf_indices = named_weights(jax.tree.unflatten(structure, range(len(leaves))))
        self._sown = _names_of(nnx.Intermediate, model)
        self._alphas = _alphas_in(model)
        self._attributes = static_attributes(without_dropout(model))
        self._adapters: set[str] = set()
        self._kv_scales: set[str] = set()
        if isinstance(model, Decoder):
            self._adapters = _names_of(nnx.LoRAParam, model)
            self._kv_scales = set(neutral_kv_scales(model.config))
        self._base = _names_of((nnx.Param, Frozen), model) - self._adapters - self._kv_scales

    def checked(self, source: object) -> WeightUpdate:
        """Returns the update that a source means, or raises an error that says what is wrong."""
        self._hooks.check(source)
        model = self._model
        if isinstance(source, str | os.PathLike):
            checkpoint = open_model(source)
            if checkpoint.adapters:
                return self._from_adapter(checkpoint)
            if self._adapters:
                raise ValueError(ADAPTERS_WOULD_STAY)
            if isinstance(model, Decoder):
                return self._from_checkpoint_tensors(model, checkpoint.tensors, checkpoint)
            return self._from_module(checkpoint, checkpoint.tensors)

        tensors: Tensors = ArraysInMemory(source)
        if isinstance(model, Decoder):
            # A user's module is left out: it may have an attribute named like PyTorch's wrappers.
            tensors = Unwrapped(tensors)
            if not self._uses_our_names(source, tensors):
                return self._from_checkpoint_tensors(model, tensors, None)
        return self._from_module(source, tensors)

    def _from_adapter(self, checkpoint: Checkpoint) -> WeightUpdate:
        """Makes the update from a PEFT adapter with its base."""
        model = self._model
        if not isinstance(model, Decoder):
            raise ValueError(f"cbjax does not know the projections of a {type(model).__name__}")
        checkpoint = checkpoint.changed(adapters=for_loaded_parts(model, checkpoint.adapters))
        if self._has_named_adapters:
            check_keeps_base(model, checkpoint)
        arrays = adapter_arrays(model, checkpoint)
        update = self._from_checkpoint_tensors(model, merged_tensors(model, checkpoint), checkpoint)
        sources = {name: [StoredTensor(name, array.shape)] for name, array in arrays.items()}
        tensors = Overlay.of(update.tensors, arrays)
        return dataclasses.replace(update, tensors=tensors, sources=update.sources | sources)

    def _uses_our_names(self, source: object, tensors: Tensors) -> bool:
        if isinstance(source, nnx.Module):
            return True
        telling = tensors.headers.keys() & self._shapes.keys() - {HEAD, SCORE}
        if isinstance(source, nnx.State):
            return bool(telling)
        # A backbone's checkpoint names its norms as we do, but not its fused projections.
        has_other_names = not tensors.headers.keys() <= self._shapes.keys()
        if has_other_names and not config_of(self._model).generates:
            return False
        # A checkpoint names some of the draft layer's tensors and the tower's as we do.
        return any(not name.startswith((DRAFT_ROOT, TOWER_ROOT)) for name in telling)

    def _from_module(self, source: object, tensors: Tensors) -> WeightUpdate:
        """Makes the update from arrays that are named as the model's weights are."""
        given = tensors.headers.keys()
        if self._adapters and given >= self._base and not given & self._adapters:
            raise ValueError(ADAPTERS_WOULD_STAY)
        wanted = {
            name: [StoredTensor(name, like.shape)]
            for name, like in self._shapes.items()
            if name not in self._sown and name not in self._kv_scales
        }
        if strays := given - wanted.keys() - self._sown:
            _refuse_strays(sorted(strays - _names_of(nnx.Intermediate, source)))

        is_whole = isinstance(source, nnx.Module | Checkpoint)
        origin = source.checkpoint if isinstance(source, Decoder) else None
        kv_scales = self._new_kv_scales(origin, tensors)
        update = self._update(tensors, wanted, kv_scales, needs_all=is_whole)
        _check_not_empty(update, tensors)
        if isinstance(source, nnx.Module) and static_attributes(source) != self._attributes:
            _check_attributes(self._attributes, static_attributes(without_dropout(source)))
        if self._alphas:
            _check_alphas(self._alphas, source)
        return update

    def _from_checkpoint_tensors(
        self, model: Decoder, stored: Tensors, checkpoint: Checkpoint | None
    ) -> WeightUpdate:
        """Makes the update from tensors with Hugging Face's names: a `checkpoint`'s, or some."""
        described = checkpoint or model.checkpoint
        tensors = described.packed(stored) if described else PackedTensors(stored)
        given = tensors.headers.keys()
        names = Names.find(model.config, tensors.headers)
        wanted = {
            name: names.sources(name, like.shape)
            for name, like in self._shapes.items()
            if name in self._base
        }
        needed = {source.name for sources in wanted.values() for source in sources}
        unused = given - needed
        if model.config.tied_head and names.head in unused:
            _check_tie(tensors, names)
            unused.remove(names.head)
        strays = names.unexpected(unused)
        not_loaded = {x for x in unused if _is_of_a_missing_modality(x, model)}
        if checkpoint is None:  # In memory, a name outside the decoder is likely a mistake.
            strays += sorted(x for x in unused if not x.startswith((names.root, DRAFT_ROOT)))
        _refuse_strays([name for name in strays if name not in not_loaded])

        kv_scales = self._new_kv_scales(checkpoint, stored)
        update = self._update(tensors, wanted, kv_scales, needs_all=checkpoint is not None)
        if not not_loaded:  # One bucket of a trainer's update may have nothing else.
            _check_not_empty(update, stored)
        if checkpoint:
            _check_config(model, checkpoint)
        has_lone_head = names.embedding == names.head and not needed <= given
        return dataclasses.replace(update, lone_head=names.head) if has_lone_head else update

    def _update(
        self, tensors: Tensors, wanted: Sources, kv_scales: KVScales, needs_all: bool
    ) -> WeightUpdate:
        """Makes the update from those of each weight's tensors that are given."""
        sources = {}
        partial = set()
        for name, of_weight in wanted.items():
            found = [source for source in of_weight if source.name in tensors.headers]
            lacking = [source.name for source in of_weight if source.name not in tensors.headers]
            if lacking and needs_all:
                raise ValueError(f"the new weights lack {lacking[0]}")
            for source in found:
                _check_tensor(source, tensors.headers[source.name], self._shapes[name])
            if found:
                sources[name] = found
            if found and lacking:
                partial.add(name)
        return WeightUpdate(
            shapes=self._shapes,
            leaf_indices=self._leaf_indices,
            tensors=tensors,
            sources=sources,
            partial=partial,
            kv_scales=kv_scales,
        )

    def _new_kv_scales(self, checkpoint: Checkpoint | None, tensors: Tensors) -> KVScales:
        """Returns the scales of K and V that an engine with a pool in FP8 takes from an update.

        A checkpoint, or a module from one, replaces them all. Other sources may give only some.
        """
        model = self._model
        if not (self._has_fp8_pool and isinstance(model, Decoder)):
            return {}
        stored = checkpoint.kv_scales if checkpoint else read_kv_scales(tensors)
        given = kv_scales_for(model.config, stored)
        engine_has_scales = self._kv_scales <= self._shapes.keys()
        if given and not engine_has_scales:
            raise ValueError(
                "the new weights have scales for K and V, and the engine was built without any; "
                "build a new engine"
            )
        if checkpoint and engine_has_scales:
            return neutral_kv_scales(model.config) | given
        return given


def _is_of_a_missing_modality(name: str, model: Decoder) -> bool:
    """Says whether a tensor is for images or audio, in a model that was loaded for text alone."""
    settings = model.checkpoint and model.checkpoint.settings
    is_text_only_family = settings is not None and settings.model_type not in MULTIMODAL
    return not (model.config.vision or is_text_only_family) and bool(OTHER_MODALITY.match(name))


def _refuse_strays(names: list[str]) -> None:
    """Refuses tensors for which the engine's model has no weight."""
    if not names:
        return
    if ".lora." in names[0]:
        raise ValueError(f"the engine's model lacks {names[0]}; call add_lora before building it")
    raise ValueError(f"the engine's model has no weight for {names[0]}")


def _check_not_empty(update: WeightUpdate, given: Tensors) -> None:
    if not update.sources and not any(map(is_scale, given.headers)):
        raise ValueError("there are no weights in the update; was an iterator used up?")


def _check_tensor(source: StoredTensor, header: Header, like: jax.Array | Packed) -> None:
    dtype = "float32" if isinstance(like, Packed) else str(like.dtype)
    if header.shape != source.shape:
        raise ValueError(f"{source.name} has shape {header.shape}, and must be {source.shape}")
    both_are_floats = header.dtype in FLOATS and dtype in FLOATS
    if header.dtype != dtype and not both_are_floats:
        raise ValueError(f"{source.name} is {header.dtype}, and must be like {dtype}")
    if packing_of(like) == MXFP4 and header.packing != MXFP4:
        raise ValueError(
            f"{source.name} is not in MXFP4, in which the engine keeps that weight; "
            'to update it with floats, build the engine with quantization="none"'
        )


def _check_tie(tensors: Tensors, names: Names) -> None:
    head, embedding = read_floats(tensors, [names.head, names.embedding])
    if head.shape != embedding.shape or not (head == embedding).all():
        raise ValueError(f"{names.head} differs from {names.embedding}, but they are tied")


def _check_config(model: Decoder, checkpoint: Checkpoint) -> None:
    if model.config.vision:
        checkpoint = checkpoint.with_vision()
    # The stored tensors decide whether a head is tied, and whether there is a draft layer.
    config = dataclasses.replace(
        checkpoint.config.for_length(model.config.max_positions),
        tied_head=model.config.tied_head,
        draft_layer=model.config.draft_layer,
    )
    old = static_attributes({"config": model.config})
    _check_attributes(old, static_attributes({"config": config}))


def _check_attributes(old: Attributes, new: Attributes) -> None:
    if difference := first_difference(old, new):
        raise ValueError(
            f"the new model's {difference}; only weights can be updated, "
            "so undo that difference, or build a new engine"
        )


def _check_alphas(alphas: Attributes, source: object) -> None:
    """Refuses adapters with another scale than the one that is compiled into the programs."""
    given = _alphas_in(source)
    compiled = {name: alpha for name, alpha in alphas.items() if name in given}
    _check_attributes(compiled, given)


def _alphas_in(tree: object) -> Attributes:
    nodes, _ = jax.tree.flatten_with_path(tree, lambda node: isinstance(node, nnx.Variable))
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator=".") + ".alpha": repr(node.alpha)
        for path, node in nodes
        if isinstance(node, nnx.LoRAParam) and hasattr(node, "alpha")
    }


def _names_of(kind: nnx.filterlib.Filter, tree: object) -> set[str]:
    """Returns the names of the arrays in variables of this kind."""
    if not isinstance(tree, nnx.Module | nnx.State):
        return set()
    return set(named_weights(nnx.state(tree, kind)))
