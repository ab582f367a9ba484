"""Paged continuous batching for language models in JAX."""

from cbjax.api import generate
from cbjax.checkpoints.weights import load_model
from cbjax.config import EngineConfig
from cbjax.engine import Engine
from cbjax.outputs import Completion, Delta, EngineStats, Timing
from cbjax.sampling import SamplingParams

__version__ = "0.1.0"

__all__ = [
    "Completion",
    "Delta",
    "Engine",
    "EngineConfig",
    "EngineStats",
    "SamplingParams",
    "Timing",
    "generate",
    "load_model",
]
