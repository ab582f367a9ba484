"""`pack`: lays completions out in the rows of a `RolloutBatch`."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cbjax.images import PromptImage
from cbjax.model_args import ModelArgs
from cbjax.models.rollout_batch import RolloutBatch
from cbjax.models.rollout_images import Prompted, RolloutImages
from cbjax.outputs import Completion
from cbjax.utils import checks

# A row has a fixed number of places for its segments' `model_args`, so that no shape varies.
TOKENS_PER_PLACE = 16
FEWEST_PLACES = 16


class Rollout(NamedTuple):
    """A checked completion, as arrays. `number` is its place in the caller's list."""

    number: int
    prompt_ids: np.ndarray
    output_ids: np.ndarray
    versions: np.ndarray
    logprobs: np.ndarray | None
    routed_experts: np.ndarray | None
    model_args: ModelArgs
    adapter: str | None
    images: tuple[PromptImage, ...]

    def traits(self) -> dict[str, object]:
        """Returns what all the rollouts of one batch must have in common, by name."""
        experts = self.routed_experts
        args = {name: (x.dtype.name, x.shape) for name, x in self.model_args.items()}
        return {
            "logprobs": "none" if self.logprobs is None else "them",
            "routed_experts": "none" if experts is None else experts.shape[1:],
            "model_args": args or "none",
            "adapter": "none" if self.adapter is None else repr(self.adapter),
        }

    def prompt_key(self) -> Hashable:
        """Returns all that the prompt's hidden states follow from, beside the weights."""
        experts = self.routed_experts
        routes = None if experts is None else experts[: len(self.prompt_ids)].tobytes()
        images = tuple((image.start, image.digest) for image in self.images)
        return self.prompt_ids.tobytes(), routes, images, self.model_args.digest


Segment = list[Rollout]  # Their outputs follow one copy of their prompt.


