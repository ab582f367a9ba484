"""Fills in a config, choice by choice. An explicit value wins, or is refused with the reason."""

import dataclasses
import functools
import math
from typing import Any

import jax

from cbjax.checkpoints.adapters import Kind
from cbjax.config import FP8, EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.parallel.splits import per_device
from cbjax.planning import buckets
from cbjax.planning.adapter_room import DEFAULT_RANK, Room, adapter_rooms
from cbjax.planning.backends import Backends, Faults, PackedWeights, choose_kernels
from cbjax.planning.budget import Budget, Division
from cbjax.planning.choices import Choices
from cbjax.planning.defaults import (
    COMMAND_BUFFERS,
    GRAPH_COMMANDS,
    STRAIGHT_COMMANDS,
    Defaults,
    for_device,
)
from cbjax.planning.footprint import Footprint, kv_layout
from cbjax.planning.image_room import ImageRoom, tower_sizes
from cbjax.planning.plan import Drafting, Kernels, Limits, Plan, WorkloadBounds
from cbjax.planning.program_keys import all_keys
from cbjax.utils.allocator import FreeMemory, memory_fraction
from cbjax.utils.device import default_dtype
from cbjax.utils.units import format_bytes

MTP_DRAFTS = 3  # Each one reads the head's weight.
SHORTEST_TABLE = 256  # Tokens. Shorter workloads share its programs.


def resolve(
    user: EngineConfig,
    model: DecoderConfig,
    device: jax.Device,
    free: FreeMemory,
    workload: WorkloadBounds | None = None,
    faults: Faults | None = None,
    packed: PackedWeights | None = None,
) -> Plan:
    """Makes an engine's plan. `free` is a device's memory once the weights are on it."""
    choices = Choices(user)
    defaults = for_device(device)
    usual = f"the default on {defaults.name}"
    packed = packed or PackedWeights()
    faults = faults or {}

    # The sizes.
    rooms = _adapter_rooms(choices, model)
    expert_ranks = (room.total_rank for room in rooms if room.kind == Kind.EXPERTS)
    named_rank = user.max_adapters * max(expert_ranks, default=0)
    packed = packed._replace(expert_rank=packed.expert_rank + named_rank)
    model = per_device(model, choices.choose("tensor_parallel", 1, "the default"))
    max_len = _length(choices, model, workload)
    first_limits = _batch_limits(choices, defaults, workload)
    dtype = choices.choose("dtype", default_dtype(device), usual)
    kv_dtype = _kv_dtype(choices, dtype)
    choices.keep("quantization")
    drafting = _speculation(choices, model, defaults)
    if user.speculation != "mtp":
        model = dataclasses.replace(model, draft_layer=None)  # It needs no KV.
    layout = kv_layout(model, choices.choose("page_size", defaults.page_size, usual), kv_dtype)
    choices.choose("host_cache_bytes", 0, "preempted requests are computed again")
    choices.choose("prefix_cache", True, "the default")
    choices.keep("mixed_batches", "scheduler", "logprobs_mode", "weight_version")
    choices.choose("processor_args", {}, "the default")
    choices.choose("model_args", {}, "the default")
    choices.choose("vision", False, "the default")
    max_pixels = model.vision.preprocessing.max_pixels if model.vision else 0
    choices.choose("max_image_pixels", max_pixels, "the checkpoint's" if max_pixels else "no tower")

    # The kernels and the programs.
    kernels = choose_kernels(choices, model, device, dtype, layout, faults, drafting.width, packed)
    choices.keep("decode_fast_path")
    options = {**defaults.compiler_options, **(user.compiler_options or {})}
    whose = f"{usual}, and yours" if user.compiler_options else usual
    choices.settle("compiler_options", options, whose)
    image_sizes = tower_sizes(user, model, max_len)
    has_prefill = _has_prefill(kernels, workload, first_limits)
    choose_buckets = functools.partial(
        _buckets, choices, defaults, drafting, bool(model.recurrences), has_prefill, image_sizes
    )
    choose_buckets(first_limits)  # Again below, if the limits shrink.
    _cuda_graphs(choices, device, options)
    if "loops" in faults:
        _keep_loops_out_of_graphs(choices, options, faults["loops"])
    choices.choose("async_batching", defaults.async_batching, usual)

    # The memory.
    share = _memory_share(choices)
    has_token_tables = workload is None or workload.needs_token_tables
    footprint = Footprint(
        user=user,
        model=model,
        platform=device.platform,
        dtype=dtype,
        layout=layout,
        backends=Backends.of(kernels, device, choices.config),
        max_len=max_len,
        drafting=drafting,
        has_token_tables=has_token_tables,
        counters=kernels.counters,
        adapter_rooms=rooms,
        expert_rank=packed.expert_rank,
    )
    autotuning = footprint.autotuning(first_limits.tokens)
    budget = Budget(user, footprint, free, share, autotuning, workload, defaults.modest_pool)
    division = budget.divide(first_limits)
    _record(choices, budget, first_limits, division)

    held = layout.longest_request(division.blocks, max_len)
    length_limit = way_to_a_longer_limit(user, model)
    if held < budget.longest:
        length_limit = _way_to_a_larger_pool(device, division)
    if held < max_len:
        choices.settle("max_model_len", held, f"the pool holds no more; for more, {length_limit}")
    sizes = choose_buckets(division.limits)
    state = division.blocks * layout.block_bytes + division.overhead.slots
    return Plan(
        config=choices.config,
        dtype=dtype,
        max_len=held,
        max_tokens=division.limits.tokens,
        max_requests=division.limits.requests,
        buckets=sizes,
        drafting=drafting,
        layout=layout,
        blocks=division.blocks,
        kernels=kernels,
        expert_packings=packed.experts,
        float_weights=packed.floats,
        adapter_rooms=rooms,
        swap=footprint.swap_plan(division.blocks, defaults.flops_per_copied_byte),
        images=ImageRoom.of(user, model, max_len, sizes),
        has_token_tables=has_token_tables,
        budget=budget.size,
        overhead=division.overhead,
        autotuning=autotuning,
        largest_program=max(free.largest - state, free.total - free.largest),
        budget_binds=division.blocks < division.wanted,
        length_limit=length_limit,
        reasons=choices.reasons,
    )


