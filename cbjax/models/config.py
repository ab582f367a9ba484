"""The description of a decoder, from which its weights' shapes and its KV layout follow."""

import dataclasses
from typing import Any, Self

from cbjax.models.rotary import Rotary
from cbjax_kernels import AttentionSpec


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    attention: AttentionSpec
    rotary: Rotary


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @classmethod
    def from_transformers(cls, config: Any, *, sliding: bool = False, **features: bool) -> Self:
        """Reads the fields that all families spell alike. `sliding` honours `layer_types`."""
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kinds = config.layer_types if sliding else ["full_attention"] * config.num_hidden_layers
        ropes = {kind: _rope_parameters(config, kind) for kind in kinds}

        def layer(kind: str) -> LayerConfig:
            if kind not in ("full_attention", "sliding_attention"):
                raise ValueError(f"layer type {kind!r} is not supported")
            window = config.sliding_window if kind == "sliding_attention" else None
            spec = AttentionSpec(kv_heads, heads // kv_heads, head_dim, head_dim**-0.5, window)
            return LayerConfig(spec, Rotary.from_parameters(ropes[kind], head_dim))

        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=tuple(map(layer, kinds)),
            max_positions=min(_max_positions(config, rope) for rope in ropes.values()),
            norm_eps=config.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            **features,
        )


def _rope_parameters(config: Any, layer_type: str) -> dict[str, Any]:
    rope = dict(config.rope_parameters.get(layer_type, config.rope_parameters))
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def _max_positions(config: Any, rope: dict[str, Any]) -> int:
    """Qwen's way to switch on YaRN leaves `max_position_embeddings` at the unstretched length."""
    if rope["rope_type"] != "yarn":
        return config.max_position_embeddings
    stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
    return max(config.max_position_embeddings, stretched)
