"""Qwen3-Next: the layers of Qwen3.5, with their projections stored by key head."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, Storage
from cbjax.models.families import qwen3_5
from cbjax.models.families.qwen3_moe import with_sparse_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    decoder = dataclasses.replace(
        qwen3_5.decoder_config(config), storage=Storage(in_proj_by_head=True)
    )
    return with_sparse_layers(decoder, config, config.shared_expert_intermediate_size)
