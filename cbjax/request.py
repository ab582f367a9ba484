"""Requests and their samples, as data. The engine's processors and its runner act on them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from cbjax.images import PromptImage
from cbjax.models.adapter_stacks import Stack
from cbjax.outputs import Completion, TopLogprobs
from cbjax.sampling import SamplingParams
from cbjax.scheduling.sequence import Sequence
from cbjax.text.constraints.constraint import Constraint
from cbjax.text.output_text import OutputText
from cbjax.text.replies.reply_format import ReplyFormat
from cbjax.text.stops import Stops
from cbjax.text.tokenizer import Tokenizer


class Logprobs(NamedTuple):
    """The logprobs from one program: each row's own token's, and perhaps the likeliest ones'."""

    chosen: Any
    best_ids: Any = None
    best: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class LogprobRecord:
    """The logprobs of a prompt or an output: each token's, and those of the `k` likeliest."""

    k: int
    chosen: list[float] = dataclasses.field(default_factory=list)
    best: list[TopLogprobs] = dataclasses.field(default_factory=list)
    _for_prompt: tuple[Any, Any] = (), None

    def add(self, result: Logprobs, row: int) -> None:
        """Appends a row of a result. Tokens that had no chance are left out of the likeliest."""
        self.chosen.append(result.chosen.item(row))
        if self.k:
            ids = result.best_ids[row, : self.k].tolist()
            best = result.best[row, : self.k].tolist()
            self.best.append({i: x for i, x in zip(ids, best, strict=True) if x > -math.inf})

    def for_prompt(self) -> tuple[Any, Any]:
        """Returns both lists as tuples that a prompt's samples share, with None for its start."""
        if len(self._for_prompt[0]) != len(self.chosen) + 1:
            best = (None, *self.best) if self.k else None
            self._for_prompt = (None, *self.chosen), best
        return self._for_prompt

    def last(self, count: int) -> tuple[list[float], list[TopLogprobs] | None]:
        start = len(self.chosen) - count
        return self.chosen[start:], self.best[start:] if self.k else None


@dataclasses.dataclass(frozen=True)
class NamedAdapter:
    """One version of a named adapter, on the host. `version` is a hash of its weights."""

    version: str
    stacks: dict[str, Stack] = dataclasses.field(compare=False, repr=False)
    changes_tower: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class PoolingRecord:
    """The sum so far of a prompt's hidden states at `positions`, or of a classifier's scores."""

    positions: range
    classifies: bool = False
    total: np.ndarray | float = 0.0

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.total).all())

    def add(self, vector: np.ndarray) -> None:
        self.total = self.total + vector

    def mean(self) -> np.ndarray:
        return np.asarray(self.total) / len(self.positions)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """A checked and tokenized prompt, with its sampling options.

    Attributes:
        params: With their defaults filled in.
        portable_params: The same in a form that pickles, for its completions.
        keys: The random key of each sample to make, by its index.
        constraint: Makes a new `Constraint` for a sample, if there is one.
        reply_format: Parses its text. A constraint comes with one, and `Replies` adds one.
        resumed: The completion that its one sample goes on from.
        first_scored: The position of the first token of the prompt that gets a logprob.
        siblings: Requests with the same one share pages, even without the prefix cache.
        routes_shape: The model's (expert layers, top_k), if it asks for routed experts.
        adapter: The version that its adapter's name had when the request was made.
        pooling: For `embed` and `classify`, where its one sample leaves its result.
        cache_salt: Requests share pages only if theirs are equal.
    """

    prompt_ids: list[int]
    prompt_index: int
    params: SamplingParams
    portable_params: SamplingParams
    max_length: int
    stop_ids: frozenset[int]
    stops: Stops
    keys: dict[int, int]
    tokenizer: Tokenizer | None
    constraint: Callable[[], Constraint] | None = None
    reply_format: ReplyFormat | None = None
    resumed: Completion | None = None
    images: tuple[PromptImage, ...] = ()
    first_scored: int = 1
    siblings: Hashable = None
    routes_shape: tuple[int, int] | None = None
    adapter: NamedAdapter | None = None
    pooling: PoolingRecord | None = None
    cache_salt: str | None = None

    @property
    def num_samples(self) -> int:
        return len(self.keys)

    @property
    def only_scores(self) -> bool:
        return self.params.max_new_tokens == 0

    @property
    def needs_token_tables(self) -> bool:
        """Whether its options change single tokens' logits, for which a slot needs large tables."""
        params = self.params
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        has_penalty = penalties != (1, 0, 0)
        return bool(has_penalty or params.logit_bias or params.min_new_tokens or self.constraint)

    @functools.cached_property
    def shared_prompt_ids(self) -> Any:
        """The prompt's ids, shared by its completions until one is asked for them as a list."""
        return tuple(self.prompt_ids)


@dataclasses.dataclass(eq=False, kw_only=True, slots=True)
class Sample(Sequence):
    """One output of a request: the scheduler's sequence, and what its completion will need.

    Attributes:
        checks_each_token: Whether its next token needs the output processor's full check, and not
            just an append. That is so for its first token, with stop strings, after accepted
            drafts, and once it has ended or starts over, when a token in flight is discarded.
        prompt_logprobs: Those after the first token. A request's samples share the record.
        versions: Each version of the weights, by the index of the output at which it took over.
        predicted: What a draft layer expects after `token_ids`.
        num_sent: The tokens of its output that deltas have had.
        text, constraint: Each is made when it is first needed.
    """

    request: Request
    request_id: int
    index: int
    submitted_at: float
    first_token_at: float | None = None
    checks_each_token: bool = True
    logprobs: LogprobRecord | None = None
    prompt_logprobs: LogprobRecord | None = None
    versions: dict[int, int] = dataclasses.field(default_factory=dict)
    predicted: list[int] | None = None
    num_sent: int = 0
    text: OutputText | None = None
    constraint: Constraint | None = None

    @property
    def key(self) -> int:
        return self.request.keys[self.index]

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.request.prompt_ids) :]
