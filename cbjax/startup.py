"""Brings a model onto the device. Whatever can be refused is refused before weights are read."""

import dataclasses
import gc
import logging
import os
import sys
from typing import Any

import jax

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import load_weights
from cbjax.config import EngineConfig
from cbjax.device import default_device, default_dtype, free_bytes, nbytes
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.runner import Runner
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.resolve import Plan, resolve

logger = logging.getLogger("cbjax")

Model = str | os.PathLike[str] | Decoder | Checkpoint


def describe(model: Model) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, Decoder):
        return model.checkpoint or Checkpoint(model.config)
    if isinstance(model, str | os.PathLike):
        return Checkpoint.open(model)
    raise TypeError(
        "model must be a Hub id, a folder, or what cbjax.load_model returns, "
        f"not {type(model).__name__}"
    )


def start(
    checkpoint: Checkpoint, loaded: Decoder | None, config: EngineConfig
) -> tuple[Plan, Runner]:
    """Plans the engine and allocates it, around `loaded` or the checkpoint's own weights."""
    device = default_device()
    dtype = config.dtype or (loaded.dtype if loaded else default_dtype(device))
    config = dataclasses.replace(config, dtype=dtype)
    _check_compiler_options(config)
    in_place = loaded is not None and loaded.dtype == dtype and _devices(loaded) == {device}
    incoming = 0 if in_place else nbytes(abstract_decoder(checkpoint.config, dtype))
    plan = resolve(config, checkpoint.config, device, _free_bytes(device, config) - incoming)
    for reason in plan.reasons:
        logger.info(reason)

    use_persistent_cache()
    if loaded is None:
        model = load_weights(checkpoint, dtype, device)
    else:
        model = jax.tree.map(lambda weight: weight.astype(dtype), loaded)
    return plan, Runner(model, plan, device)


def _check_compiler_options(config: EngineConfig) -> None:
    if config.compiler_options:
        try:
            jax.jit(lambda: 0).lower().compile(dict(config.compiler_options))
        except (jax.errors.JaxRuntimeError, TypeError) as error:
            raise ValueError(f"XLA refuses compiler_options: {error}") from error


def _devices(model: Decoder) -> set[Any]:
    return {device for weight in jax.tree.leaves(model) for device in weight.devices()}


def _free_bytes(device: Any, config: EngineConfig) -> int:
    gc.collect()  # An engine that is only kept alive by a cycle still holds its pool.
    free = free_bytes(device)
    if free is None and config.kv_cache_bytes is None:
        raise ValueError(f"{device.device_kind} does not report its memory; set kv_cache_bytes")
    return sys.maxsize if free is None else free
