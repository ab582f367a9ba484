"""Brings a model onto the device in two stages, so that refusals come before weights are read."""

import dataclasses
import gc
import logging
import os
import sys
import weakref
from typing import Any

import jax

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import load_weights
from cbjax.config import EngineConfig
from cbjax.device import default_device, default_dtype, free_bytes, nbytes
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.runner import Runner
from cbjax.intake import Intake
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.resolve import NoRoomError, Plan, resolve
from cbjax.text.tokenizer import Tokenizer

Model = str | os.PathLike[str] | Decoder | Checkpoint

logger = logging.getLogger("cbjax")

# The model names of the engines that hold device memory now.
_holders: weakref.WeakKeyDictionary[Runner, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Setup:
    """An engine that is planned, but has no memory yet. `loaded` is a module that the user gave."""

    checkpoint: Checkpoint
    loaded: Decoder | None
    device: Any
    plan: Plan
    intake: Intake

    def start(self) -> Runner:
        for reason in self.plan.reasons:
            logger.info(reason)
        use_persistent_cache()
        if self.loaded is None:
            model = load_weights(self.checkpoint, self.plan.dtype, self.device)
        else:
            model = jax.tree.map(lambda weight: weight.astype(self.plan.dtype), self.loaded)
        runner = Runner(model, self.plan, self.device)
        _holders[runner] = self.checkpoint.name
        return runner


def prepare(
    model: Model, config: EngineConfig | None, tokenizer: Any = None, **fields: Any
) -> Setup:
    if not isinstance(config, EngineConfig | None):
        raise TypeError(f"config must be an EngineConfig, not {type(config).__name__}")
    config = dataclasses.replace(config or EngineConfig(), **fields)
    _check_compiler_options(config)
    checkpoint, device = _describe(model), default_device()
    loaded = model if isinstance(model, Decoder) else None

    dtype = config.dtype or (loaded.dtype.name if loaded else default_dtype(device))
    in_place = loaded is not None and loaded.dtype == dtype and _devices(loaded) == {device}
    incoming = 0 if in_place else nbytes(abstract_decoder(checkpoint.config, dtype))
    free = _free_bytes(device, config) - incoming
    try:
        plan = resolve(dataclasses.replace(config, dtype=dtype), checkpoint.config, device, free)
    except NoRoomError as error:
        others = (
            f". The engine for {name} holds memory too; close() it" for name in _holders.values()
        )
        raise ValueError("".join([str(error), *others])) from None

    tokenizer = checkpoint.tokenizer if tokenizer is None else Tokenizer.given(tokenizer)
    intake = Intake(checkpoint, tokenizer, plan.max_len, plan.length_limit)
    return Setup(checkpoint, loaded, device, plan, intake)


def _describe(model: Model) -> Checkpoint:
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
