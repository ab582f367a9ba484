"""The model families. Each is one file that turns its Hugging Face config into ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig
from cbjax.models.families import (
    deepseek,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    qwen3_vl_moe,
    smollm3,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# By the `model_type` of config.json.
FAMILIES: dict[str, Callable[[PreTrainedConfig], DecoderConfig]] = {
    "deepseek_v2": deepseek.v2_config,
    "deepseek_v3": deepseek.v3_config,
    "gemma": gemma.decoder_config,
    "gemma2": gemma2.decoder_config,
    "gemma3_text": gemma3.decoder_config,
    "gemma4_text": gemma4.decoder_config,
    "gemma4_unified_text": gemma4.decoder_config,
    "glm4_moe": glm4_moe.decoder_config,
    "glm4_moe_lite": deepseek.glm4_moe_lite_config,
    "gpt2": gpt2.decoder_config,
    "gpt_oss": gpt_oss.decoder_config,
    "llama": llama.decoder_config,
    "ministral": mistral.decoder_config,
    "ministral3": ministral3.decoder_config,
    "mistral": mistral.decoder_config,
    "mixtral": mixtral.decoder_config,
    "olmo2": olmo2.decoder_config,
    "olmo3": olmo2.decoder_config,
    "phi3": phi3.decoder_config,
    "qwen2": qwen2.decoder_config,
    "qwen2_moe": qwen2_moe.decoder_config,
    "qwen3": qwen3.decoder_config,
    "qwen3_5_moe_text": qwen3_5.decoder_config,
    "qwen3_5_text": qwen3_5.decoder_config,
    "qwen3_moe": qwen3_moe.decoder_config,
    "qwen3_next": qwen3_next.decoder_config,
    "qwen3_vl_moe_text": qwen3_vl_moe.decoder_config,
    "qwen3_vl_text": qwen3_vl.decoder_config,
    "smollm3": smollm3.decoder_config,
}
# Types that transformers lacks, and those that they equal.
ALIASES = {"kimi_k2": "deepseek_v3"}
# Types that hold one of those under `text_config`, beside encoders for images or sound.
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)


def check_model_type(kind: object) -> None:
    """Raises `ValueError` for a `model_type` that no family reads."""
    if kind not in (*FAMILIES, *MULTIMODAL):
        known = ", ".join(sorted([*FAMILIES, *ALIASES, *MULTIMODAL]))
        raise ValueError(f"model_type {kind!r} is not supported; use one of {known}")


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    """Returns the text model that a transformers config describes."""
    text = config.get_text_config()
    check_model_type(text.model_type)
    decoder = FAMILIES[text.model_type](text)
    # As in transformers, the outer config decides on the head, and multimodal Gemma 3 has no cap.
    logit_cap = None if config.model_type == "gemma3" else decoder.logit_cap
    return dataclasses.replace(
        decoder, tied_head=bool(config.tie_word_embeddings), logit_cap=logit_cap
    )
