"""Gemma 3: Q and K are normalized, which takes the place of Gemma 2's cap on scores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig
from cbjax.models.families.gemma2 import gemma

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    return gemma(config, scale=config.query_pre_attn_scalar**-0.5, qk_norm="head", norm_offset=1)
