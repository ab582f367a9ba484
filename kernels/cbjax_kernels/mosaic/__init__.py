"""Pallas Mosaic GPU kernels for Hopper."""

import dataclasses
import functools
from collections.abc import Callable

from cbjax_kernels.mosaic import decode, ragged
from cbjax_kernels.spec import AttentionSpec, Heads, Rows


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
