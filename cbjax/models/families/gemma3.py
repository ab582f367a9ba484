"""Gemma 3: Q and K are normalized, which takes the place of Gemma 2's cap on scores."""

from typing import Any

from cbjax.models.config import DecoderConfig
from cbjax.models.families.gemma2 import gemma


def decoder_config(config: Any) -> DecoderConfig:
    return gemma(config, scale=config.query_pre_attn_scalar**-0.5, qk_norm="head", norm_offset=1)
