"""Fills in a config, choice by choice. An explicit value wins, or is refused with the reason."""

import dataclasses
import functools
import math
from typing import Any

from cbjax.config import FP8, EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.parallel.splits import per_device
from cbjax.planning import buckets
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
from cbjax.planning.plan import Drafting, Limits, Plan, WorkloadBounds
from cbjax.planning.program_keys import all_keys
from cbjax.utils.allocator import FreeMemory, memory_fraction
from cbjax.utils.device import default_dtype
from cbjax.utils.units import format_bytes

MTP_DRAFTS = 3  # Each one reads the head's weight.
SHORTEST_TABLE = 256  # Tokens. Shorter workloads share its programs.


def resolve(
    user: EngineConfig,
    model: DecoderConfig,
    device: Any,
    free: FreeMemory,
    workload: WorkloadBounds | None = None,
    faults: Faults | None = None,
    packed: PackedWeights | None = None,
) -> Plan:
    """`free` is a device's memory once the weights are on it."""
    choices, defaults = Choices(user), for_device(device)
    usual = f"the default on {defaults.name}"

    model = per_device(model, choices.choose("tensor_parallel", 1, "the default"))
    is_recurrent = bool(model.recurrences)
    max_len = _length(choices, model, workload)
    start = _batch_limits(choices, defaults, workload)
    dtype = choices.choose("dtype", default_dtype(device), usual)
    kv_dtype = _kv_dtype(choices, dtype)
    choices.keep("quantization")
    drafting = _speculation(choices, model, defaults)
    if user.speculation != "mtp":
        model = dataclasses.replace(model, draft_layer=None)  # It needs no KV.
    layout = kv_layout(model, choices.choose("page_size", defaults.page_size, usual), kv_dtype)
    choices.choose("host_cache_bytes", 0, "preempted requests are computed again")
    choices.choose("prefix_cache", True, "the default")
    choices.keep("mixed_batches", "scheduler", "logprobs_mode")
    choices.choose("processor_args", {}, "the default")
    packed = packed or PackedWeights()
    faults = faults or {}
    kernels = choose_kernels(choices, model, device, dtype, layout, faults, drafting.width, packed)
    choices.keep("decode_fast_path")
    options = {**defaults.compiler_options, **(user.compiler_options or {})}
    choices.settle("compiler_options", options, usual + ", and yours" * bool(user.compiler_options))
    has_prefill = kernels.attention_names != {"llvm"}  # That kernel reads the pool as fast.
    choose_buckets = functools.partial(
        _buckets, choices, defaults, drafting, is_recurrent, has_prefill
    )
    choose_buckets(start)  # Again below, if the limits shrink.
    _cuda_graphs(choices, device, options)
    if "loops" in faults:
        _keep_loops_out_of_graphs(choices, options, faults["loops"])
    choices.choose("async_batching", defaults.async_batching, usual)
    share = _memory_share(choices)

    backends = Backends.of(kernels, device, choices.config)
    footprint = Footprint(user, model, device.platform, dtype, layout, backends, max_len, drafting)
    autotuning = footprint.autotuning(start.tokens)
    budget = Budget(user, footprint, free, share, autotuning, workload, defaults.modest_pool)
    division = budget.divide(start)
    _record(choices, budget, start, division)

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
        swap=footprint.swap_plan(division.blocks, defaults.flops_per_copied_byte),
        budget=budget.size,
        overhead=division.overhead,
        autotuning=autotuning,
        largest_program=max(free.largest - state, free.total - free.largest),
        budget_binds=division.blocks < division.wanted,
        length_limit=length_limit,
        reasons=choices.reasons,
    )


def way_to_a_longer_limit(user: EngineConfig, model: DecoderConfig) -> str:
    if user.max_model_len and user.max_model_len < model.max_positions:
        return "raise max_model_len"
    if model.long_context:
        return "give a greater max_model_len, to load_model too if you call that"
    if model.learned_positions:
        return "use a model with more positions"
    return "stretch the model's positions with load_model(config_overrides=...)"


