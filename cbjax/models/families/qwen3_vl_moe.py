"""The text model of Qwen3-VL with experts, whose shares always add up to one."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, Storage
from cbjax.models.families import qwen3_moe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    config = copy.copy(config)
    config.norm_topk_prob = True
    decoder = qwen3_moe.decoder_config(config)
    return dataclasses.replace(decoder, storage=Storage(may_transpose_experts=True))
