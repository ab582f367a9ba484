"""The scales that a checkpoint has for keeping K and V in FP8."""

import re
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh

from cbjax.checkpoints.tensors import FLOATS, Tensors
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder
from cbjax.models.layers import WHOLE, Frozen
from cbjax.parallel.meshes import put

# Tools put them on the attention module, or on one of its children.
STORED = re.compile(r"(.*\.)layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale")

KVScales = dict[str, np.ndarray]  # One for each KV head, by their names in a decoder.


def read_kv_scales(tensors: Tensors) -> dict[str, np.ndarray]:
    """As they are stored. They are checked only where they are used."""
    names = list(filter(STORED.fullmatch, tensors.headers))
    return dict(zip(names, map(np.asarray, tensors.read(names)), strict=True))


def kv_scales_for(config: DecoderConfig, stored: Mapping[str, np.ndarray]) -> KVScales:
    """Only those that are stored. A layer that reuses another's KV gets that layer's.

    Latent attention takes none: they describe K and V, and it stores a normalized latent.
    """
    scales: KVScales = {}
    if config.latent_heads:
        return scales
    for match in filter(None, map(STORED.fullmatch, stored)):
        name, (root, layer, sides) = match[0], match.groups()
        for index, spec in config.attentions.items():
            owner = config.layers[index].kv_from
            if root in config.storage.roots and int(layer) == (index if owner is None else owner):
                own = _checked(name, stored[name], spec.kv_heads)
                scales |= {_name(index, side): own for side in sides}
    return scales


def with_kv_scales(model: Decoder, scales: KVScales, mesh: Mesh) -> Decoder:
    """A copy in which every layer has scales, so that like layers still share a program."""
    copy, every = jax.tree.map(lambda x: x, model), neutral_kv_scales(model.config) | scales
    sharding = jax.NamedSharding(mesh, jax.P())
    for index in model.config.attentions:
        attention = copy.layers[index].self_attn
        attention.k_scale, attention.v_scale = (
            Frozen(put(every[_name(index, side)], sharding), split_axes=WHOLE) for side in "kv"
        )
    return copy


def neutral_kv_scales(config: DecoderConfig) -> KVScales:
    """Those of every layer, as they are where a checkpoint has none."""
    return {
        _name(index, side): np.ones(spec.kv_heads, np.float32)
        for index, spec in config.attentions.items()
        for side in "kv"
    }


def _name(layer: int, side: str) -> str:
    return f"layers.{layer}.self_attn.{side}_scale"


def _checked(name: str, tensor: np.ndarray, heads: int) -> np.ndarray:
    if tensor.dtype.name in FLOATS and tensor.size in (1, heads):
        scales = np.broadcast_to(tensor.ravel(), heads).astype(np.float32)
        if (np.isfinite(scales) & (scales > 0)).all():
            return scales
    raise ValueError(
        f"{name} must be a positive float, or one for each of {heads} KV heads, "
        f"and is {tensor!r:.60}"
    )
