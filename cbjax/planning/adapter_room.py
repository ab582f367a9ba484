"""The room that an engine keeps for named adapters: a stack for each linear map that takes them."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from cbjax.checkpoints.adapters import Kind, Parts, Projection, choose, projections
from cbjax.config import EngineConfig
from cbjax.models.adapter_stacks import Stack
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import abstract_decoder
from cbjax_kernels import LowRankSpec, Span

DEFAULT_RANK = 16
SLOT_ARG = "cbjax.adapter"  # The entry of `model_args` that has a request's place in the stacks.


class Room(NamedTuple):
    """One adapter's room on one linear map.

    Attributes:
        path: That of the linear map in the decoder.
        shape: That of its weight.
        projections: The parts of each projection that it fuses, by the projection's key.
        rank: The highest rank of each of those.
    """

    path: str
    kind: Kind
    shape: tuple[int, ...]
    projections: tuple[tuple[str, Parts], ...]
    rank: int

    @property
    def total_rank(self) -> int:
        return self.rank * len(self.projections)

    @property
    def rank_axes(self) -> tuple[int, int]:
        """The axes of a stack's `a` and `b` along which the adapters lie."""
        if self.kind == Kind.EXPERTS:
            return 1, len(self.shape) - 1
        return (1, 0) if self.kind == Kind.TABLE else (0, 0)

    def spec(self, adapters: int) -> LowRankSpec:
        spans = (tuple(map(self._span, parts)) for _, parts in self.projections)
        return LowRankSpec(adapters, self.rank, tuple(spans))

    def _span(self, part: tuple[range, ...]) -> Span:
        """Finds a part, which has a range along up to two axes, among the flattened outputs."""
        outputs = self.shape[:-1]
        stride = math.prod(outputs[1:])
        outer = part[0] if part else range(outputs[0])
        if len(part) < 2:
            return Span(outer.start * stride, len(outer) * stride)
        _, inner = part
        width = math.prod(outputs[2:])
        start = outer.start * stride + inner.start * width
        return Span(start, len(inner) * width, len(outer), stride)

    def stack(self, adapters: int, dtype: DTypeLike) -> Stack:
        """Returns the shapes of a stack of this many adapters."""
        rank = adapters * self.total_rank
        *outputs, inputs = self.shape
        shapes: list[tuple[int, ...]] = [(rank, inputs), (rank, math.prod(outputs))]
        if self.kind == Kind.TABLE:
            shapes = [(outputs[0], rank), (rank, inputs)]
        elif self.kind == Kind.EXPERTS:
            shapes = [(outputs[0], rank, inputs), (*outputs, rank)]
        return Stack._make(jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape in shapes)


def adapter_rooms(config: EngineConfig, model: DecoderConfig) -> tuple[Room, ...]:
    """Lists an engine's rooms. An engine without `max_adapters` has none."""
    if not config.max_adapters:
        return ()
    targets = config.adapter_targets and tuple(config.adapter_targets)
    return _rooms(model, targets or None, config.max_adapter_rank or DEFAULT_RANK)


def stacks_of(rooms: Iterable[Room], adapters: int, dtype: DTypeLike) -> dict[str, Stack]:
    """Returns the shapes of the stacks, by the paths of their linear maps."""
    return {room.path: room.stack(adapters, dtype) for room in rooms}


def stack_bytes(rooms: Iterable[Room], adapters: int, dtype: DTypeLike) -> int:
    shapes = jax.tree.leaves(stacks_of(rooms, adapters, dtype))
    return sum(x.size * x.dtype.itemsize for x in shapes)


@functools.lru_cache(4)
def _rooms(model: DecoderConfig, targets: tuple[str, ...] | None, rank: int) -> tuple[Room, ...]:
    # All requests share the vision tower's results, so the tower gets no room.
    text_model = dataclasses.replace(model, vision=None)
    available = projections(abstract_decoder(text_model, "float32"))
    chosen = available if targets is None else choose(available, targets)
    fused: dict[str, list[Projection]] = {x.path: [] for x in chosen}
    for projection in available:
        if projection.path in fused:
            fused[projection.path].append(projection)

    rooms = []
    for path, of_linear in fused.items():
        first = of_linear[0]
        # For one adapter on the experts' gate and up projections together, peft doubles the rank.
        is_doubled = first.kind == Kind.EXPERTS and first.key == "gate_up_proj"
        parts = tuple((x.key, x.parts) for x in of_linear)
        shape = first.linear.weight.shape
        rooms.append(Room(path, first.kind, shape, parts, 2 * rank if is_doubled else rank))
    return tuple(rooms)
