"""Brings a model onto the device in two stages, so that refusals come before weights are read."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import jax
from flax import nnx
from jax.sharding import Mesh

from cbjax.checkpoints.assembly import place
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.kv_scales import kv_scales_for, with_kv_scales
from cbjax.checkpoints.narrow import narrowed, widened
from cbjax.checkpoints.tokenizer_files import given_tokenizer
from cbjax.checkpoints.weights import declared_shapes, load_weights
from cbjax.config import EngineConfig
from cbjax.engine.input_processor import InputProcessor, eos_ids
from cbjax.engine.weight_updates import check_arrays
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.programs import Programs
from cbjax.execution.runner import Runner
from cbjax.execution.sampler.processors import check_processors
from cbjax.execution.selfcheck import SelfCheck, fallback_of
from cbjax.execution.weights import NarrowWeights, Weights
from cbjax.models.decoder import Decoder
from cbjax.models.packing import repacked
from cbjax.models.protocol import (
    Module,
    check_module,
    config_of,
    main_dtype,
    named_weights,
    with_weights,
)
from cbjax.parallel.meshes import choose_mesh, from_all_processes, outside_any_mesh
from cbjax.parallel.splits import device_bytes, shapes_on, undeclared_weights
from cbjax.planning.backends import Faults, PackedWeights
from cbjax.planning.budget import NoRoomError
from cbjax.planning.plan import Plan, WorkloadBounds
from cbjax.planning.program_keys import first_keys
from cbjax.planning.resolve import resolve, way_to_a_longer_limit
from cbjax.text.constraints.grammars import Grammars
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.allocator import FreeMemory, free_memory, make_room, memory_fraction
from cbjax.utils.device import check_host_cache, default_dtype
from cbjax.utils.memory_maps import ROOM_FOR_AN_ENGINE, check_free_maps
from cbjax.utils.units import format_bytes
from cbjax_kernels.packed import packing_of

Model = str | os.PathLike[str] | Module | Checkpoint

logger = logging.getLogger("cbjax")

JAX_DEFAULT_FRACTION, AMPLE_FRACTION = 0.75, 0.9
GROWING_ALLOCATOR = 0, 12, 1  # The version of JAX from which it can grow past its fraction.
MOSTLY_WHOLE = 0.7  # Of the free memory, in one block.
REPORT_IT = "`cbjax check` prints what a bug report needs"

# The model names of the engines that hold device memory now.
_holders: weakref.WeakKeyDictionary[Runner, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that an engine is built from, before it takes any memory.

    `loaded` is a module that the user gave.
    """

    checkpoint: Checkpoint
    loaded: Module | None
    mesh: Mesh
    config: EngineConfig
    tokenizer: Tokenizer | None
    seeds: random.Random
    grammars: Grammars | None
    workload: WorkloadBounds | None = None

    @property
    def device(self) -> Any:
        return self.mesh.local_devices[0]

    def input_processor(self, plan: Plan | None = None) -> InputProcessor:
        """Without a plan, only the model and the user limit the length."""
        max_len = self.config.max_model_len or self.checkpoint.config.max_positions
        limit = max_len, way_to_a_longer_limit(self.config, self.checkpoint.config)
        limit = (plan.max_len, plan.length_limit) if plan else limit
        names = tuple(self.config.processor_args or ())
        return InputProcessor(
            self.checkpoint, self.tokenizer, *limit, self.seeds, self.grammars, names
        )

    @outside_any_mesh
    def forecast(self) -> Plan:
        """The plan as it will be, if the weights take what their shapes say."""
        return self._plan(self._shapes, self._incoming_bytes)

    @outside_any_mesh
    def start(self) -> tuple[Runner, Plan]:
        check_free_maps(ROOM_FOR_AN_ENGINE)
        incoming = self._incoming_bytes
        shapes = self._shapes
        forecast = self._plan(shapes, incoming)
        is_narrow = self._may_be_narrow(forecast)
        if is_narrow:
            shapes = narrowed(cast(Decoder, shapes), self.checkpoint.packed().headers)
            forecast = self._plan(shapes, incoming)
        use_persistent_cache()
        for device in self.mesh.local_devices:
            make_room(device, incoming)
        check, has_loaded = SelfCheck(self.checkpoint.config, self.mesh), threading.Event()
        work = functools.partial(self._work_ahead, check, shapes, forecast, has_loaded)
        with _meanwhile(work) as ahead:
            try:
                model = self._load(forecast, is_narrow)
            finally:
                has_loaded.set()
        # The plan keeps room to widen the weights.
        reserved = incoming - device_bytes(shapes) if is_narrow else 0
        plan = self._plan(model, reserved)
        if faults := check.faults(plan):
            plan = self._plan(model, reserved, faults)
            for part, fault in faults.items():
                logger.warning(f"{fallback_of(part)}, since {fault}; {REPORT_IT}")
        if is_narrow and not self._may_be_narrow(plan):
            model, is_narrow = widened(cast(Decoder, model)), False
        report(plan, self.device)
        if (
            self.mesh.size > 1
            and isinstance(model, Decoder)
            and (names := undeclared_weights(model))
        ):
            logger.warning(f"{names[0]} does not declare how it splits; make it with `param`")
        weights = (NarrowWeights if is_narrow else Weights)(jax.tree.leaves(model))
        runner = Runner(model, weights, plan, self.mesh)
        if compiled := ahead.result():
            runner.programs.adopt(compiled)
        _holders[runner] = self.checkpoint.name
        return runner, plan

    def _may_be_narrow(self, plan: Plan) -> bool:
        """Whether weights that are stored in 16 bits can stay so. A module's are its user's."""
        return self.loaded is None and plan.dtype == "float32" and plan.kernels.widen_weights

    def _work_ahead(
        self, check: SelfCheck, shapes: Module, forecast: Plan, has_loaded: threading.Event
    ) -> Programs | None:
        """Checks the kernels and compiles the first steps, while the weights load."""
        if check.local_faults(forecast) or self.loaded is not None:
            return None
        programs = Programs(shapes, forecast, self.mesh)
        keys = first_keys(forecast, self.workload)
        if self.workload is not None:
            programs.compile_ahead(keys)
            return programs
        for key in keys:  # Without a workload they are guesses, for which the load does not wait.
            if not has_loaded.is_set():
                programs.compile_ahead([key])
        return programs

    @property
    def _dtype(self) -> Any:
        return self.config.dtype or default_dtype(self.device)

    @functools.cached_property
    def _shapes(self) -> Module:
        """Those of the engine's model. For a checkpoint, they are what its config declares."""
        model, quantization = self.loaded, self.config.quantization
        if model is None:
            model = declared_shapes(self.checkpoint, self._dtype, quantization)
        elif isinstance(model, Decoder):
            model = repacked(model, quantization)
        return shapes_on(self.mesh, model, self._dtype)

    @functools.cached_property
    def _incoming_bytes(self) -> int:
        """What each device has yet to receive of the weights."""
        if self.loaded is None:
            return device_bytes(self._shapes)
        return device_bytes([like for x, like in self._given() if not _is_placed(x, like)])

    def _given(self) -> Iterator[tuple[Any, Any]]:
        """Each weight of the user's module, and its shapes in the engine."""
        weights, shapes = named_weights(self.loaded), named_weights(self._shapes)
        return zip(weights.values(), shapes.values(), strict=True)

    def _load(self, plan: Plan, is_narrow: bool) -> Module:
        model: Module
        if self.loaded is None:
            quantization = self.config.quantization
            model = load_weights(self.checkpoint, plan.dtype, self.mesh, quantization, is_narrow)
        else:
            check_arrays(self.loaded)
            placed = [jax.block_until_ready(place(x, like)) for x, like in self._given()]
            model = with_weights(self._shapes, placed)
        if not plan.has_fp8_pool or not isinstance(model, Decoder):
            return model
        scales = kv_scales_for(model.config, self.checkpoint.kv_scales)
        return with_kv_scales(model, scales, self.mesh) if scales else model

    def _plan(self, weights: Module, incoming: int, faults: Faults | None = None) -> Plan:
        # Every process has to arrive at the same plan.
        own = _free_memory(self.mesh, self.config).less(incoming)
        free = FreeMemory._make(min(from_all_processes(self.mesh, size)) for size in own)
        model, packed = self.checkpoint.config, PackedWeights.of(weights, self.mesh)
        try:
            return resolve(self.config, model, self.device, free, self.workload, faults, packed)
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
    config = config or EngineConfig()
    if "dtype" in fields and config.kv_dtype == config.dtype:  # As in another engine's config.
        fields.setdefault("kv_dtype", None)
    config = dataclasses.replace(config, **fields)
    mesh = choose_mesh(mesh, config.tensor_parallel)
    _check_compiler_options(config)
    if mesh.size > 1:
        config = dataclasses.replace(config, tensor_parallel=mesh.size)
    checkpoint = _describe(model)
    if not isinstance(model, nnx.Module):  # A module has to stay the one that its user trains.
        checkpoint = checkpoint.for_length(config.max_model_len)
        checkpoint = checkpoint.with_draft_layer() if config.speculation == "mtp" else checkpoint
    vocab_size = checkpoint.config.vocab_size
    check_processors(config, vocab_size)
    loaded: Any = model if isinstance(model, nnx.Module) else None
    if loaded is not None:
        dtype = config.dtype or main_dtype(loaded)
        config = dataclasses.replace(config, dtype=dtype)
        if config.quantization == "fp8" and not isinstance(loaded, Decoder):
            raise ValueError(
                f"quantization is fp8, but cbjax does not know the projections of a "
                f"{type(loaded).__name__}; leave it unset"
            )
        if type(loaded) is not Decoder:
            check_module(shapes_on(mesh, loaded, dtype), dtype)
    tokenizer = checkpoint.tokenizer if tokenizer is None else given_tokenizer(tokenizer)
    grammars = tokenizer and Grammars(tokenizer, vocab_size, eos_ids(checkpoint, tokenizer))
    if _holders:  # An engine that is only kept alive by a cycle still holds its pool.
        gc.collect()
    return Setup(checkpoint, loaded, mesh, config, tokenizer, _seeds(mesh), grammars)


