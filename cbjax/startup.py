"""Brings a model onto the device in two stages, so that refusals come before weights are read."""

import dataclasses
import gc
import logging
import os
import sys
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import load_weights
from cbjax.config import EngineConfig
from cbjax.device import (
    check_host_cache,
    default_device,
    default_dtype,
    free_bytes,
    memory_fraction,
    nbytes,
)
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.runner import Runner
from cbjax.intake import Intake
from cbjax.memory.units import format_bytes
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.planning.budget import NoRoomError
from cbjax.planning.plan import Plan, Workload
from cbjax.planning.resolve import resolve, way_to_a_longer_limit
from cbjax.text.tokenizer import Tokenizer

Model = str | os.PathLike[str] | Decoder | Checkpoint

logger = logging.getLogger("cbjax")

JAX_DEFAULT_FRACTION, AMPLE_FRACTION = 0.75, 0.9

# The model names of the engines that hold device memory now.
_holders: weakref.WeakKeyDictionary[Runner, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Setup:
    """An engine that has no memory yet. `loaded` is a module that the user gave."""

    checkpoint: Checkpoint
    loaded: Decoder | None
    device: Any
    config: EngineConfig
    tokenizer: Tokenizer | None
    workload: Workload | None = None

    def intake(self, plan: Plan | None = None) -> Intake:
        """Without a plan, only the model and the user limit the length."""
        max_len = self.config.max_model_len or self.checkpoint.config.max_positions
        limit = max_len, way_to_a_longer_limit(self.config, self.checkpoint.config)
        limit = (plan.max_len, plan.length_limit) if plan else limit
        return Intake(self.checkpoint, self.tokenizer, *limit)

    def forecast(self) -> Plan:
        """The plan as it will be, if the weights take what their shapes say."""
        loaded, dtype = self.loaded, self.config.dtype or default_dtype(self.device)
        if loaded and loaded.dtype == dtype and _devices(loaded) == {self.device}:
            return self._plan(incoming=0)
        return self._plan(incoming=nbytes(abstract_decoder(self.checkpoint.config, dtype)))

    def start(self) -> tuple[Runner, Plan]:
        dtype = self.forecast().dtype
        use_persistent_cache()
        if self.loaded is None:
            model = load_weights(self.checkpoint, dtype, self.device)
        else:
            model = jax.tree.map(lambda weight: weight.astype(dtype), self.loaded)
            model = jax.block_until_ready(jax.device_put(model, self.device))
        plan = self._plan(incoming=0)
        report(plan, self.device)
        runner = Runner(model, plan, self.device)
        _holders[runner] = self.checkpoint.name
        return runner, plan

    def _plan(self, incoming: int) -> Plan:
        free = _free_bytes(self.device, self.config) - incoming
        try:
            return resolve(self.config, self.checkpoint.config, self.device, free, self.workload)
        except NoRoomError as error:
            others = (
                f". The engine for {x} holds memory too; close() it" for x in _holders.values()
            )
            raise ValueError("".join([str(error), *others])) from None


def prepare(
    model: Model, config: EngineConfig | None, tokenizer: Any = None, **fields: Any
) -> Setup:
    if not isinstance(config, EngineConfig | None):
        raise TypeError(f"config must be an EngineConfig, not {type(config).__name__}")
    config = dataclasses.replace(config or EngineConfig(), **fields)
    _check_compiler_options(config)
    checkpoint = _describe(model)
    _check_logits_processors(config, checkpoint.config.vocab_size)
    loaded = model if isinstance(model, Decoder) else None
    if loaded and not config.dtype:
        config = dataclasses.replace(config, dtype=loaded.dtype)
    tokenizer = checkpoint.tokenizer if tokenizer is None else Tokenizer.given(tokenizer)
    gc.collect()  # An engine that is only kept alive by a cycle still holds its pool.
    return Setup(checkpoint, loaded, default_device(), config, tokenizer)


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


def _check_logits_processors(config: EngineConfig, vocab_size: int) -> None:
    """One that failed in a step would take the engine with it."""
    logits = jax.ShapeDtypeStruct((8, vocab_size), jnp.float32)
    tokens = (8, config.max_model_len or 256), (8,)
    for index, process in enumerate(config.logits_processors):
        try:
            result = jax.eval_shape(
                process, logits, *(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in tokens)
            )
        except Exception as error:
            raise ValueError(f"logits_processors[{index}] fails under jit: {error}") from error
        if jax.tree.map(lambda x: (x.shape, x.dtype), result) != (logits.shape, logits.dtype):
            raise ValueError(f"logits_processors[{index}] must return {logits}, not {result}")


def _devices(model: Decoder) -> set[Any]:
    return {device for weight in jax.tree.leaves(model) for device in weight.devices()}


def _free_bytes(device: Any, config: EngineConfig) -> int:
    swap_space = config.host_cache_bytes or 0
    if swap_space:
        check_host_cache(device, swap_space)
    free = free_bytes(device)
    if free is None and config.kv_cache_bytes is None:
        raise ValueError(f"{device.device_kind} does not report its memory; set kv_cache_bytes")
    if free is None:
        return sys.maxsize
    return free - swap_space if device.platform == "cpu" else free


def report(plan: Plan, device: Any) -> None:
    for reason in plan.reasons:
        logger.info(reason)
    name, chosen = memory_fraction()
    fraction = chosen or JAX_DEFAULT_FRACTION
    if device.platform == "gpu" and plan.budget_binds and fraction < AMPLE_FRACTION:
        logger.log(
            logging.INFO if chosen else logging.WARNING,  # For those who may not know the setting.
            f"JAX may use only {fraction:.0%} of the card, which limits the KV pool to "
            f"{format_bytes(plan.pool_bytes)}; for more, set {name}=0.95 before JAX starts",
        )
