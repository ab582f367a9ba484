"""Names the programs that an engine can ever need."""

import enum
from typing import NamedTuple, Self

import numpy as np

from cbjax.config import EngineConfig
from cbjax.planning.buckets import Buckets, smallest_holding
from cbjax.planning.plan import Plan, WorkloadBounds
from cbjax.scheduling.sequence import STEP_KINDS


class Variant(enum.IntEnum):
    """Which parts of the sampler a program has. A row gets the same token in any that serves it."""

    GREEDY = 0
    RANDOM = 1  # Temperature and min-p.
    TOP_P = 2  # Top-p too.
    TOP_K = 3  # Only rows that are greedy or have a top-k within the shortlist.
    PENALTIES = 4  # All of those, a larger top-k, penalties, bias, minimum lengths, constraints.
    RANKED = 5  # The likeliest tokens' logprobs too.

    @classmethod
    def serving(cls, needed: np.ndarray) -> Self:
        """The cheapest that serves rows which need these."""
        most = cls(needed.max())
        is_mixed = most == cls.TOP_K and ((needed != most) & (needed != cls.GREEDY)).any()
        return cls(cls.PENALTIES) if is_mixed else most


class ProgramKey(NamedTuple):
    """A program's name: a kind of step and its tokens, or a sampler variant and its rows."""

    kind: str | Variant
    size: int = 0


SET_PAGES = ProgramKey("set_pages")  # For more table entries than a step has room for.
SCORE = ProgramKey("score")  # Prompt logprobs.
LOAD_TOKEN_TABLES, LOAD_HISTORY = ProgramKey("load_token_tables"), ProgramKey("load_history")
LOAD_MASKS = ProgramKey("load_masks")
SAVE_BLOCKS, RESTORE_BLOCKS = ProgramKey("save_blocks"), ProgramKey("restore_blocks")
COPY_STATE = ProgramKey("copy_state")  # A recurrent state, between a request and the cache.
SAVE_STATE, RESTORE_STATE = ProgramKey("save_state"), ProgramKey("restore_state")

# A decode step with drafts is "verify". After its sampler, "commit" brings recurrent states up to
# date. "draft" runs the draft layer after any step.
STEPS = *STEP_KINDS, "verify"


def step_key(kind: str, tokens: int, buckets: Buckets) -> ProgramKey:
    """The program for a step. Mixed ones take any rows, so only the top size has a prefill one."""
    size = smallest_holding(
        buckets.decodes if kind in ("decode", "verify") else buckets.tokens, tokens
    )
    has_prefill = buckets.has_prefill and size == buckets.tokens[-1]
    return ProgramKey("mixed" if kind == "prefill" and not has_prefill else kind, size)


def first_keys(plan: Plan, workload: WorkloadBounds | None) -> list[ProgramKey]:
    """The steps that a workload begins with: its prompts, and then a full batch of decodes.

    One that is unknown is taken to fill the batch.
    """
    workload = workload or WorkloadBounds(plan.max_len, None, plan.max_requests, plan.max_tokens)
    keys = [step_key("prefill", min(workload.prompt_tokens, plan.max_tokens), plan.buckets)]
    if workload.longest_output != 1 and plan.config.decode_fast_path:
        keys.append(step_key("decode", min(workload.samples, plan.buckets.max_rows), plan.buckets))
    return keys


def all_keys(
    config: EngineConfig, buckets: Buckets, is_recurrent: bool = False
) -> list[ProgramKey]:
    verified = [size for size in buckets.decodes if size > 1 and config.speculation != "off"]
    drafted = sorted({*buckets.tokens, *buckets.decodes}) if config.speculation == "mtp" else []
    return [
        *(ProgramKey("mixed", size) for size in buckets.tokens),
        *([ProgramKey("prefill", buckets.tokens[-1])] if buckets.has_prefill else []),
        *(ProgramKey("decode", size) for size in buckets.decodes if config.decode_fast_path),
        *(ProgramKey("verify", size) for size in verified),
        *(ProgramKey("commit", size) for size in verified if is_recurrent),
        *(ProgramKey("draft", size) for size in drafted),
        *(ProgramKey(variant, size) for variant in Variant for size in buckets.sampled),
        SCORE,
        SET_PAGES,
        LOAD_TOKEN_TABLES,
        LOAD_MASKS,
        *([LOAD_HISTORY] if config.logits_processors else []),
        *([SAVE_BLOCKS, RESTORE_BLOCKS] if config.host_cache_bytes else []),
        *([COPY_STATE] if is_recurrent else []),
        *([SAVE_STATE, RESTORE_STATE] if is_recurrent and config.host_cache_bytes else []),
    ]