def _way_to_a_larger_pool(device: Any, division: Division) -> str:
    if division.blocks == division.wanted:
        return "raise kv_cache_bytes"
    shares = "max_memory_percent" + f" or {memory_fraction()[0]}" * (device.platform == "gpu")
    return f"raise {shares}, or set max_model_len so that the batch limits shrink"


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _length(choices: Choices, model: DecoderConfig, workload: WorkloadBounds | None) -> int:
    """The length that the block table is sized for."""
    length, why = model.max_positions, "the model's limit"
    longest = workload.longest if workload else None
    if longest and (rounded := _power_of_two(max(longest, SHORTEST_TABLE))) < length:
        length, why = rounded, f"the workload needs {longest}"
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
    usual, ladder = f"the default on {defaults.name}", choices.user.token_buckets
    if workload and (rounded := _power_of_two(workload.samples)) < defaults.max_batch_requests:
        why = f"the workload has {workload.samples}"
        requests = choices.choose("max_batch_requests", rounded, why)
    else:
        requests = choices.choose("max_batch_requests", defaults.max_batch_requests, usual)
    if not ladder:
        return Limits(
            choices.choose("max_batch_tokens", defaults.max_batch_tokens, usual), requests
        )
    tokens = choices.choose("max_batch_tokens", max(ladder), "the largest of token_buckets")
    if tokens > max(ladder):
        raise ValueError(
            f"max_batch_tokens is {tokens}, but the largest of token_buckets is "
            f"{max(ladder)}; add a larger bucket"
        )
    return Limits(tokens, requests)


def _speculation(choices: Choices, model: DecoderConfig, defaults: Defaults) -> Drafting:
    choices.keep("speculation")
    source, usual = choices.user.speculation, defaults.drafting.max_drafts
    if source == "mtp" and model.draft_layer is None:
        model.with_draft_layer()  # It refuses a family that never has one.
        raise ValueError(
            "speculation is mtp, but the model has no draft layer; load it with mtp=True"
        )
    usual = min(usual, MTP_DRAFTS) if source == "mtp" else usual
    most = choices.choose("max_draft_tokens", usual, f"the default on {defaults.name}")
    return defaults.drafting._replace(max_drafts=0 if source == "off" else most)


def _buckets(
    choices: Choices,
    defaults: Defaults,
    drafting: Drafting,
    is_recurrent: bool,
    has_prefill: bool,
    limits: Limits,
) -> buckets.Buckets:
    user, bound = choices.user, choices.user.max_cached_programs

    def build(ladder: tuple[int, ...]) -> buckets.Buckets:
        rows = drafting.sampled(limits.requests)
        sizes = buckets.Buckets.build(
            ladder, limits.tokens, rows, small_heads=defaults.pays_for_each_row
        )
        return dataclasses.replace(sizes, has_prefill=has_prefill)

    def programs(sizes: buckets.Buckets) -> int:
        return len(all_keys(user, sizes, is_recurrent))

    usual = buckets.up_to(defaults.token_buckets, limits.tokens)
    ladder = choices.choose("token_buckets", usual, f"the default on {defaults.name}")
    while bound and programs(build(ladder)) > bound:
        if user.token_buckets or len(ladder) == 1:
            raise ValueError(
                f"max_cached_programs is {bound}, but the buckets {list(ladder)} take "
                f"{programs(build(ladder))}; raise it" + ", or give fewer" * (len(ladder) > 1)
            )
        why = "thinned to fit max_cached_programs"
        ladder = choices.settle("token_buckets", buckets.thinned(ladder), why)
    sizes = build(ladder)
    if defaults.pays_for_each_row and programs(sizes.with_single_row()) <= (bound or math.inf):
        sizes = sizes.with_single_row()
    choices.choose("max_cached_programs", programs(sizes), "all that these buckets take")
    return sizes


def _cuda_graphs(choices: Choices, device: Any, options: dict[str, Any]) -> None:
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
