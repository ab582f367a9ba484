"""A sample as the scheduler sees it, and the steps that compute its tokens."""

import dataclasses
from collections import deque
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cbjax.scheduling.prefix_cache import Page, Prefix
from cbjax.scheduling.routes import RouteRecord
from cbjax.scheduling.swap import Swapped

ON_DEVICE = -2  # In `Drafts.guesses`: take the drafts that the device holds.

_EMPTY = np.empty(0, np.intp)


@dataclasses.dataclass(eq=False, slots=True)
class Scoring:
    """The progress of a prompt's logprobs or pooling, which need hidden states up to `end`."""

    end: int
    num_scheduled: int = 0


@dataclasses.dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    """One sample, as the scheduler sees it.

    Invariant: `num_cached <= num_scheduled <= length <= max_length`.

    Attributes:
        token_ids: The prompt, then the confirmed tokens, which have reached the host. Sequences may
            share this list until they first run.
        scope: Sequences share pages only if their scopes are equal.
        weights_epoch: The cache's epoch in which the sequence's KV began.
        spans_from: If the sequence kept its KV across updates, the tokens that had KV at the
            first. Later tokens' KV mixes old and new weights, and is never cached.
        stand_ins: By position, what replaces a token in the prefix key, such as an image's hash.
        routes: The record of routed experts, if wanted. A scope's sequences all have one, or none.
        length: The confirmed tokens plus the tokens in flight, not counting drafts.
        num_scheduled: The tokens whose KV is in the pool, or on its way there.
        num_reserved: The tokens that `pages` have room for.
        num_cached: The tokens of `prefix`, whose pages other sequences can find.
        registered_prefix: The prompt's node in the prefix tree, with windowed or recurrent layers.
        forks: The lengths at which other prompts diverge from this sequence.
        state_stops: The lengths ahead at which to cache the recurrent state, longest first.
        cached_state_slot: The slot of the cached recurrent state to start from, if any.
        slot: The row in the device's tables while running, and -1 otherwise.
        pages: For each layer group, the consecutive pages that the sequence holds.
        new_pages: The pages that the device's block tables do not have yet.
        swapped: The KV in host memory, while the sequence is preempted.
        num_reused: The tokens that were cached when the sequence first ran.
        had_cache_hit: Whether the sequence has ever taken a page from the cache.
        discarded_through: The last step whose token is discarded, after an end or a restart.
    """

    token_ids: list[int]
    max_length: int
    scope: Hashable = None
    stand_ins: tuple[tuple[int, int], ...] = ()
    weights_epoch: int = 0
    spans_from: int | None = None
    scoring: Scoring | None = None
    routes: RouteRecord | None = None
    prompt_length: int = dataclasses.field(init=False)
    length: int = dataclasses.field(init=False)
    num_scheduled: int = 0
    num_reserved: int = 0
    num_cached: int = 0
    prefix: Prefix | None = None
    registered_prefix: Hashable = None
    forks: list[int] = dataclasses.field(default_factory=list)
    state_stops: list[int] = dataclasses.field(default_factory=list)
    cached_state_slot: int | None = None
    slot: int = -1
    pages: list[deque[Page]] = dataclasses.field(default_factory=list)
    new_pages: list[Page] = dataclasses.field(default_factory=list)
    swapped: Swapped | None = None
    num_reused: int = 0
    had_cache_hit: bool = False
    preempted: bool = False
    discarded_through: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)
        self.length = len(self.token_ids)

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def has_output(self) -> bool:
        """Whether the sequence samples at all. One that is only pooled ends with its prompt."""
        return self.max_length > self.prompt_length

    @property
    def root(self) -> Hashable:
        """The root of the prefix tree under which the sequence finds and caches pages."""
        return self.weights_epoch, self.scope

    @property
    def key_ids(self) -> list[int]:
        """The tokens as the prefix tree knows them."""
        if not self.stand_ins:
            return self.token_ids
        ids = self.token_ids.copy()
        for position, stand_in in self.stand_ins:
            ids[position] = stand_in
        return ids

    @property
    def skippable(self) -> int:
        """The tokens that a cache hit may cover: all before the first whose logits are needed."""
        if self.scoring and self.scoring.num_scheduled < self.scoring.end:
            return self.scoring.num_scheduled
        return self.length - 1


S = TypeVar("S", bound=Sequence)


class PromptChunk(NamedTuple, Generic[S]):
    """Tokens [start, end) of a prompt."""

    sequence: S
    start: int
    end: int


class Drafts(NamedTuple):
    """A step's speculation.

    Attributes:
        counts: The drafts that each decode has in this step.
        guesses: For each decode, the tokens to take its drafts from.
        depth: The tokens that a draft layer is to predict after this step.
    """

    counts: np.ndarray
    guesses: np.ndarray
    depth: int


@dataclasses.dataclass
class ScheduledStep(Generic[S]):
    """What one step runs: a row for each decode, then one for each chunk.

    Decodes are described by arrays, since every step has hundreds. A decode's input is the token
    that its slot sampled last.

    Attributes:
        slots: The decodes' slots.
        lengths: The decodes' lengths, with this step's token. The true lengths are on the device,
            and are greater if drafts in flight are accepted.
        drafts: None without speculation, and in a step that is too large for any.
        sampling: The sequences that sample a token. Their rows come first.
        ending: The sequences that sample their last allowed token, or that end with their prompts.
        scored: For chunks with a `Scoring`, the positions whose hidden states are needed.
        admitted: The sequences that have just taken their slots.
        new_pages: The (slot, page) pairs to add to the block tables before the step runs.
        state_saves: The recurrent states to cache after the step, as (from, to) slots.
    """

    number: int
    decodes: list[S] = dataclasses.field(default_factory=list)
    slots: np.ndarray = dataclasses.field(default_factory=_EMPTY.copy)
    lengths: np.ndarray = dataclasses.field(default_factory=_EMPTY.copy)
    drafts: Drafts | None = None
    chunks: list[PromptChunk[S]] = dataclasses.field(default_factory=list)
    sampling: list[S] = dataclasses.field(default_factory=list)
    ending: list[S] = dataclasses.field(default_factory=list)
    scored: dict[S, range] = dataclasses.field(default_factory=dict)
    admitted: list[S] = dataclasses.field(default_factory=list)
    new_pages: list[tuple[int, Page]] = dataclasses.field(default_factory=list)
    state_saves: list[tuple[int, int]] = dataclasses.field(default_factory=list)

    @property
    def num_drafts(self) -> int:
        return 0 if self.drafts is None else int(self.drafts.counts.sum())

    @property
    def rows(self) -> int:
        return len(self.decodes) + len(self.chunks)

    @property
    def tokens(self) -> int:
        prompts = sum([chunk.end - chunk.start for chunk in self.chunks])
        return len(self.decodes) + self.num_drafts + prompts
