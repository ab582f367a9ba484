"""Paged attention in plain XLA, for any device.

Loops with a running softmax make time follow the real lengths, and memory the `Tiling`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

from cbjax_kernels.spec import AttentionSpec, Heads, Rows
from cbjax_kernels.xla import decode, ragged
from cbjax_kernels.xla.blocks import Tiling


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    decode: Tiling
    ragged: Tiling

    @classmethod
    def for_platform(cls, platform: str) -> Self:
        # A CPU pays for padding, and an accelerator for each pass of a loop.
        if platform == "cpu":
            return cls(decode=Tiling(8, 1, 64), ragged=Tiling(2, 64, 64))
        return cls(decode=Tiling(128, 1, 256), ragged=Tiling(8, 128, 512))

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        work = ragged.plan(spec, self.ragged, rows, tokens, paged=False)
        return functools.partial(ragged.flat_attention, spec, *work)

    def plan_decode(self, spec: AttentionSpec, rows: Rows) -> Callable[..., Heads]:
        return functools.partial(decode.attention, spec, self.decode, decode.plan(spec, rows))

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        work = ragged.plan(spec, self.ragged, rows, tokens, paged=True)
        return functools.partial(ragged.paged_attention, spec, *work)
