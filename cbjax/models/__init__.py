"""Flax NNX models. A family is one file that turns its Hugging Face config into ours."""

from collections.abc import Callable
from typing import Any

from cbjax.models import llama, qwen2, qwen3
from cbjax.models.config import DecoderConfig

# By the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Any], DecoderConfig]] = {
    "llama": llama.decoder_config,
    "qwen2": qwen2.decoder_config,
    "qwen3": qwen3.decoder_config,
}
