"""Gemma 2: windowed and full layers in turn, four norms a layer, and capped scores and logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cbjax.models.config import DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    return gemma(
        config,
        scale=config.query_pre_attn_scalar**-0.5,
        soft_cap=config.attn_logit_softcapping,
        norm_offset=1,
    )


def gemma(config: PreTrainedConfig, **features: Any) -> DecoderConfig:
    """Builds the config that Gemma 2, 3 and 4 have in common, with further `features`."""
    check_is_causal(config)
    return DecoderConfig.from_transformers(
        config,
        config.layer_types,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        norm_places="around",
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        **features,
    )


def check_is_causal(config: PreTrainedConfig) -> None:
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ValueError("use_bidirectional_attention is set, so this model does not generate text")
