"""Maps a decoder's weights, some of them fused, to the tensors of a Hugging Face checkpoint."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.tensors import Tensors
from cbjax.config import dtype_name
from cbjax.device import default_device, default_dtype
from cbjax.models.decoder import Decoder, abstract_decoder

logger = logging.getLogger("cbjax")

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# For each fused module, the checkpoint's modules and the part of the weight that each fills.
FUSED: dict[str, dict[str, Any]] = {
    "qkv_proj": {"q_proj": np.s_[:, :-2], "k_proj": np.s_[:, -2], "v_proj": np.s_[:, -1]},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A stored tensor, and the index of the part of a weight that it fills."""

    name: str
    shape: tuple[int, ...]
    part: Any


def load_model(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    config_overrides: Mapping[str, Any] | None = None,
) -> Decoder:
    """Loads a Hub model or a Hugging Face folder as a Flax NNX module.

    Args:
        revision: A branch, tag or commit of a Hub model.
        dtype: bfloat16 on a GPU and float32 on a CPU, unless given.
        config_overrides: Replace fields of config.json, such as `rope_parameters`.
    """
    device = default_device()
    dtype = default_dtype(device) if dtype is None else dtype_name("dtype", dtype)
    return load_weights(Checkpoint.open(source, revision, config_overrides), dtype, device)


def load_weights(checkpoint: Checkpoint, dtype: DTypeLike, device: Any) -> Decoder:
    """Checks every tensor's header first, then holds one weight at a time on the host."""
    assert checkpoint.files is not None
    tensors = Tensors(checkpoint.files)
    config, embedding = checkpoint.config, EMBEDDING
    if config.tied_head and HEAD in tensors.paths:
        # As in transformers, what is stored decides: either name will do, and unlike ones untie.
        if EMBEDDING not in tensors.paths:
            embedding = HEAD
        elif not np.array_equal(tensors.read(HEAD), tensors.read(EMBEDDING)):
            config = dataclasses.replace(config, tied_head=False)

    model = abstract_decoder(config, dtype)
    model.checkpoint = checkpoint
    weights = [
        (weight, _sources(path, weight.shape, embedding))
        for path, weight in nnx.iter_graph(model)
        if isinstance(weight, nnx.Param)
    ]
    needed = {source.name: source.shape for _, sources in weights for source in sources}
    for name, shape in needed.items():
        tensors.check(name, shape)
    unused = sorted(n for n in tensors.paths.keys() - needed.keys() - {HEAD} if "inv_freq" not in n)
    if unused:
        logger.warning(
            "%s: %d tensors are unused, such as %s", checkpoint.name, len(unused), unused[0]
        )

    for weight, sources in weights:
        value = np.empty(weight.shape, jnp.dtype(dtype))
        for source in sources:
            value[source.part] = tensors.read(source.name).reshape(value[source.part].shape)
        weight.set_value(jax.device_put(value, device).block_until_ready())
    return model


def _sources(path: tuple[Any, ...], shape: tuple[int, ...], embedding: str) -> list[Source]:
    *parents, module, leaf = map(str, path)
    prefix = [] if module == "lm_head" else ["model", *parents]
    inputs = shape[-1:] if leaf == "weight" and len(shape) > 1 else ()

    def source(stored_module: str, part: Any) -> Source:
        name = ".".join([*prefix, stored_module, leaf])
        outputs = np.broadcast_to(0, shape)[part].size // math.prod(inputs)
        return Source(embedding if name == EMBEDDING else name, (outputs, *inputs), part)

    return [source(*entry) for entry in FUSED.get(module, {module: ...}).items()]
