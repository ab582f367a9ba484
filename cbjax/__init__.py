"""Paged continuous batching for language models in JAX."""

from cbjax.checkpoints.weights import load_model
from cbjax.config import EngineConfig
from cbjax.engine.async_engine import AsyncEngine
from cbjax.engine.engine import Engine, generate
from cbjax.models.protocol import ModelSpec
from cbjax.models.training import dense_logits
from cbjax.outputs import Completion, Delta, EngineStats, Timing
from cbjax.sampling import SamplingParams
from cbjax_kernels import AttentionSpec

__version__ = "0.1.0"

__all__ = [
    "AsyncEngine",
    "AttentionSpec",
    "Completion",
    "Delta",
    "Engine",
    "EngineConfig",
    "EngineStats",
    "ModelSpec",
    "SamplingParams",
    "Timing",
    "dense_logits",
    "generate",
    "load_model",
]
