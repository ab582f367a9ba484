"""`vision`: runs the tower ahead of a step, and puts its results beside the step's tokens.

The tower encodes a whole image into a ring on the device, where later chunks and the prompt's other
samples find the vectors. An image that has left the ring is encoded again.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cbjax.execution.batch import NO_SLOT
from cbjax.execution.features.feature import Feature
from cbjax.execution.image_state import ImageLayout
from cbjax.execution.placement import Placement
from cbjax.execution.program import Leaves, Program, shaped
from cbjax.execution.state import State
from cbjax.images import PromptImage, rotary_shifts, shift_behind
from cbjax.models.config import DecoderConfig
from cbjax.models.image_inputs import ImageInputs
from cbjax.models.vision import CHANNELS, ImageTokens
from cbjax.planning.buckets import smallest_holding
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import ProgramKey, Task
from cbjax.request import Sample
from cbjax.scheduling.sequence import ScheduledStep
from cbjax_kernels.indexing import put, take

if TYPE_CHECKING:
    from cbjax.execution.builder import ProgramBuilder
    from cbjax.execution.runner import Runner

LOAD_LAYOUT = ProgramKey(Task.LOAD_IMAGE_LAYOUT)
STAGE = ProgramKey(Task.STAGE_IMAGE)
NOT_SHOWN = -1


class Images(Feature):
    """The feature that fills `State.images`."""

    def __init__(self, plan: Plan, config: DecoderConfig) -> None:
        super().__init__(plan, config)
        assert plan.images is not None
        self._room = plan.images
        self._slot_shifts = np.zeros(plan.max_requests, np.int32)
        self._is_layout_stale = True
        self._num_encoded = 0  # The tokens that have ever entered the ring.
        self._starts: dict[bytes, int] = {}  # That count before each image in the ring, in order.

    def programs(self, builder: ProgramBuilder) -> dict[ProgramKey, Program]:
        def encode(
            weights: Leaves, state: State, tokens: ImageTokens, rows: Array
        ) -> tuple[State, None]:
            assert state.images is not None
            vectors = builder.model_with(weights).visual(tokens).astype(state.hidden.dtype)
            cache = put(state.images.cache, rows, vectors.view(state.images.cache.dtype))
            return state._replace(images=state.images._replace(cache=cache)), None

        assert builder.state.images is not None
        programs = {
            LOAD_LAYOUT: Program(load_layout, (builder.state.images.layout,)),
            STAGE: Program(stage, (shaped((self._room.step_tokens,)),)),
        }
        side = self._room.tower.token_side
        for size in self._room.sizes:
            squares = shaped((size, side, side, CHANNELS), np.uint8)
            tokens = ImageTokens(squares, shaped((size, 2)), shaped((size, 2)), shaped((size,)))
            key = ProgramKey(Task.ENCODE_IMAGE, size)
            programs[key] = Program(encode, (tokens, shaped((size,))))
        return programs

    def drop_cached(self) -> None:
        self._starts.clear()
        self._is_layout_stale = True

    def admit(self, runner: Runner, sample: Sample) -> None:
        shift = shift_behind(sample.request.images)
        self._is_layout_stale |= shift != self._slot_shifts.item(sample.slot)
        self._slot_shifts[sample.slot] = shift

    def before_forward(self, runner: Runner, step: ScheduledStep[Sample]) -> None:
        has_images = any(chunk.sequence.request.images for chunk in step.chunks)
        if not (has_images or self._is_layout_stale):
            return
        tokens = self._room.step_tokens
        token_shifts = np.zeros((tokens, 3), np.int32)
        is_image = np.zeros(tokens, bool)
        images: dict[bytes, PromptImage] = {}
        # For each image, which of its tokens each of the step's tokens is.
        shown: dict[bytes, np.ndarray] = collections.defaultdict(lambda: np.full(tokens, NOT_SHOWN))

        first = len(step.decodes) + step.num_drafts
        for sample, start, end in step.chunks:
            shifts = rotary_shifts(sample.request.images, start, end)
            token_shifts[first : first + len(shifts)] = shifts - self._slot_shifts[sample.slot]
            for image in sample.request.images:
                positions = np.arange(max(start, image.start), min(end, image.end))
                if len(positions):
                    images[image.digest] = image
                    shown[image.digest][first + positions - start] = positions - image.start
                    is_image[first + positions - start] = True
            first += len(shifts)

        # Those in the ring go first, since the others may push them out.
        for digest in sorted(images, key=lambda digest: digest not in self._starts):
            if digest not in self._starts:
                self._encode(runner, images[digest])
            rows = (self._starts[digest] + shown[digest]) % self._room.cached_tokens
            runner.run(STAGE, np.where(shown[digest] >= 0, rows, NOT_SHOWN).astype(np.int32))
        layout = self._slot_shifts.copy(), token_shifts, is_image
        runner.run(LOAD_LAYOUT, ImageLayout._make(layout))
        self._is_layout_stale = has_images

    def _encode(self, runner: Runner, image: PromptImage) -> None:
        """Runs the tower, whose results replace the oldest in the ring."""
        capacity = self._room.cached_tokens
        size = smallest_holding(self._room.sizes, image.tokens)
        rows = np.full(size, NO_SLOT, np.int32)
        rows[: image.tokens] = (self._num_encoded + np.arange(image.tokens)) % capacity
        tokens = ImageTokens.of([image], size, self._room.tower.token_side)
        runner.run(ProgramKey(Task.ENCODE_IMAGE, size), tokens, rows)

        self._starts[image.digest] = self._num_encoded
        self._num_encoded += image.tokens
        oldest = self._num_encoded - capacity
        self._starts = {digest: start for digest, start in self._starts.items() if start >= oldest}


def load_layout(weights: Leaves, state: State, layout: ImageLayout) -> tuple[State, None]:
    assert state.images is not None

    def overwrite(old: Array, new: Array) -> Array:
        """An array that a program never reads would not be donated."""
        return jax.lax.dynamic_update_slice_in_dim(old, new, 0, axis=0)

    layout = jax.tree.map(overwrite, state.images.layout, layout)
    return state._replace(images=state.images._replace(layout=layout)), None


def stage(weights: Leaves, state: State, rows: Array) -> tuple[State, None]:
    """Copies a row of the ring to each of the step's tokens that names one."""
    images = state.images
    assert images is not None
    is_shown = (rows != NOT_SHOWN)[:, None, None]
    staged = jnp.where(is_shown, take(images.cache, rows), images.staged)
    return state._replace(images=images._replace(staged=staged)), None


def inputs_of(state: State, placement: Placement) -> ImageInputs | None:
    """Returns the images' part of a step, within its program. It is None without `vision`."""
    if state.images is None:
        return None
    tokens = len(placement.positions)
    layout = state.images.layout
    behind_images = placement.positions + take(layout.slot_shifts, placement.slots)
    return ImageInputs(
        is_image=layout.is_image[:tokens],
        vectors=state.images.staged[:tokens].view(state.hidden.dtype),
        rotary_positions=behind_images[:, None] + layout.token_shifts[:tokens],
    )
