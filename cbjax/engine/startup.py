"""Brings a model onto the device in two stages, so that refusals come before weights are read."""

import contextlib
import dataclasses
import functools
import logging
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
from flax import nnx
from jax.sharding import Mesh

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.kv_scales import kv_scales_for, with_kv_scales
from cbjax.checkpoints.loading import open_model
from cbjax.checkpoints.tokenizer_files import given_tokenizer
from cbjax.checkpoints.vision_settings import takes_images
from cbjax.config import EngineConfig
from cbjax.engine import device_memory
from cbjax.engine.incoming_weights import FromCheckpoint, FromModule, IncomingWeights
from cbjax.engine.input_processor import InputProcessor, eos_ids
from cbjax.engine.named_adapters import AdapterSource, NamedAdapters, read_adapter, with_room_for
from cbjax.engine.replies import Replies
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.programs import Programs
from cbjax.execution.runner import Runner
from cbjax.execution.sampler.processors import check_processors
from cbjax.execution.selfcheck import SelfCheck, fallback_of
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.models.forward import check_module, check_takes_images
from cbjax.models.hook_traces import HookTracer
from cbjax.models.hooks import hooks_of
from cbjax.models.protocol import Module, config_of, main_dtype, without_dropout
from cbjax.parallel.meshes import choose_mesh, from_all_processes, outside_any_mesh
from cbjax.parallel.splits import shapes_on, undeclared_weights
from cbjax.planning.backends import Faults, PackedWeights
from cbjax.planning.budget import NoRoomError
from cbjax.planning.plan import Plan, WorkloadBounds
from cbjax.planning.program_keys import first_keys
from cbjax.planning.resolve import resolve, way_to_a_longer_limit
from cbjax.text.image_files import check_pillow
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.allocator import make_room
from cbjax.utils.device import default_dtype
from cbjax.utils.memory_maps import ROOM_FOR_AN_ENGINE, check_free_maps

T = TypeVar("T")
Model = str | os.PathLike[str] | Module | Checkpoint

logger = logging.getLogger("cbjax")