def pack(
    completions: Iterable[Completion],
    *,
    length: int,
    rows: int | None = None,
    share_prompts: bool = False,
) -> RolloutBatch:
    """Packs completions into rows for `token_logprobs`, in NumPy arrays.

    A completion that is too long for a row, or that ended in an error, is refused, and so are
    completions of different adapters. One with no output takes no room.

    Args:
        length: The tokens in a row.
        rows: Rows of padding make the number of rows a multiple of this.
        share_prompts: Samples of one prompt follow one copy of it, as far as a row has room. The
            logprobs and the gradients are the same.
    """
    length = checks.integer(2)("length", length)
    multiple = 1 if rows is None else checks.integer(1)("rows", rows)
    share_prompts = checks.flag("share_prompts", share_prompts)
    every = [_checked(number, x, length) for number, x in enumerate(completions)]
    if not every:
        raise ValueError("pack needs at least one completion")
    rollouts = [x for x in every if len(x.output_ids)]
    template = (rollouts or every)[0]
    _check_alike(rollouts)

    segments = _shared_segments(rollouts, length) if share_prompts else [[x] for x in rollouts]
    places = max(length // TOKENS_PER_PLACE, FEWEST_PLACES)
    most_segments = places if template.model_args else length
    layout = _first_fit([_size(x) for x in segments], length, most_segments)

    num_rows = math.ceil(max(len(layout), 1) / multiple) * multiple
    batch = _padding(template, (num_rows, length), places, share_prompts)
    prompted: list[list[Prompted]] = [[] for _ in range(num_rows)]
    for row, members in enumerate(layout):
        start = 0
        for place, member in enumerate(members):
            _write(batch, row, place, start, segments[member])
            end = start + _size(segments[member])
            prompted[row].append(Prompted(range(start, end), segments[member][0].images))
            start = end
    return dataclasses.replace(
        batch, images=RolloutImages.of(prompted, np.asarray(batch.positions))
    )


def _checked(number: int, completion: Completion, length: int) -> Rollout:
    """Checks a completion, which a user may have edited."""
    if not isinstance(completion, Completion):
        raise TypeError(f"completions[{number}] must be a Completion, not {completion!r:.60}")
    try:
        return _as_rollout(number, completion, length)
    except ValueError as error:
        origin = f"prompt {completion.prompt_index}, sample {completion.sample_index}"
        raise ValueError(f"completion {number} ({origin}) cannot be packed: {error}") from None


def _as_rollout(number: int, completion: Completion, length: int) -> Rollout:
    if completion.finish_reason == "error":
        raise ValueError(f"it ended in an error, so leave it out: {completion.error}")
    prompt = len(completion.prompt_ids)
    output = len(completion.token_ids)
    if not prompt:
        raise ValueError("its prompt is empty")
    if output and prompt + output > length:
        raise ValueError(
            f"its {prompt + output} tokens ({prompt} of prompt and {output} of output) "
            f"exceed length={length}"
        )
    if None in (completion.adapter_versions or {}).values():
        raise ValueError("it was sampled in part with an adapter, and in part without")
    for number_of_image, image in enumerate(completion.images):
        placeholders = completion.prompt_ids[image.start : image.end]
        if len(placeholders) != image.tokens or len(set(placeholders)) > 1:
            raise ValueError(f"its image {number_of_image} does not fit its prompt_ids")

    def optional(name: str, dtype: type, due: int) -> np.ndarray | None:
        values = getattr(completion, name)
        if values is None:
            return None
        if output and len(values) != due:
            raise ValueError(f"its {name} has {len(values)} entries, where {due} are due")
        return np.asarray(values, dtype)

    sampling = completion.sampling  # Old pickles have none.
    return Rollout(
        number=number,
        prompt_ids=np.asarray(completion.prompt_ids, np.int32),
        output_ids=np.asarray(completion.token_ids, np.int32),
        versions=_versions(completion),
        logprobs=optional("logprobs", np.float32, output),
        routed_experts=optional("routed_experts", np.int16, prompt + output - 1),
        model_args=ModelArgs((sampling and sampling.model_args) or {}),
        adapter=sampling.adapter if sampling else None,
        images=tuple(completion.images),
    )


def _versions(completion: Completion) -> np.ndarray:
    """Returns the version of the weights for each output token."""
    starts = completion.version_starts
    if len(starts) != len(completion.weight_versions):
        raise ValueError("its version_starts and weight_versions differ in length")
    spans = np.searchsorted(starts, np.arange(len(completion.token_ids)), side="right") - 1
    if (spans < 0).any():
        raise ValueError("its version_starts must begin with 0")
    if max(completion.weight_versions, default=0) > np.iinfo(np.int32).max:
        raise ValueError(f"its weight_versions, {completion.weight_versions}, exceed int32")
    return np.array(completion.weight_versions, np.int32)[spans]


def _check_alike(rollouts: Sequence[Rollout]) -> None:
    for rollout in rollouts[1:]:
        first = rollouts[0]
        expected = first.traits()
        for name, found in rollout.traits().items():
            if found != expected[name]:
                raise ValueError(
                    f"the completions of one batch must agree in their {name}: completion "
                    f"{first.number} has {expected[name]}, and completion {rollout.number} "
                    f"has {found}"
                )


def _shared_segments(rollouts: Sequence[Rollout], length: int) -> list[Segment]:
    """Groups rollouts by their prompts. A group that is too long for a row becomes several."""
    groups: dict[Hashable, list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.prompt_key(), []).append(rollout)
    segments = []
    for group in groups.values():
        room = length - len(group[0].prompt_ids)
        for members in _first_fit([len(x.output_ids) for x in group], room, len(group)):
            segments.append([group[member] for member in members])
    return segments


def _size(segment: Segment) -> int:
    return len(segment[0].prompt_ids) + sum(len(x.output_ids) for x in segment)


def _first_fit(sizes: Sequence[int], capacity: int, most_items: int) -> list[list[int]]:
    """Returns the items in each bin. From the largest on, each takes the first bin with room."""
    bins: list[list[int]] = [[] for _ in sizes]
    room = np.full(len(sizes), capacity)
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        chosen = np.argmax(room >= sizes[item])
        bins[chosen].append(item)
        is_full = len(bins[chosen]) == most_items
        room[chosen] = 0 if is_full else room[chosen] - sizes[item]
    return [items for items in bins if items]


def _padding(
    like: Rollout, shape: tuple[int, int], places: int, shares_prompts: bool
) -> RolloutBatch:
    """Makes a batch of nothing but padding, in which each token sees itself alone."""
    columns = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
    experts = None
    if like.routed_experts is not None:
        experts = np.full((*shape, *like.routed_experts.shape[1:]), -1, np.int16)
    # Padding gets real values, since a layer could turn zeros into NaN, and so the gradient too.
    args = {
        name: np.broadcast_to(value, (shape[0], places, *value.shape)).copy()
        for name, value in like.model_args.items()
    }
    return RolloutBatch(
        token_ids=np.zeros(shape, np.int32),
        is_output=np.zeros(shape, bool),
        logprobs=None if like.logprobs is None else np.zeros(shape, np.float32),
        versions=np.zeros(shape, np.int32),
        index=np.zeros(shape, np.int32),
        positions=np.zeros(shape, np.int32),
        previous=np.maximum(columns - 1, 0),
        seen_until=columns + 1,
        segments=np.zeros(shape, np.int32),
        routed_experts=experts,
        model_args=dict(args),
        shares_prompts=shares_prompts,
    )


def _write(batch: RolloutBatch, row: int, place: int, start: int, segment: Segment) -> None:
    """Writes a segment into a row, from the column `start` on."""
    first = segment[0]
    prompt = len(first.prompt_ids)
    prompt_end = start + prompt
    segment_end = start + _size(segment)
    batch.segments[row, start:segment_end] = place
    for name, value in first.model_args.items():
        batch.model_args[name][row, place] = value

    columns = row, slice(start, prompt_end)
    batch.token_ids[columns] = first.prompt_ids
    batch.positions[columns] = np.arange(prompt)
    batch.seen_until[columns] = segment_end
    if batch.routed_experts is not None and first.routed_experts is not None:
        batch.routed_experts[columns] = first.routed_experts[:prompt]

    start = prompt_end
    for rollout in segment:
        end = start + len(rollout.output_ids)
        columns = row, slice(start, end)
        batch.token_ids[columns] = rollout.output_ids
        batch.is_output[columns] = True
        batch.versions[columns] = rollout.versions
        batch.index[columns] = rollout.number
        batch.positions[columns] = prompt + np.arange(end - start)
        batch.seen_until[columns] = end
        batch.previous[row, start] = prompt_end - 1
        if batch.logprobs is not None:
            batch.logprobs[columns] = rollout.logprobs
        if batch.routed_experts is not None and rollout.routed_experts is not None:
            batch.routed_experts[row, start : end - 1] = rollout.routed_experts[prompt:]
        start = end
