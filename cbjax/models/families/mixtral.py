"""Mixtral: Mistral with experts, whose published checkpoints have older tensor names."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, Storage
from cbjax.models.families import mistral

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

STORAGE = Storage(
    older_names=(
        ("mlp", "block_sparse_moe"),
        ("gate_proj", "w1"),
        ("down_proj", "w2"),
        ("up_proj", "w3"),
    )
)


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    decoder = dataclasses.replace(mistral.decoder_config(config), storage=STORAGE)
    return decoder.with_experts(
        config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    )
