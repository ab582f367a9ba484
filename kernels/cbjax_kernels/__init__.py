"""Paged attention, experts and recurrent layers, each with an XLA and a Mosaic GPU back end."""

from cbjax_kernels.attention.api import Backend, mosaic_obstacle, plan_mixed, select_backend
from cbjax_kernels.attention.pool import PagedKV, write_kv
from cbjax_kernels.attention.reference import dense_attention
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Rows, Sinks
from cbjax_kernels.experts.api import mix_experts, mosaic_expert_obstacle
from cbjax_kernels.experts.reference import dense_experts
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights, Routes
from cbjax_kernels.recurrence.api import mosaic_recurrence_obstacle, recur
from cbjax_kernels.recurrence.chunks import dense_recurrence
from cbjax_kernels.recurrence.reference import stepwise_recurrence
from cbjax_kernels.recurrence.spec import Filters, RecurrenceSpec, Signals, States, Values

__all__ = [
    "AttentionSpec",
    "Backend",
    "ExpertSpec",
    "ExpertWeights",
    "Filters",
    "Heads",
    "KeysOrValues",
    "PagedKV",
    "RecurrenceSpec",
    "Routes",
    "Rows",
    "Signals",
    "Sinks",
    "States",
    "Values",
    "dense_attention",
    "dense_experts",
    "dense_recurrence",
    "mix_experts",
    "mosaic_expert_obstacle",
    "mosaic_obstacle",
    "mosaic_recurrence_obstacle",
    "plan_mixed",
    "recur",
    "select_backend",
    "stepwise_recurrence",
    "write_kv",
]
