"""Pallas Mosaic GPU kernels for Hopper."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from cbjax_kernels.attention.mosaic import decode, ragged
from cbjax_kernels.attention.spec import AttentionSpec, Heads, Rows
from cbjax_kernels.experts import mosaic as experts
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights
from cbjax_kernels.recurrence import mosaic as recurrence
from cbjax_kernels.recurrence.spec import Matrices, RecurrenceSpec, Values
from cbjax_kernels.xla import XlaBackend


@dataclasses.dataclass(frozen=True)
class MosaicBackend:
    multiprocessors: int

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        tiles = ragged.plan(spec, rows, tokens, paged=False)
        return functools.partial(ragged.flat_attention, spec, tiles)

    def plan_decode(self, spec: AttentionSpec, rows: Rows) -> Callable[..., Heads]:
        work = decode.plan(spec, self.multiprocessors, rows)
        return functools.partial(decode.attention, spec, work)

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        tiles = ragged.plan(spec, rows, tokens, paged=True)
        return functools.partial(ragged.paged_attention, spec, tiles)

    def expert_tile(self, spec: ExpertSpec, tokens: int) -> int:
        return experts.tile_size(spec, tokens)

    def run_experts(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        return experts.run(spec, size, tiles, rows, weights)

    def recur_decode(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return recurrence.decode(spec, *batch)

    def recur_ragged(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        """There is no kernel for prompts, whose chunks are matmuls."""
        return XlaBackend.for_platform("gpu").recur_ragged(spec, *batch)