def way_to_a_longer_limit(user: EngineConfig, model: DecoderConfig) -> str:
    """Tells a user how to allow longer requests."""
    if user.max_model_len and user.max_model_len < model.max_positions:
        return "raise max_model_len"
    if model.long_context:
        return "give a greater max_model_len, to load_model too if you call that"
    if model.learned_positions:
        return "use a model with more positions"
    return "stretch the model's positions with load_model(config_overrides=...)"


def _way_to_a_larger_pool(device: jax.Device, division: Division) -> str:
    if division.blocks == division.wanted:
        return "raise kv_cache_bytes"
    shares = "max_memory_percent"
    if device.platform == "gpu":
        variable, _ = memory_fraction()
        shares += f" or {variable}"
    return f"raise {shares}, or set max_model_len so that the batch limits shrink"


def _adapter_rooms(choices: Choices, model: DecoderConfig) -> tuple[Room, ...]:
    choices.keep("max_adapters")
    choices.choose("max_adapter_rank", DEFAULT_RANK, "the default")
    choices.choose("adapter_targets", (), "adapters may then have any")
    return adapter_rooms(choices.user, model)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _length(choices: Choices, model: DecoderConfig, workload: WorkloadBounds | None) -> int:
    """Chooses the length that the block table is sized for."""
    length = model.max_positions
    why = "the model's limit"
    if workload and workload.longest:
        rounded = _power_of_two(max(workload.longest, SHORTEST_TABLE))
        if rounded < length:
            length = rounded
            why = f"the workload needs {workload.longest}"
    length = choices.choose("max_model_len", length, why)
    if length > model.max_positions:
        raise ValueError(
            f"max_model_len is {length}, but the model has {model.max_positions} "
            f"positions; lower it, or {way_to_a_longer_limit(choices.user, model)}"
        )
    return length


def _kv_dtype(choices: Choices, dtype: str) -> str:
    kv_dtype = choices.choose("kv_dtype", dtype, "the same as dtype")
    if kv_dtype not in (dtype, FP8):
        raise ValueError(
            f"kv_dtype is {kv_dtype}, but must be {FP8} or the engine's dtype, {dtype}"
        )
    return kv_dtype


def _batch_limits(choices: Choices, defaults: Defaults, workload: WorkloadBounds | None) -> Limits:
    usual = f"the default on {defaults.name}"
    requests = defaults.max_batch_requests
    why = usual
    if workload and _power_of_two(workload.samples) < requests:
        requests = _power_of_two(workload.samples)
        why = f"the workload has {workload.samples}"
    requests = choices.choose("max_batch_requests", requests, why)

    ladder = choices.user.token_buckets
    if not ladder:
        tokens = choices.choose("max_batch_tokens", defaults.max_batch_tokens, usual)
        return Limits(tokens, requests)
    tokens = choices.choose("max_batch_tokens", max(ladder), "the largest of token_buckets")
    if tokens > max(ladder):
        raise ValueError(
            f"max_batch_tokens is {tokens}, but the largest of token_buckets is "
            f"{max(ladder)}; add a larger bucket"
        )
    return Limits(tokens, requests)


def _speculation(choices: Choices, model: DecoderConfig, defaults: Defaults) -> Drafting:
    choices.keep("speculation")
    source = choices.user.speculation
    if source == "mtp" and model.draft_layer is None:
        model.with_draft_layer()  # It refuses a family that never has one.
        raise ValueError(
            "speculation is mtp, but the model has no draft layer; load it with mtp=True"
        )
    usual = defaults.drafting.max_drafts
    if source == "mtp":
        usual = min(usual, MTP_DRAFTS)
    most = choices.choose("max_draft_tokens", usual, f"the default on {defaults.name}")
    return defaults.drafting._replace(max_drafts=0 if source == "off" else most)


