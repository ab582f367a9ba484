"""The back end in plain XLA, for any device.

Loops make time follow the real lengths and routes, and memory the size of one pass.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

from jax import Array

from cbjax_kernels.attention.spec import AttentionSpec, Heads, Rows
from cbjax_kernels.attention.xla import decode, ragged
from cbjax_kernels.attention.xla.blocks import Tiling
from cbjax_kernels.experts import xla as experts
from cbjax_kernels.experts.spec import ExpertSpec, ExpertWeights
from cbjax_kernels.recurrence import xla as recurrence
from cbjax_kernels.recurrence.spec import Matrices, RecurrenceSpec, Values


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    """Beside attention's tilings, what one pass of the other loops takes.

    Attributes:
        expert_weights: The numbers that the tiles' experts may come to, beyond the first's.
        recurrent_rows: Decodes.
        recurrent_chunks: How many chunks, and the tokens in each.
    """

    decode: Tiling
    ragged: Tiling
    expert_weights: int
    recurrent_rows: int
    recurrent_chunks: tuple[int, int]

    @classmethod
    def for_platform(cls, platform: str) -> Self:
        # A CPU pays for padding, and an accelerator for each pass of a loop.
        if platform == "cpu":
            return cls(Tiling(8, 1, 64), Tiling(2, 64, 64), 0, 2, (1, 32))
        return cls(Tiling(128, 1, 256), Tiling(8, 128, 512), 2**26, 32, (8, 64))

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        work = ragged.plan(spec, self.ragged, rows, tokens, paged=False)
        return functools.partial(ragged.flat_attention, spec, *work)

    def plan_decode(self, spec: AttentionSpec, rows: Rows) -> Callable[..., Heads]:
        return functools.partial(decode.attention, spec, self.decode, decode.plan(spec, rows))

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        work = ragged.plan(spec, self.ragged, rows, tokens, paged=True)
        return functools.partial(ragged.paged_attention, spec, *work)

    def expert_tile(self, spec: ExpertSpec, tokens: int) -> int:
        return experts.tile_size(spec, tokens)

    def experts_a_pass(self, spec: ExpertSpec, hidden: int, tiles: int) -> int:
        return min(1 + self.expert_weights // (3 * hidden * spec.inner), tiles, spec.count)

    def run_experts(
        self, spec: ExpertSpec, size: int, tiles: Array, rows: Array, weights: ExpertWeights
    ) -> Array:
        together = self.experts_a_pass(spec, rows.shape[1], len(tiles))
        return experts.run(spec, together, size, tiles, rows, weights)

    def recur_decode(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return recurrence.decode(spec, self.recurrent_rows, *batch)

    def recur_ragged(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return recurrence.ragged(spec, *self.recurrent_chunks, *batch)