REPORT_IT = "`cbjax check` prints what a bug report needs"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """All that an engine is built from, before it takes any memory. `prepare` makes one.

    Attributes:
        loaded: The module that the user gave, if the weights do not come from the checkpoint.
        workload: Bounds on all the requests, if they are known ahead.
    """

    checkpoint: Checkpoint
    loaded: Module | None
    mesh: Mesh
    config: EngineConfig
    tokenizer: Tokenizer | None
    replies: Replies | None
    seeds: random.Random
    adapters: NamedAdapters
    workload: WorkloadBounds | None = None

    @property
    def device(self) -> jax.Device:
        return self.mesh.local_devices[0]

    def for_images(self) -> "Setup":
        """Turns `vision` on for prompts that have images, if it is unset and the model has it."""
        can_load_tower = self.loaded is None and takes_images(self.checkpoint.settings)
        if self.config.vision is not None or not can_load_tower:
            return self
        config = dataclasses.replace(self.config, vision=True)
        return dataclasses.replace(self, config=config, checkpoint=self.checkpoint.with_vision())

    def input_processor(self, plan: Plan | None = None) -> InputProcessor:
        """Makes an input processor. Without a plan, only the model and the user limit lengths."""
        if plan:
            max_len = plan.max_len
            length_limit = plan.length_limit
        else:
            max_len = self.config.max_model_len or self.checkpoint.config.max_positions
            length_limit = way_to_a_longer_limit(self.config, self.checkpoint.config)
        return InputProcessor(
            checkpoint=self.checkpoint,
            config=self.config,
            tokenizer=self.tokenizer,
            replies=self.replies,
            max_len=max_len,
            length_limit=length_limit,
            seeds=self.seeds,
            adapters=self.adapters,
        )

    @outside_any_mesh
    def forecast(self) -> Plan:
        """Returns the plan as it will be, if the weights take what their shapes say."""
        return self._plan(self._incoming.shapes, self._incoming.incoming_bytes)

    @outside_any_mesh
    def start(self) -> tuple[Runner, Plan]:
        """Loads the weights, checks the kernels, makes the plan and allocates the pool."""
        check_free_maps(ROOM_FOR_AN_ENGINE)
        incoming = self._incoming.for_plan(self.forecast())
        forecast = self._plan(incoming.shapes, incoming.incoming_bytes)
        use_persistent_cache()
        for device in self.mesh.local_devices:
            make_room(device, incoming.incoming_bytes)

        check = SelfCheck(self.checkpoint.config, self.mesh)
        has_loaded = threading.Event()
        work = functools.partial(self._work_ahead, check, incoming.shapes, forecast, has_loaded)
        with _meanwhile(work) as ahead:
            try:
                model = self._with_kv_scales(incoming.load(), forecast)
            finally:
                has_loaded.set()

        plan = self._checked_plan(model, incoming.reserved_bytes, check)
        model, weights = incoming.held(model, plan)
        weights.version = self.config.weight_version
        self._report(model, plan)
        runner = Runner(model, weights, plan, self.mesh)
        if compiled := ahead.result():
            runner.programs.adopt(compiled)
        device_memory.holders[runner] = self.checkpoint.name
        return runner, plan

    @functools.cached_property
    def _incoming(self) -> IncomingWeights:
        dtype = str(self.config.dtype or default_dtype(self.device))
        if self.loaded is None:
            return FromCheckpoint(self.checkpoint, self.mesh, dtype, self.config.quantization)
        return FromModule(self.loaded, self.mesh, dtype, self.config.quantization)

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

    def _with_kv_scales(self, model: Module, plan: Plan) -> Module:
        """Gives a decoder its checkpoint's scales of K and V, if the pool is in FP8."""
        if not plan.has_fp8_pool or not isinstance(model, Decoder):
            return model
        scales = kv_scales_for(model.config, self.checkpoint.kv_scales)
        return with_kv_scales(model, scales, self.mesh) if scales else model

    def _checked_plan(self, model: Module, reserved_bytes: int, check: SelfCheck) -> Plan:
        """Makes the plan for the loaded weights, without any kernel that fails its self-check."""
        plan = self._plan(model, reserved_bytes)
        faults = check.faults(plan)
        if not faults:
            return plan
        plan = self._plan(model, reserved_bytes, faults)
        for part, fault in faults.items():
            logger.warning(f"{fallback_of(part)}, since {fault}; {REPORT_IT}")
        return plan

    def _plan(self, model: Module, incoming_bytes: int, faults: Faults | None = None) -> Plan:
        free = device_memory.free_for_planning(self.mesh, self.config, incoming_bytes)
        packed = PackedWeights.of(model, self.mesh)
        sizes = self.checkpoint.config
        try:
            return resolve(self.config, sizes, self.device, free, self.workload, faults, packed)
        except NoRoomError as error:
            raise ValueError(f"{error}{device_memory.advice_on_holders()}") from None

    def _report(self, model: Module, plan: Plan) -> None:
        for reason in plan.reasons:
            logger.info(reason)
        device_memory.report_small_pool(plan, self.device)
        is_split_by_us = self.mesh.size > 1 and isinstance(model, Decoder)
        if is_split_by_us and (names := undeclared_weights(cast(Decoder, model))):
            logger.warning(f"{names[0]} does not declare how it splits; make it with `param`")


@outside_any_mesh
def prepare(
    model: Model,
    config: EngineConfig | None,
    tokenizer: object = None,
    mesh: Mesh | None = None,
    **fields: Any,
) -> Setup:
    """Checks an engine's arguments, and opens its checkpoint. It reads no weights."""
    config = _with_fields(config, fields)
    mesh = choose_mesh(mesh, config.tensor_parallel)
    _check_compiler_options(config)
    if mesh.size > 1:
        config = dataclasses.replace(config, tensor_parallel=mesh.size)
    checkpoint = _describe(model, config)
    vocab_size = checkpoint.config.vocab_size
    check_processors(config, vocab_size)
    if config.speculation != "off":
        checkpoint.config.check_generates()

    loaded = cast(Module, model) if isinstance(model, nnx.Module) else None
    if config.vision:
        check_pillow()
    if loaded is not None:
        config = dataclasses.replace(config, dtype=config.dtype or main_dtype(loaded))
        config = _with_vision_of(loaded, config)
        _check_loaded(loaded, config, mesh)
    dtype = str(config.dtype or default_dtype(mesh.local_devices[0]))
    adapters = NamedAdapters(checkpoint, config, dtype)
    if loaded is not None:
        adapters.check_model(loaded)
    elif config.model_args:  # Only a layer that was edited can read them.
        check_module(abstract_decoder(checkpoint.config, dtype), dtype, config.model_args)
    chosen = checkpoint.tokenizer if tokenizer is None else given_tokenizer(tokenizer)
    replies = Replies(chosen, vocab_size, eos_ids(checkpoint, chosen)) if chosen else None
    device_memory.release_dropped_engines()
    return Setup(
        checkpoint=checkpoint,
        loaded=loaded,
        mesh=mesh,
        config=config,
        tokenizer=chosen,
        replies=replies,
        seeds=_seeds(mesh),
        adapters=adapters,
    )


