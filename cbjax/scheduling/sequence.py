"""A sample as the scheduler sees it, and the steps that compute its tokens."""

import dataclasses
from collections import deque
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cbjax.scheduling.prefix_cache import Page, Prefix
from cbjax.scheduling.routes import RouteRecord
from cbjax.scheduling.swap import Swapped

ON_DEVICE = -2  # As a guess, it stands for the drafts that the device has.

_NONE = np.empty(0, np.intp)


@dataclasses.dataclass(eq=False, slots=True)
class Scoring:
    """The progress of a prompt's logprobs, which need the logits of its first `end` tokens."""

    end: int
    num_scheduled: int = 0


@dataclasses.dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    """One sample, as the scheduler sees it.

    Invariant: `num_cached <= num_scheduled <= length <= max_length`.

    Attributes:
        token_ids: The prompt, then the confirmed tokens: those that have reached the host. Until
            it first runs, this list may be another sequence's too.
        scope: It shares pages with the sequences of an equal scope.
        routes: Its routed experts, if it records them. So do all others of its scope then.
        length: Counts `token_ids`, and the tokens in flight. Of those, it leaves out drafts.
        num_scheduled: The tokens whose KV is in the pool, or on its way there.
        num_reserved: The tokens that `pages` reach to.
        num_cached: The tokens of `prefix`, whose pages others can find.
        registered_prefix: Its prompt's place in the tree of prefixes, for a model with windows.
        forks: The lengths at which other prompts part from its own.
        state_stops: The lengths ahead at which its recurrent state is worth keeping, last first.
        cached_state_slot: Where the recurrent state that it starts from is kept, if it is.
        slot: Its row in the device's tables while it runs, and -1 otherwise.
        pages: For each layer group, the consecutive pages that it holds.
        new_pages: Those that the device's tables do not have yet.
        swapped: Its KV in host memory, while it is preempted.
        num_reused: The tokens whose pages were there when it first ran.
        had_cache_hit: Whether it has ever taken a page from the cache.
        discarded_through: The last step whose token it discards, since it ended or started over.
    """

    token_ids: list[int]
    max_length: int
    scope: Hashable = None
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
        self.prompt_length = self.length = len(self.token_ids)

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def skippable(self) -> int:
        """The tokens that cached pages can stand for: those ahead of any whose logits it needs."""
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

    A decode has no record of its own, since there are hundreds in every step. Its token is the
    one that its slot sampled last.

    Attributes:
        slots, lengths: Of the decodes, the latter with this step's token. The device has the true
            lengths, which are greater if drafts that were in flight are accepted.
        drafts: It is None without speculation, and in a step that is too large for any.
        sampling: The first rows, which reach their last token, so that the next is sampled.
        ending: Those that sample the last token they have room for.
        scored: For chunks with prompt logprobs, the positions whose logits are needed.
        admitted: Those that have just taken their slots.
        new_pages: Each has to enter the device's table, at this slot, before the step runs.
        state_saves: Recurrent states to copy to the prefix cache after it, as (from, to) slots.
    """

    number: int
    decodes: list[S] = dataclasses.field(default_factory=list)
    slots: np.ndarray = dataclasses.field(default_factory=_NONE.copy)
    lengths: np.ndarray = dataclasses.field(default_factory=_NONE.copy)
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
