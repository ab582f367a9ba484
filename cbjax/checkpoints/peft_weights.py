"""The whole weights that a PEFT folder has beside its adapters, and their place in its base.

They come from `modules_to_save`, `bias`, `trainable_token_indices` and added tokens. Beside an
adapter on the embedding or the head, PEFT also saves an unchanged copy of that weight.
"""

import dataclasses
import re

import numpy as np
from flax import nnx

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.heads import classifier_fields
from cbjax.checkpoints.names import SCORE, Names
from cbjax.checkpoints.packed_tensors import read_floats
from cbjax.checkpoints.peft_format import LORA, PeftFolder
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import Overlay
from cbjax.models.decoder import abstract_decoder
from cbjax.models.protocol import named_weights

TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # Despite their name, they replace rows.
UNUSED = ".original_module."  # The module that one of `modules_to_save` stands in for.
WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save)\b")


def with_head_of(folder: PeftFolder, base: Checkpoint) -> Checkpoint:
    """Opens the base as a classifier if the folder has the head of one, as a reward model does."""
    score = folder.tensors.get(SCORE)
    if score is None:
        return base
    classifier = base.config.classifier
    if classifier and classifier.labels == len(score):
        return base
    assert base.files is not None
    overrides = classifier_fields(base.settings, len(score)) | dict(base.overrides or {})
    return Checkpoint.of_files(base.files, overrides)


def with_replacements(folder: PeftFolder, base: Checkpoint) -> Checkpoint:
    """Returns the base with the folder's whole weights in place of its own."""
    replaced = replaced_tensors(folder, base)
    if not replaced:
        return base
    names = Names.find(base.config, base.packed().headers)
    vocab_size = len(replaced.get(names.embedding, range(base.config.vocab_size)))
    checkpoint = base
    if vocab_size != base.config.vocab_size:
        assert base.files is not None
        overrides = {**(base.overrides or {}), "vocab_size": vocab_size}
        resized = Checkpoint.of_files(base.files, overrides)
        checkpoint = folder.to_read_against(resized.changed(adapter_files=base.adapter_files))
    if base.config.tied_head and names.head in replaced:
        embedding = replaced.get(names.embedding)
        if embedding is None:
            embedding = _read(base, names.embedding)
        is_tied = np.array_equal(replaced[names.head], embedding)
        config = dataclasses.replace(checkpoint.config, tied_head=is_tied)
        checkpoint = checkpoint.changed(config=config)
    tensors = Overlay.of(base.tensors, replaced)
    return checkpoint.changed(tensors=tensors, replaced=tuple(sorted(replaced)))


def replaced_tensors(folder: PeftFolder, base: Checkpoint) -> dict[str, np.ndarray]:
    """Returns the folder's whole weights that differ from the base's, by the base's names."""
    theirs = folder.names(base.config)
    stored = {
        name: tensor
        for name, tensor in folder.of_decoder(theirs).items()
        if not LORA.search(name) and UNUSED not in name
    }
    if not stored:
        return {}
    if base.files is None:
        raise ValueError(
            f"{folder.files.name} has {min(stored)}, and {base.name} has no checkpoint to compare "
            "it with; save the adapter with save_embedding_layers=False"
        )
    ours = Names.find(base.config, base.packed().headers)
    counterparts = _counterparts(theirs, ours)

    def counterpart(name: str) -> StoredTensor:
        if name not in counterparts:
            raise folder.misfit(f"the model has no weight for {name}")
        return counterparts[name]

    whole = {}
    for name, tensor in stored.items():
        if not name.endswith(TOKEN_ROWS):
            source = counterpart(WRAPPERS.sub("", name))
            may_be_resized = source.name in (ours.embedding, ours.head)
            first_axis = 1 if may_be_resized else 0
            if tensor.shape[first_axis:] != source.shape[first_axis:]:
                raise folder.misfit(f"{name} has shape {tensor.shape}, and must be {source.shape}")
            whole[source.name] = tensor
    for name, rows in stored.items():
        if name.endswith(TOKEN_ROWS):
            module = name.removesuffix(TOKEN_ROWS)
            table = counterpart(module + ".weight").name
            old = whole[table] if table in whole else _read(base, table)
            whole[table] = _with_rows(folder, module, old, rows)
    is_tied = ours.embedding in whole and _is_tied(base, ours)
    if is_tied and ours.head not in whole:
        # A module that PEFT saves is a copy, so the head stays the base's embedding.
        saved = folder.settings.get("modules_to_save") or ()
        is_copy = any(f".{theirs.embedding}".endswith(f".{x}.weight") for x in saved)
        whole[ours.head] = _read(base, ours.embedding) if is_copy else whole[ours.embedding]

    replaced = {name: x for name, x in whole.items() if not _are_alike(_read(base, name), x)}
    if is_tied and ours.embedding in replaced:
        replaced[ours.head] = whole[ours.head]
    return replaced


def _are_alike(stored: np.ndarray, saved: np.ndarray) -> bool:
    """Says whether one tensor is a copy of the other, perhaps rounded to a narrower dtype."""
    dtype = stored.dtype if stored.itemsize < saved.itemsize else saved.dtype
    return np.array_equal(stored.astype(dtype, copy=False), saved.astype(dtype, copy=False))


def _is_tied(base: Checkpoint, names: Names) -> bool:
    """Says whether the base's head is its embedding. A stored head that differs unties them."""
    if not (base.config.generates and base.config.tied_head):
        return False
    is_stored = names.head in base.packed().headers
    return not is_stored or np.array_equal(_read(base, names.head), _read(base, names.embedding))


def _counterparts(theirs: Names, ours: Names) -> dict[str, StoredTensor]:
    """Maps an adapter's names for tensors to the base's tensors."""
    config = dataclasses.replace(ours.config, tied_head=False)
    found: dict[str, StoredTensor] = {}
    for name, weight in named_weights(nnx.state(abstract_decoder(config, "float32"))).items():
        their_sources = theirs.sources(name, weight.shape)
        our_sources = ours.sources(name, weight.shape)
        if their_sources == our_sources:  # The names take no part in this.
            found |= {x.name: y for x, y in zip(their_sources, our_sources, strict=True)}
    return found


def _read(base: Checkpoint, name: str) -> np.ndarray:
    """Reads one of the base's tensors. A tied head that is not stored is the embedding."""
    tensors = base.packed()
    if name not in tensors.headers:
        name = Names.find(base.config, tensors.headers).embedding
    return np.asarray(next(read_floats(tensors, [name])))


def _with_rows(folder: PeftFolder, module: str, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a copy of a table with the rows of its `trainable_token_indices`."""
    ids = folder.settings.get("trainable_token_indices") or []
    if isinstance(ids, dict):
        ids = next((x for key, x in ids.items() if f".{module}".endswith(f".{key}")), [])
    if rows.shape != (len(ids), table.shape[1]) or not all(0 <= x < len(table) for x in ids):
        raise folder.misfit(f"its trainable_token_indices do not fit {module}, of {table.shape}")
    changed = table.astype(np.float32)
    changed[ids] = rows
    return changed
