"""OLMo 2 and 3: norms after attention and the MLP, and over all the heads of Q and of K."""

from typing import Any

from cbjax.models.config import DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    return DecoderConfig.from_transformers(
        config,
        getattr(config, "layer_types", None),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="projection",
        norm_places="after",
    )
