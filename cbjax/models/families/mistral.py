"""Mistral, with a window in all layers or in none, and Ministral, which lists its layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import FULL, SLIDING, DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    kind = SLIDING if config.sliding_window else FULL
    layer_types = getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers
    return DecoderConfig.from_transformers(config, layer_types)
