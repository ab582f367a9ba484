"""Saves a decoder as a checkpoint, under the names that its source had."""

import functools
import json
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
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.convert import WRITERS, cast_tensor, check_written, keep_tokenizer_class
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.saved_config import saved_config
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.staging import staged
from cbjax.checkpoints.targets import check_target, local_folder
from cbjax.checkpoints.tensors import Header, Piece, divide
from cbjax.checkpoints.tokenizer_files import write_files
from cbjax.config import dtype_name
from cbjax.models.attributes import first_difference, static_attributes
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.models.hooks import hooks_of
from cbjax.models.layers import Frozen, Linear, stays_float32
from cbjax.models.protocol import named_weights, without_dropout
from cbjax.parallel.meshes import outside_any_mesh
from cbjax.utils import checks
from cbjax_kernels.packed import expand, is_packed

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
        dtype: Casts the weights. Unset, nothing is rounded, so merged adapters make it float32.
        overwrite: Replaces a checkpoint that is at `folder`.
    """
    checks.one_of(*WRITERS, "peft")("format", format)
    dtype = None if dtype is None else dtype_name("dtype", dtype)
    _check_model(model)
    source: Checkpoint = model.checkpoint
    assert source.files is not None
    has_adapters = bool(nnx.state(model, nnx.LoRAParam))
    if format == "peft" and not has_adapters:
        raise ValueError("the model has no adapters; call add_lora, or save it in another format")
    if format == "peft" and not model.config.generates:
        raise ValueError("format='peft' is for a model that generates; save it with format='hf'")
    if format == "peft":
        peft_format.check_base_is_stored(model)
    target = local_folder(folder)
    # Adapters name their base, which so has to stay as it is.
    check_target(target, overwrite, source=source.files.folder if has_adapters else None)
    cast = functools.partial(cast_tensor, dtype=dtype)
    with staged(target, overwrite) as stage:
        write_files(stage, {n: x for n, x in source.companions.items() if n != "config.json"})
        if format == "peft":
            peft_format.write(stage, model, cast)
        else:
            _write_whole(stage, model, WRITERS[format], cast, dtype or _exact_dtype(model))


def _check_model(model: Any) -> None:
    check_decoder("save_model", model)
    if hooks_of(model):
        raise ValueError(
            "the model has hooks, which no other library would run; save its state with Orbax"
        )
    if model.checkpoint is None or model.checkpoint.files is None:
        raise ValueError("the model was not loaded from a checkpoint, so it has no config.json")
    if left_out := model.checkpoint.left_out:
        raise ValueError(
            f"the model's adapter has {left_out[0]}, which was not loaded and would be lost; "
            "load a Qwen with vision=True, or merge the adapter with peft"
        )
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
    built = static_attributes(without_dropout(abstract_decoder(model.config, model.dtype)))
    edited = {
        path: x for path, x in static_attributes(without_dropout(model)).items() if path in built
    }
    if difference := first_difference(built, edited, "one built from its config"):
        raise ValueError(
            f"the model's {difference}, and no checkpoint can say so; save its state with Orbax"
        )


def _exact_dtype(model: Decoder) -> str:
    """Returns the narrowest dtype that holds all of a model's weights, with adapters merged."""
    weights = named_weights(nnx.state(model, nnx.Param))
    dtypes = {x.dtype.name for name, x in weights.items() if not stays_float32(name)}
    is_merged = bool(nnx.state(model, nnx.LoRAParam))
    return "float32" if is_merged or len(dtypes) > 1 else model.dtype.name


def _write_whole(
    folder: Path, model: Decoder, write: Callable[..., None], cast: Cast, dtype: str
) -> None:
    source: Checkpoint = model.checkpoint
    if model.config.tied_head and model.embed_tokens.adapters:
        model = jax.tree.map(lambda x: x, model)
        untie_head(model)
    config = saved_config(source, model.config, dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    keep_tokenizer_class(source, folder)

    weights = _weights(model, Names.find(model.config, source.packed().headers))
    written = {x.name for weight in weights.values() for x in weight.sources}
    unused = {name: x for name, x in source.unused_tensors.items() if name not in written}
    itemsize = np.dtype(dtype).itemsize
    sizes = {name: Header((), dtype, x.param.size * itemsize) for name, x in weights.items()}
    limit = sum(x.nbytes for x in sizes.values()) // len(model.config.layers)
    weight_runs = divide(sizes, sizes, limit)
    unused_runs = divide(unused, source.packed().headers, limit)

    def passed_on(name: str) -> np.ndarray:
        if is_packed(unused[name]):
            return cast_tensor(name, np.asarray(expand(unused[name], np.float32)), dtype)
        return cast(name, unused[name])

    def pieces() -> Iterator[Piece]:
        for run in weight_runs:
            yield {n: cast_tensor(n, x, dtype) for name in run for n, x in weights[name].tensors()}
        for run in unused_runs:
            yield {name: passed_on(name) for name in run}
        if source.kv_scales:
            yield source.kv_scales

    write(folder, pieces(), len(weight_runs) + len(unused_runs) + bool(source.kv_scales))
    check_written(folder, written | unused.keys())


def _weights(model: Decoder, names: Names) -> dict[str, Weight]:
    nodes, weights = dict(nnx.iter_graph(model)), {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Param | Frozen) and not isinstance(node, nnx.LoRAParam):
            name = ".".join(map(str, path))
            weights[name] = Weight(node, nodes[path[:-1]], names.sources(name, node.shape))
    return weights