def prepare_with_adapters(
    checkpoint: Checkpoint, config: EngineConfig, sources: Mapping[str, AdapterSource]
) -> Setup:
    """`prepare` for an engine with these named adapters, and by default with room for no others."""
    adapters = {name: read_adapter(source, checkpoint) for name, source in sources.items()}
    setup = prepare(checkpoint, with_room_for(config, adapters))
    for name, factors in adapters.items():
        setup.adapters.add_factors(name, factors)
    return setup


def _with_fields(config: EngineConfig | None, fields: dict[str, Any]) -> EngineConfig:
    if not isinstance(config, EngineConfig | None):
        raise TypeError(f"config must be an EngineConfig, not {type(config).__name__}")
    config = config or EngineConfig()
    if "dtype" in fields and config.kv_dtype == config.dtype:  # As in another engine's config.
        fields = {"kv_dtype": None} | fields
    return dataclasses.replace(config, **fields)


def _describe(model: Model, config: EngineConfig) -> Checkpoint:
    """Returns a model's checkpoint. A module keeps its config, since its user may train it."""
    if isinstance(model, Decoder):
        checkpoint = model.checkpoint or Checkpoint(model.config)
        is_edited = checkpoint.config != model.config
        return checkpoint.changed(config=model.config) if is_edited else checkpoint
    if isinstance(model, nnx.Module):
        return Checkpoint(config_of(model), eos_ids=cast(Any, model).spec.eos_token_ids)
    if isinstance(model, str | os.PathLike):
        model = open_model(model)
    if not isinstance(model, Checkpoint):
        raise TypeError(
            "model must be a Hub id, a folder, or what cbjax.load_model returns, or an NNX module, "
            f"not {type(model).__name__}"
        )
    checkpoint = model.for_length(config.max_model_len)
    checkpoint = checkpoint.with_vision() if config.vision else checkpoint
    return checkpoint.with_draft_layer() if config.speculation == "mtp" else checkpoint


def _with_vision_of(model: Module, config: EngineConfig) -> EngineConfig:
    """Turns `vision` on for a module that has its tower, unless the user has turned it off."""
    has_tower = config_of(model).vision is not None
    if config.vision and not has_tower:
        raise ValueError("vision is set, but the model has no tower; load it with vision=True")
    if not has_tower or config.vision is False:
        return config
    check_takes_images(model)
    return dataclasses.replace(config, vision=True)


def _check_loaded(model: Module, config: EngineConfig, mesh: Mesh) -> None:
    if config.quantization == "fp8" and not isinstance(model, Decoder):
        raise ValueError(
            f"quantization is fp8, but cbjax does not know the projections of a "
            f"{type(model).__name__}; leave it unset"
        )
    has_users_code = type(model) is not Decoder or bool(hooks_of(model))
    if has_users_code or config.model_args:
        dtype = str(config.dtype)
        shapes = without_dropout(shapes_on(mesh, model, dtype))
        HookTracer(shapes, config).check()
        check_module(shapes, dtype, config.model_args or {})


def _check_compiler_options(config: EngineConfig) -> None:
    if config.compiler_options:
        try:
            jax.jit(lambda: 0).lower().compile(dict(config.compiler_options))
        except (jax.errors.JaxRuntimeError, TypeError) as error:
            raise ValueError(f"XLA refuses compiler_options: {error}") from error


def _seeds(mesh: Mesh) -> random.Random:
    """Returns a source of fresh seeds. Processes that sample together get the same ones."""
    fresh = random.SystemRandom()
    first, *_ = from_all_processes(mesh, fresh.getrandbits(63))
    return random.Random(first) if mesh.is_multi_process else fresh


@contextlib.contextmanager
def _meanwhile(work: Callable[[], T]) -> Iterator[Future[T]]:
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
