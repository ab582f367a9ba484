"""The scales that a checkpoint has for keeping K and V in FP8."""

import re
from typing import Any

import jax
import numpy as np

from cbjax.checkpoints.names import Names
from cbjax.checkpoints.tensors import FLOATS, Tensors
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder
from cbjax.models.layers import WHOLE, Frozen
from cbjax.parallel.meshes import put

# After the root. Tools put them on the attention module, or on one of its children.
STORED = re.compile(r"layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale")

KVScales = dict[str, np.ndarray]  # One for each KV head, by their names in a decoder.


def read_kv_scales(tensors: Tensors, config: DecoderConfig) -> KVScales:
    """Only those that are stored. A layer that reuses another's KV gets that layer's."""
    root = Names.find(config, tensors.headers).root
    matches = {x: STORED.fullmatch(x.removeprefix(root)) for x in tensors.headers}
    stored = {name: match for name, match in matches.items() if match}
    scales: KVScales = {}
    for (name, match), tensor in zip(stored.items(), tensors.read([*stored]), strict=True):
        for index, spec in config.attentions.items():
            owner = config.layers[index].kv_from
            if int(match[1]) == (index if owner is None else owner):
                own = _checked(name, np.asarray(tensor), spec.kv_heads)
                scales |= {_name(index, side): own for side in match[2]}
    return scales


def with_kv_scales(model: Decoder, scales: KVScales, sharding: Any) -> Decoder:
    """A copy in which every layer has scales, so that like layers still share a program."""
    copy, every = jax.tree.map(lambda x: x, model), neutral_kv_scales(model.config) | scales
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
