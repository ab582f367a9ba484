"""Brings a model onto the device in two stages, so that refusals come before weights are read."""

import dataclasses
import gc
import logging
import os
import random
import sys
import weakref
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import load_weights
from cbjax.config import EngineConfig
from cbjax.device import check_host_cache, default_dtype, free_bytes, memory_fraction
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.runner import Runner
from cbjax.intake import Intake, eos_ids
from cbjax.memory.units import format_bytes
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.models.protocol import Module, check_module, config_of, main_dtype
from cbjax.parallel.meshes import choose_mesh, from_all_processes, outside_any_mesh
from cbjax.parallel.splits import device_bytes, shapes_on
from cbjax.planning.budget import NoRoomError
from cbjax.planning.plan import Plan, Workload
from cbjax.planning.resolve import resolve, way_to_a_longer_limit
from cbjax.text.constraints import Grammars
from cbjax.text.tokenizer import Tokenizer
from cbjax.updates import check_arrays, place

Model = str | os.PathLike[str] | Module | Checkpoint

logger = logging.getLogger("cbjax")

JAX_DEFAULT_FRACTION, AMPLE_FRACTION = 0.75, 0.9

# The model names of the engines that hold device memory now.
_holders: weakref.WeakKeyDictionary[Runner, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Setup:
    """An engine that has no memory yet. `loaded` is a module that the user gave."""

    checkpoint: Checkpoint
    loaded: Module | None
    mesh: Mesh
    config: EngineConfig
    tokenizer: Tokenizer | None
    seeds: random.Random
    grammars: Grammars | None
    workload: Workload | None = None

    @property
    def device(self) -> Any:
        return self.mesh.local_devices[0]

    def intake(self, plan: Plan | None = None) -> Intake:
        """Without a plan, only the model and the user limit the length."""
        max_len = self.config.max_model_len or self.checkpoint.config.max_positions
        limit = max_len, way_to_a_longer_limit(self.config, self.checkpoint.config)
        limit = (plan.max_len, plan.length_limit) if plan else limit
        return Intake(self.checkpoint, self.tokenizer, *limit, self.seeds, self.grammars)

    @outside_any_mesh
    def forecast(self) -> Plan:
        """The plan as it will be, if the weights take what their shapes say."""
        loaded, dtype = self.loaded, self.config.dtype or default_dtype(self.device)
        model = abstract_decoder(self.checkpoint.config, dtype) if loaded is None else loaded
        pairs = zip(*map(jax.tree.leaves, (model, shapes_on(self.mesh, model, dtype))), strict=True)
        return self._plan(device_bytes([like for x, like in pairs if not _is_placed(x, like)]))

    @outside_any_mesh
    def start(self) -> tuple[Runner, Plan]:
        dtype = self.forecast().dtype
        use_persistent_cache()
        if self.loaded is None:
            model: Module = load_weights(self.checkpoint, dtype, self.mesh)
        else:
            check_arrays(self.loaded)
            shapes = shapes_on(self.mesh, self.loaded, dtype)
            model = jax.block_until_ready(jax.tree.map(place, self.loaded, shapes))
        plan = self._plan(incoming=0)
        report(plan, self.device)
        runner = Runner(model, plan, self.mesh)
        _holders[runner] = self.checkpoint.name
        return runner, plan

    def _plan(self, incoming: int) -> Plan:
        # Every process has to arrive at the same plan.
        free = min(from_all_processes(self.mesh, _free_bytes(self.mesh, self.config, incoming)))
        try:
            return resolve(self.config, self.checkpoint.config, self.device, free, self.workload)
        except NoRoomError as error:
            others = (
                f". The engine for {x} holds memory too; close() it" for x in _holders.values()
            )
            raise ValueError("".join([str(error), *others])) from None


@outside_any_mesh
def prepare(
    model: Model,
    config: EngineConfig | None,
    tokenizer: Any = None,
    mesh: Mesh | None = None,
    **fields: Any,
) -> Setup:
    if not isinstance(config, EngineConfig | None):
        raise TypeError(f"config must be an EngineConfig, not {type(config).__name__}")
    config = dataclasses.replace(config or EngineConfig(), **fields)
    _check_compiler_options(config)
    mesh = choose_mesh(mesh, config.tensor_parallel)
    if mesh.size > 1:
        config = dataclasses.replace(config, tensor_parallel=mesh.size)
    checkpoint = _describe(model)
    vocab_size = checkpoint.config.vocab_size
    _check_logits_processors(config, vocab_size)
    loaded: Any = model if isinstance(model, nnx.Module) else None
    if loaded is not None:
        dtype = config.dtype or main_dtype(loaded)
        config = dataclasses.replace(config, dtype=dtype)
        if type(loaded) is not Decoder:
            check_module(shapes_on(mesh, loaded, dtype), dtype)
    tokenizer = checkpoint.tokenizer if tokenizer is None else Tokenizer.given(tokenizer)
    grammars = tokenizer and Grammars(tokenizer, vocab_size, eos_ids(checkpoint, tokenizer))
    gc.collect()  # An engine that is only kept alive by a cycle still holds its pool.
    return Setup(checkpoint, loaded, mesh, config, tokenizer, _seeds(mesh), grammars)


def _describe(model: Model) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, Decoder):
        return model.checkpoint or Checkpoint(model.config)
    if isinstance(model, nnx.Module):
        return Checkpoint(config_of(model), eos_ids=cast(Any, model).spec.eos_token_ids)
    if isinstance(model, str | os.PathLike):
        return Checkpoint.open(model)
    raise TypeError(
        "model must be a Hub id, a folder, or what cbjax.load_model returns, or an NNX module, "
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


def _seeds(mesh: Mesh) -> random.Random:
    """Processes that sample together need the same fresh seeds."""
    fresh = random.SystemRandom()
    first, *_ = from_all_processes(mesh, fresh.getrandbits(63))
    return random.Random(first) if mesh.is_multi_process else fresh


def _is_placed(weight: Any, like: jax.ShapeDtypeStruct) -> bool:
    is_alike = isinstance(weight, jax.Array) and weight.dtype == like.dtype
    return is_alike and weight.sharding.is_equivalent_to(like.sharding, weight.ndim)


def _free_bytes(mesh: Mesh, config: EngineConfig, incoming: int) -> int:
    """On the fullest of this process's devices, once each has `incoming` bytes more."""
    devices, swap_space = mesh.local_devices, config.host_cache_bytes or 0
    if swap_space:
        check_host_cache(devices[0], swap_space, len(devices))
    reported = [free for device in devices if (free := free_bytes(device)) is not None]
    if not reported and config.kv_cache_bytes is None:
        raise ValueError(f"{devices[0].device_kind} does not report its memory; set kv_cache_bytes")
    free = min(reported, default=sys.maxsize)
    if devices[0].platform == "cpu":  # They all share the host's memory.
        free = free // len(devices) - swap_space
    return free - incoming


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
