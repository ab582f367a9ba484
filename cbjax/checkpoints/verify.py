"""Holds a converted checkpoint's logits to its source's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.tensors import FLOATS
from cbjax.checkpoints.weights import Loader
from cbjax_kernels import dense_attention, dense_recurrence

TOKENS = 32

_attention = jax.jit(dense_attention, static_argnums=0)
_recurrence = jax.jit(dense_recurrence, static_argnums=0)


def verify(source: Checkpoint, result: Checkpoint) -> str:
    """Raises unless the logits are equal in the result's dtype. Returns what a user should know."""
    before, dtype = _main_dtype(source), _main_dtype(result)
    found = _logits(result, dtype)
    if not np.isfinite(found).all():
        raise ValueError(f"verification failed: the logits are not finite in {dtype}")
    if gap := np.abs(found - _logits(source, dtype)).max():
        raise ValueError(f"verification failed: the logits differ from the source's by {gap:.3g}")
    report = f"Verified: in {dtype}, the logits of {len(found)} random tokens equal the source's."
    if before == dtype:
        return report
    uncast = _logits(source, before)
    change = np.linalg.norm(found - uncast) / np.linalg.norm(uncast)
    return f"{report} They are {change:.2%} (RMS) from its logits in {before}."


def _main_dtype(checkpoint: Checkpoint) -> str:
    floats = (x for x in checkpoint.tensors.headers.values() if x.dtype in FLOATS)
    dtype = max(floats, key=lambda header: header.nbytes).dtype
    return dtype if dtype in ("bfloat16", "float16") else "float32"


def _logits(checkpoint: Checkpoint, dtype: str) -> np.ndarray:
    """Returns a model's logits, or a bare backbone's hidden states.

    Layers are loaded just ahead of the forward pass, so the model need not fit in memory.
    """
    loader = Loader(checkpoint, dtype, quantization="stored")
    model, config = loader.model, checkpoint.config

    def attend(layer: int, *inputs: Any) -> jax.Array:
        if layer:
            for weight in jax.tree.leaves(model.layers[layer - 1]):
                weight.delete()
        loader.load(lambda path: path[:2] == ("layers", layer + 1))
        rule = _recurrence if layer in config.recurrences else _attention
        return rule(config.layers[layer].attention, *inputs)

    loader.load(lambda path: path[0] != "layers" or path[1] == 0)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=TOKENS)[: config.max_positions]
    hidden = model(jnp.asarray(ids), jnp.arange(len(ids)), attend, recur=attend)
    if config.generates:
        return np.asarray(model.logits(hidden))
    normalized = model.norm(hidden)
    return np.asarray(model.score(normalized) if config.classifier else normalized, np.float32)