def _has_prefill(kernels: Kernels, workload: WorkloadBounds | None, limits: Limits) -> bool:
    """Says whether the largest step gets a program, and a kernel, for prompts with no past."""
    if kernels.attention_names == {"llvm"}:  # That kernel reads the pool as fast.
        return False
    return workload is None or workload.prompt_tokens > limits.tokens // 2


def _buckets(
    choices: Choices,
    defaults: Defaults,
    drafting: Drafting,
    is_recurrent: bool,
    has_prefill: bool,
    image_sizes: tuple[int, ...],
    limits: Limits,
) -> buckets.Buckets:
    """Chooses the buckets, and thins them if they would take too many programs."""
    user = choices.user
    bound = user.max_cached_programs
    usual = buckets.up_to(defaults.token_buckets, limits.tokens)

    def build(ladder: tuple[int, ...]) -> buckets.Buckets:
        rows = drafting.sampled(limits.requests)
        sizes = buckets.Buckets.build(
            ladder, limits.tokens, rows, small_heads=defaults.pays_for_each_row
        )
        if ladder == usual:  # Any other ladder is the user's, or was thinned to their bound.
            sizes = sizes.without_mixed(defaults.decode_only_buckets)
        return dataclasses.replace(sizes, has_prefill=has_prefill)

    def programs(sizes: buckets.Buckets) -> int:
        return len(all_keys(user, sizes, is_recurrent, image_sizes=image_sizes))

    ladder = choices.choose("token_buckets", usual, f"the default on {defaults.name}")
    while bound and programs(build(ladder)) > bound:
        if user.token_buckets or len(ladder) == 1:
            remedy = "raise it, or give fewer" if len(ladder) > 1 else "raise it"
            raise ValueError(
                f"max_cached_programs is {bound}, but the buckets {list(ladder)} take "
                f"{programs(build(ladder))}; {remedy}"
            )
        why = "thinned to fit max_cached_programs"
        ladder = choices.settle("token_buckets", buckets.thinned(ladder), why)
    sizes = build(ladder)
    if defaults.pays_for_each_row and programs(sizes.with_single_row()) <= (bound or math.inf):
        sizes = sizes.with_single_row()
    choices.choose("max_cached_programs", programs(sizes), "all that these buckets take")
    return sizes


def _cuda_graphs(choices: Choices, device: jax.Device, options: dict[str, Any]) -> None:
    obstacle = None
    if device.platform != "gpu":
        obstacle = f"the device is {device.device_kind}"
    elif options.get(COMMAND_BUFFERS) == "":
        obstacle = f"compiler_options empties {COMMAND_BUFFERS}"
    wanted = choices.choose("cuda_graphs", not obstacle, obstacle or "they spare the host launches")
    if wanted and obstacle:
        raise ValueError(f"cuda_graphs is on, but {obstacle}; leave it unset")
    if not wanted and not obstacle:
        if options[COMMAND_BUFFERS] not in (GRAPH_COMMANDS, STRAIGHT_COMMANDS):
            raise ValueError(f"cuda_graphs is off, but compiler_options sets {COMMAND_BUFFERS}")
        choices.settle("compiler_options", options | {COMMAND_BUFFERS: ""}, "cuda_graphs is off")


def _keep_loops_out_of_graphs(choices: Choices, options: dict[str, Any], fault: str) -> None:
    if options[COMMAND_BUFFERS] != GRAPH_COMMANDS:
        raise ValueError(f"{fault}; take WHILE out of {COMMAND_BUFFERS} in compiler_options")
    straight = options | {COMMAND_BUFFERS: STRAIGHT_COMMANDS}
    choices.settle("compiler_options", straight, f"loops stay out of CUDA graphs, as {fault}")


def _memory_share(choices: Choices) -> float:
    if choices.user.logits_processors:
        return choices.choose("max_memory_percent", 0.8, "logits_processors need unknown memory")
    return choices.choose("max_memory_percent", 0.9, "the default")


def _record(choices: Choices, budget: Budget, start: Limits, division: Division) -> None:
    """Writes the division of the memory into the config, with its reasons."""
    for name, before, after in zip(Limits._fields, start, division.limits, strict=True):
        if after < before:
            choices.settle(f"max_batch_{name}", after, f"down from {before}, to spare the pool")
    states = budget.footprint.cached_states(division.limits)
    why = "for sharing prompts" if states else "no state of a recurrent layer is kept"
    choices.choose("max_cached_states", states, why)
    overhead = division.overhead
    if choices.user.kv_cache_bytes:
        why = "as configured, in whole blocks"
    elif division.blocks < division.wanted:
        why = (
            f"what the slots ({format_bytes(overhead.slots)}) and the {overhead.binding_peak} peak "
            f"({format_bytes(overhead.peak)}) leave of {format_bytes(budget.size)}"
        )
    elif budget.pool_cap:
        why = "what the requests can use, within a CPU's allowance for outputs of unknown length"
    else:
        why = "all that the requests can use"
    choices.settle("kv_cache_bytes", division.blocks * budget.footprint.layout.block_bytes, why)
