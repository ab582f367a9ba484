"""Saves a decoder as a checkpoint, under the names that its source had."""

import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from cbjax.checkpoints import peft_format
from cbjax.checkpoints.adapters import check_decoder, merged_weight, on_host, untie_head
from cbjax.checkpoints.checkpoint import TIED, Checkpoint
from cbjax.checkpoints.convert import WRITERS, cast_tensor, check_written, keep_tokenizer_class
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.packed_tensors import read_floats
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.staging import check_target, local_folder, staged
from cbjax.checkpoints.tensors import Header, Piece, divide
from cbjax.config import dtype_name
from cbjax.models.attributes import first_difference, static_attributes
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen, Linear
from cbjax.models.protocol import named_weights
from cbjax.parallel.meshes import outside_any_mesh
from cbjax.utils import checks
from cbjax_kernels.packed import is_packed

logger = logging.getLogger("cbjax")

Cast = Callable[[str, np.ndarray], np.ndarray]


class Weight(NamedTuple):
    """One of a decoder's weights, the module that has it, and the tensors that it is stored as."""

    param: nnx.Variable
    owner: Any
    sources: list[StoredTensor]

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """With any adapters merged."""
        is_matrix = isinstance(self.owner, Linear) and self.param is self.owner.weight
        value = merged_weight(self.owner) if is_matrix else on_host(self.param[...])
        return ((x.name, x.taken_from(value)) for x in self.sources)


@outside_any_mesh
def save_model(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    format: str = "hf",
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
) -> None:
    """Saves a loaded model with its config and tokenizer. The folder appears only once it is whole.

    Packed weights are saved as floats.

    Args:
        format: `hf` for transformers, `orbax` as `convert` writes it, or `peft` for the adapters
            alone. The first two merge any adapters, and leave `model` as it is.
        dtype: Casts the weights.
        overwrite: Replaces a checkpoint that is at `folder`.
    """
    checks.one_of(*WRITERS, "peft")("format", format)
    dtype = None if dtype is None else dtype_name("dtype", dtype)
    _check_model(model)
    source: Checkpoint = model.checkpoint
    assert source.files is not None
    has_adapters = bool(nnx.state(model, nnx.LoRAParam))
    if format == "peft" and has_adapters and source.is_merged_into:
        raise ValueError(
            f"since merge_lora, {source.name} is not the base of these adapters; save the model "
            "in another format, or load a merged one before add_lora"
        )
    if format == "peft" and not has_adapters:
        raise ValueError("the model has no adapters; call add_lora, or save it in another format")
    target = local_folder(folder)
    # Adapters name their base, which so has to stay as it is.
    check_target(target, overwrite, source=source.files.folder if has_adapters else None)
    cast = functools.partial(cast_tensor, dtype=dtype)
    with staged(target, overwrite) as stage:
        for name, content in source.companions.items():
            if name != "config.json":
                (stage / name).parent.mkdir(exist_ok=True)
                (stage / name).write_bytes(content)
        if format == "peft":
            peft_format.write(stage, model, cast)
        else:
            _write_whole(stage, model, WRITERS[format], cast, dtype or model.dtype.name)


def _check_model(model: Any) -> None:
    check_decoder("save_model", model)
    if model.checkpoint is None or model.checkpoint.files is None:
        raise ValueError("the model was not loaded from a checkpoint, so it has no config.json")
    for name, weight in named_weights(model).items():
        weight = weight.values if is_packed(weight) else weight
        if isinstance(weight, jax.Array) and weight.is_deleted():
            raise ValueError(f"{name} has been donated or deleted")
        if isinstance(weight, jax.Array) and not weight.is_fully_addressable:
            raise ValueError("the model lies on several hosts; save its state with Orbax")
    loaded, now = (
        static_attributes(vars(x) | {"tied_head": None})
        for x in (model.checkpoint.config, model.config)
    )
    if difference := first_difference(loaded, now, "its checkpoint"):
        raise ValueError(f"the model's {difference}; set that with load_model's config_overrides")


def _write_whole(
    folder: Path, model: Decoder, write: Callable[..., None], cast: Cast, dtype: str
) -> None:
    source: Checkpoint = model.checkpoint
    if model.embed_tokens.adapters:
        model = jax.tree.map(lambda x: x, model)
        untie_head(model)
    _settings(source, model.config.tied_head, dtype).to_json_file(folder / "config.json")
    keep_tokenizer_class(source, folder)

    stored = source.packed().headers
    names = Names.find(model.config, stored)
    weights = _weights(model, names)
    written = {x.name for weight in weights.values() for x in weight.sources}
    # Other tensors, such as a vision encoder's, go on unchanged. A tied head's copy would be stale.
    others = stored.keys() - written - {names.head}
    others -= {*names.unexpected(others)}
    kept = _still_stored(source, sorted(others))

    sizes = {
        name: Header((), dtype, x.param.size * np.dtype(dtype).itemsize)
        for name, x in weights.items()
    }
    limit = sum(x.nbytes for x in sizes.values()) // len(model.config.layers)
    own_runs = divide(sizes, sizes, limit)
    kept_runs = divide(sorted(others), kept.headers, limit) if kept else []

    def pieces() -> Iterator[Piece]:
        for run in own_runs:
            yield {n: cast_tensor(n, x, dtype) for name in run for n, x in weights[name].tensors()}
        for run in kept_runs:
            yield {
                n: cast_tensor(n, x, dtype) if kept.headers[n].packing else cast(n, x)
                for n, x in zip(run, read_floats(kept, run), strict=True)
            }
        if source.kv_scales:
            yield source.kv_scales

    write(folder, pieces(), len(own_runs) + len(kept_runs) + bool(source.kv_scales))
    check_written(folder, written)


def _weights(model: Decoder, names: Names) -> dict[str, Weight]:
    nodes, weights = dict(nnx.iter_graph(model)), {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Param | Frozen) and not isinstance(node, nnx.LoRAParam):
            name = ".".join(map(str, path))
            weights[name] = Weight(node, nodes[path[:-1]], names.sources(name, node.shape))
    return weights


def _still_stored(source: Checkpoint, names: list[str]) -> Any:
    """The source's tensors as they are now, if any are needed. A trainer may have deleted them."""
    if not names:
        return None
    try:
        tensors = dataclasses.replace(source).packed()
    except FileNotFoundError:
        tensors = None
    if tensors and tensors.headers.keys() >= set(names):
        return tensors
    logger.warning(
        f"{source.name} is gone, so the checkpoint lacks {len(names)} tensors that cbjax does not "
        f"use, such as {names[0]}"
    )
    return None


def _settings(source: Checkpoint, tied_head: bool, dtype: str) -> Any:
    """transformers' config, with any overrides. Packed weights are saved expanded."""
    settings = copy.deepcopy(source.settings)
    for own in settings, settings.get_text_config():
        setattr(own, TIED, tied_head)
        own.dtype = dtype
        for field in "quantization_config", "compression_config":
            vars(own).pop(field, None)
    return settings
