"""Gemma 2: windowed and full layers in turn, four norms a layer, and capped scores and logits."""

from typing import Any

from cbjax.models.config import DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    return gemma(
        config,
        scale=config.query_pre_attn_scalar**-0.5,
        soft_cap=config.attn_logit_softcapping,
        norm_offset=1,
    )


def gemma(config: Any, **features: Any) -> DecoderConfig:
    """What Gemma 2, 3 and 4 have in common."""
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


def check_is_causal(config: Any) -> None:
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ValueError("use_bidirectional_attention is set, so this model does not generate text")
