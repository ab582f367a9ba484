"""Names the programs that an engine can ever need."""

import enum
from typing import NamedTuple

import numpy as np

from cbjax.config import EngineConfig
from cbjax.planning.buckets import Buckets, smallest_holding
from cbjax.planning.plan import Plan, WorkloadBounds


class StepKind(enum.StrEnum):
    """The kinds of forward pass. They differ in how a row's tokens attend."""

    PREFILL = enum.auto()  # No row has a past, so attention does not read the pool.
    DECODE = enum.auto()  # Each row has one token.
    VERIFY = enum.auto()  # Each row has one token, and perhaps drafts behind it.
    MIXED = enum.auto()  # Any rows.


class Variant(enum.IntEnum):
    """The parts of the sampler that a program has. Each gives a row that it serves one token."""

    GREEDY = 0
    RANDOM = 1  # Temperature and min-p.
    TOP_P = 2  # Top-p too.
    TOP_K = 3  # Only rows that are greedy or have a top-k within the shortlist.
    PENALTIES = 4  # All of those, a larger top-k, penalties, bias, minimum lengths, constraints.
    RANKED = 5  # The likeliest tokens' logprobs too.

    @classmethod
    def serving(cls, needed: np.ndarray) -> "Variant":
        """Returns the cheapest variant that serves rows which need these."""
        highest = cls(needed.max())
        if highest != cls.TOP_K:
            return highest
        has_other_filters = ((needed != cls.TOP_K) & (needed != cls.GREEDY)).any()
        return cls.PENALTIES if has_other_filters else cls.TOP_K


class Task(enum.StrEnum):
    """The other programs. All but the first are defined in `execution/features/`."""

    SET_PAGES = enum.auto()  # Uploads more block table entries than a step has room for.
    LOAD_TOKEN_TABLES = enum.auto()
    LOAD_MASKS = enum.auto()
    LOAD_HISTORY = enum.auto()
    LOAD_MODEL_ARGS = enum.auto()
    LOAD_ADAPTER = enum.auto()
    SCORE = enum.auto()  # Computes prompt logprobs.
    POOL = enum.auto()  # Sums prompts' hidden states, for `embed` and `classify`.
    SAVE_BLOCKS = enum.auto()
    RESTORE_BLOCKS = enum.auto()
    COPY_STATE = enum.auto()  # Copies a recurrent state between a sample and the prefix cache.
    SAVE_STATE = enum.auto()
    RESTORE_STATE = enum.auto()
    COMMIT = enum.auto()  # Runs a verify step's accepted tokens into the recurrent states.
    ENCODE_IMAGE = enum.auto()  # Runs the vision tower.
    STAGE_IMAGE = enum.auto()  # Copies an image's vectors to a step's tokens.
    LOAD_IMAGE_LAYOUT = enum.auto()
    DRAFT = enum.auto()  # Runs the draft layer.


class ProgramKey(NamedTuple):
    """A program's name. `size` is a step's tokens, or the sampler's rows."""

    kind: StepKind | Variant | Task
    size: int = 0


def step_key(kind: StepKind, tokens: int, buckets: Buckets) -> ProgramKey:
    """Returns the key of the smallest program that runs such a step."""
    only_decodes = kind in (StepKind.DECODE, StepKind.VERIFY)
    size = smallest_holding(buckets.decodes if only_decodes else buckets.tokens, tokens)
    # A mixed step takes any rows, so only the largest size has a program for prefills.
    has_prefill = buckets.has_prefill and size == buckets.tokens[-1]
    if kind == StepKind.PREFILL and not has_prefill:
        return ProgramKey(StepKind.MIXED, size)
    return ProgramKey(kind, size)


def first_keys(plan: Plan, workload: WorkloadBounds | None) -> list[ProgramKey]:
    """Lists the steps that a workload begins with: its prompts, and then a batch of decodes.

    An unknown workload is taken to fill the batch.
    """
    workload = workload or WorkloadBounds(plan.max_len, None, plan.max_requests, plan.max_tokens)
    prompt_tokens = min(workload.prompt_tokens, plan.max_tokens)
    keys = [step_key(StepKind.PREFILL, prompt_tokens, plan.buckets)]
    if workload.longest_output != 1 and plan.config.decode_fast_path:
        rows = min(workload.samples, plan.buckets.max_rows)
        keys.append(step_key(StepKind.DECODE, rows, plan.buckets))
    return keys


def all_keys(
    config: EngineConfig,
    buckets: Buckets,
    is_recurrent: bool = False,
    has_token_tables: bool = True,
    image_sizes: tuple[int, ...] = (),
) -> list[ProgramKey]:
    """Lists every program of an engine, in the order in which `warmup` compiles them."""
    keys = [ProgramKey(StepKind.MIXED, size) for size in buckets.tokens]
    if buckets.has_prefill:
        keys.append(ProgramKey(StepKind.PREFILL, buckets.tokens[-1]))
    if config.decode_fast_path:
        keys += [ProgramKey(StepKind.DECODE, size) for size in buckets.decodes]
    keys += _keys_for_drafts(config, buckets, is_recurrent)
    keys += [ProgramKey(variant, size) for variant in Variant for size in buckets.sampled]

    tasks = [Task.SCORE, Task.SET_PAGES]
    if has_token_tables:
        tasks += [Task.LOAD_TOKEN_TABLES, Task.LOAD_MASKS]
    if config.model_args or config.max_adapters:
        tasks.append(Task.LOAD_MODEL_ARGS)
    if config.max_adapters:
        tasks.append(Task.LOAD_ADAPTER)
    if config.logits_processors:
        tasks.append(Task.LOAD_HISTORY)
    if config.host_cache_bytes:
        tasks += [Task.SAVE_BLOCKS, Task.RESTORE_BLOCKS]
    if is_recurrent:
        tasks.append(Task.COPY_STATE)
    if is_recurrent and config.host_cache_bytes:
        tasks += [Task.SAVE_STATE, Task.RESTORE_STATE]
    if image_sizes:
        keys += [ProgramKey(Task.ENCODE_IMAGE, size) for size in image_sizes]
        tasks += [Task.STAGE_IMAGE, Task.LOAD_IMAGE_LAYOUT]
    return keys + [ProgramKey(task) for task in tasks]


def keys_without_logits(keys: list[ProgramKey]) -> list[ProgramKey]:
    """Turns the result of `all_keys` into the programs of a model that is only pooled."""
    for_prompts = StepKind.MIXED, StepKind.PREFILL, StepKind.DECODE
    for_sampling = Task.SCORE, Task.LOAD_TOKEN_TABLES, Task.LOAD_MASKS
    steps = [key for key in keys if key.kind in for_prompts]
    tasks = [key for key in keys if isinstance(key.kind, Task) and key.kind not in for_sampling]
    return [*steps, *tasks, ProgramKey(Task.POOL)]


def _keys_for_drafts(
    config: EngineConfig, buckets: Buckets, is_recurrent: bool
) -> list[ProgramKey]:
    if config.speculation == "off":
        return []
    sizes = [size for size in buckets.decodes if size > 1]
    keys = [ProgramKey(StepKind.VERIFY, size) for size in sizes]
    if is_recurrent:
        keys += [ProgramKey(Task.COMMIT, size) for size in sizes]
    if config.speculation == "mtp":
        step_sizes = sorted({*buckets.tokens, *buckets.decodes})
        keys += [ProgramKey(Task.DRAFT, size) for size in step_sizes]
    return keys