def _describe(model: Model) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, Decoder):
        checkpoint = model.checkpoint or Checkpoint(model.config)
        if checkpoint.config == model.config:
            return checkpoint
        return checkpoint.changed(config=model.config)  # As its user has changed it.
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


def _seeds(mesh: Mesh) -> random.Random:
    """Processes that sample together need the same fresh seeds."""
    fresh = random.SystemRandom()
    first, *_ = from_all_processes(mesh, fresh.getrandbits(63))
    return random.Random(first) if mesh.is_multi_process else fresh


def _is_placed(weight: Any, like: Any) -> bool:
    if packing_of(weight) or packing_of(like):
        parts = map(_is_placed, jax.tree.leaves(weight), jax.tree.leaves(like))
        return packing_of(weight) == packing_of(like) and all(parts)
    is_alike = isinstance(weight, jax.Array) and weight.dtype == like.dtype
    return is_alike and weight.sharding.is_equivalent_to(like.sharding, weight.ndim)


@contextlib.contextmanager
def _meanwhile(work: Callable[[], Any]) -> Iterator[Future[Any]]:
    """Runs `work` on another thread, and waits for it unless the block fails by itself."""
    thread = ThreadPoolExecutor(1, "cbjax-start")
    done = thread.submit(work)
    thread.shutdown(wait=False)
    try:
        yield done
    except jax.errors.JaxRuntimeError:
        done.result()  # A kernel that crashes fails all work on its device, and `work` names it.
        raise
    done.result()


