"""Paged continuous batching for language models in JAX."""

from cbjax.checkpoints.adapters import add_lora, merge_lora
from cbjax.checkpoints.convert import convert
from cbjax.checkpoints.loading import load_model
from cbjax.checkpoints.saving import save_model
from cbjax.config import EngineConfig
from cbjax.engine.async_engine import AsyncEngine
from cbjax.engine.engine import Engine, generate
from cbjax.models.context import Context
from cbjax.models.decoder import add_hook
from cbjax.models.protocol import ModelSpec
from cbjax.models.rollout_batch import RolloutBatch
from cbjax.models.rollout_packing import pack
from cbjax.models.training import dense_hidden, dense_logits, token_logprobs
from cbjax.outputs import Completion, Delta, EngineStats, Score, Timing
from cbjax.sampling import SamplingParams
from cbjax_kernels import AttentionSpec

__version__ = "0.3.0.dev0"

__all__ = [
    "AsyncEngine",
    "AttentionSpec",
    "Completion",
    "Context",
    "Delta",
    "Engine",
    "EngineConfig",
    "EngineStats",
    "ModelSpec",
    "RolloutBatch",
    "SamplingParams",
    "Score",
    "Timing",
    "add_hook",
    "add_lora",
    "convert",
    "dense_hidden",
    "dense_logits",
    "generate",
    "load_model",
    "merge_lora",
    "pack",
    "save_model",
    "token_logprobs",
]
