"""Matmuls; and paged attention, experts and recurrent layers, in XLA, Mosaic GPU and LLVM."""

from cbjax_kernels.attention.api import (
    AttentionBackend,
    CombinedAttention,
    FusingBackend,
    attention_backend,
    plan_mixed,
    plan_short,
)
from cbjax_kernels.attention.blockwise import blockwise_attention
from cbjax_kernels.attention.pool import (
    NUM_COUNTERS,
    Attended,
    NewTokens,
    PagedKV,
    Rotation,
    as_stored,
    write_kv,
)
from cbjax_kernels.attention.reference import dense_attention
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Sinks
from cbjax_kernels.cards import mosaic_obstacle
from cbjax_kernels.cpus import llvm_obstacle
from cbjax_kernels.experts.api import ExpertBackend, expert_backend, mix_experts
from cbjax_kernels.experts.lora import ExpertLora, LowRank, adapted_workspace, mix_adapted_experts
from cbjax_kernels.experts.reference import dense_experts
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights, Routes
from cbjax_kernels.matmuls.api import MatmulBackend, add_low_rank, matmul, matmul_backend
from cbjax_kernels.matmuls.low_rank import LowRankSpec, Span
from cbjax_kernels.matmuls.spec import FloatSpec, MatmulSpec
from cbjax_kernels.packed import Packed, Packing, Weight
from cbjax_kernels.recurrence.api import RecurrenceBackend, recur, recurrence_backend
from cbjax_kernels.recurrence.chunks import dense_recurrence
from cbjax_kernels.recurrence.drafts import recur_drafts
from cbjax_kernels.recurrence.reference import stepwise_recurrence
from cbjax_kernels.recurrence.spec import Filters, RecurrenceSpec, Signals, States, Values
from cbjax_kernels.reductions.api import rowwise, rowwise_backend
from cbjax_kernels.rows import Load, Rows

__all__ = [
    "NUM_COUNTERS",
    "Attended",
    "AttentionBackend",
    "AttentionSpec",
    "CombinedAttention",
    "ExpertBackend",
    "ExpertLora",
    "ExpertSpec",
    "ExpertWeights",
    "Filters",
    "FloatSpec",
    "FusingBackend",
    "Heads",
    "KeysOrValues",
    "Load",
    "LowRank",
    "LowRankSpec",
    "MatmulBackend",
    "MatmulSpec",
    "NewTokens",
    "Packed",
    "Packing",
    "PagedKV",
    "RecurrenceBackend",
    "RecurrenceSpec",
    "Rotation",
    "Routes",
    "Rows",
    "Signals",
    "Sinks",
    "Span",
    "States",
    "Values",
    "Weight",
    "adapted_workspace",
    "add_low_rank",
    "as_stored",
    "attention_backend",
    "blockwise_attention",
    "dense_attention",
    "dense_experts",
    "dense_recurrence",
    "expert_backend",
    "llvm_obstacle",
    "matmul",
    "matmul_backend",
    "mix_adapted_experts",
    "mix_experts",
    "mosaic_obstacle",
    "plan_mixed",
    "plan_short",
    "recur",
    "recur_drafts",
    "recurrence_backend",
    "rowwise",
    "rowwise_backend",
    "stepwise_recurrence",
    "write_kv",
]