def _free_memory(mesh: Mesh, config: EngineConfig) -> FreeMemory:
    """On the fullest of this process's devices."""
    devices, swap_space = mesh.local_devices, config.host_cache_bytes or 0
    if swap_space:
        check_host_cache(devices[0], swap_space, len(devices))
    reported = [free for device in devices if (free := free_memory(device))]
    if not reported and config.kv_cache_bytes is None:
        raise ValueError(f"{devices[0].device_kind} does not report its memory; set kv_cache_bytes")
    if not reported:
        return FreeMemory.unsplit(sys.maxsize)
    free = FreeMemory._make(map(min, zip(*reported, strict=True)))
    if devices[0].platform == "cpu":  # They all share the host's memory.
        return FreeMemory.unsplit(free.total // len(devices) - swap_space)
    return free


def report(plan: Plan, device: Any) -> None:
    """Logs the plan's choices, and says so if the way that JAX allocates keeps the pool small."""
    for reason in plan.reasons:
        logger.info(reason)
    name, chosen = memory_fraction()
    if device.platform != "gpu" or not plan.budget_binds or (chosen or 0) >= AMPLE_FRACTION:
        return
    if chosen or jax.__version_info__ < GROWING_ALLOCATOR:
        cause = f"JAX may use only {chosen or JAX_DEFAULT_FRACTION:.0%} of the card"
    elif (free := free_memory(device)) and free.largest < MOSTLY_WHOLE * free.total:
        cause = "earlier arrays split the card's free memory"
    else:
        return
    logger.log(
        logging.INFO if chosen else logging.WARNING,  # For those who may not know the setting.
        f"{cause}, which limits the KV pool to {format_bytes(plan.pool_bytes)}; "
        f"for more, set {name}=0.95 before JAX starts",
    )
