"""A checked request, and each of its samples on the way from tokens to a `Completion`."""

import contextlib
import dataclasses
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cbjax.outputs import Completion, Delta, FinishReason, Timing, TopLogprobs
from cbjax.sampling import SamplingParams
from cbjax.scheduling.sequence import Scoring, Sequence
from cbjax.text.constraints.constraint import Constraint
from cbjax.text.output_text import OutputText
from cbjax.text.stops import Stops
from cbjax.text.tokenizer import Tokenizer

BAD_LOGITS = (
    "no token could be sampled: the logits were NaN or infinite (float16 overflows where "
    "bfloat16 does not)"
)
BAD_PROMPT_LOGITS = "the prompt could not be scored: its logits were NaN or infinite"
MODEL_ERRORS = BAD_LOGITS, BAD_PROMPT_LOGITS  # Any other comes from the request's own options.
NOTHING_ALLOWED = (
    "no token could be sampled: logit_bias, the constraint and any logits_processors ban them all"
)


class Logprobs(NamedTuple):
    """A program's arrays: for each row its token's logprob, and perhaps the likeliest tokens'."""

    chosen: Any
    best_ids: Any = None
    best: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class LogprobRecord:
    """Each token's logprob, and those of the `k` likeliest tokens at its position."""

    k: int
    chosen: list[float] = dataclasses.field(default_factory=list)
    best: list[TopLogprobs] = dataclasses.field(default_factory=list)
    _for_prompt: tuple[Any, Any] = (), None

    def add(self, result: Logprobs, row: int) -> None:
        """Tokens that had no chance are left out of the likeliest."""
        self.chosen.append(result.chosen.item(row))
        if self.k:
            ids, best = (x[row, : self.k].tolist() for x in (result.best_ids, result.best))
            self.best.append({i: x for i, x in zip(ids, best, strict=True) if x > -math.inf})

    def for_prompt(self) -> tuple[Any, Any]:
        """Both as tuples that a prompt's samples share, with None for its first token."""
        if len(self._for_prompt[0]) != len(self.chosen) + 1:
            self._for_prompt = (None, *self.chosen), (None, *self.best) if self.k else None
        return self._for_prompt

    def last(self, count: int) -> tuple[list[float], list[TopLogprobs] | None]:
        start = len(self.chosen) - count
        return self.chosen[start:], self.best[start:] if self.k else None


@dataclasses.dataclass(eq=False)
class OutputQueue:
    """Where one caller's results collect. Unless `streaming`, only final deltas are made."""

    streaming: bool
    deltas: deque[Delta] = dataclasses.field(default_factory=deque)
    unfinished: int = 0
    finished_tokens: int = 0
    running_tokens: int = 0
    abandoned: bool = False

    def put(self, delta: Delta) -> None:
        self.deltas.append(delta)

    def drain(self) -> list[Delta]:
        """Safe beside the engine's thread, which adds deltas, and beside other readers."""
        drained = []
        with contextlib.suppress(IndexError):
            while True:
                drained.append(self.deltas.popleft())
        return drained


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """`params` has its defaults filled in. `keys` has each sample to make, by its index."""

    prompt_ids: list[int]
    prompt_index: int
    params: SamplingParams
    max_length: int
    stop_ids: frozenset[int]
    stops: Stops
    keys: dict[int, bytes]
    tokenizer: Tokenizer | None
    constraint: Callable[[], Constraint] | None = None

    @property
    def only_scores(self) -> bool:
        return self.params.max_new_tokens == 0

    @functools.cached_property
    def shared_prompt_ids(self) -> Any:
        """For its completions, each of which makes a list of it when that is first read."""
        return tuple(self.prompt_ids)


@dataclasses.dataclass(eq=False, kw_only=True, slots=True)
class Sample(Sequence):
    """Unless it `checks_each_token`, a token that is no stop is only appended.

    Attributes:
        prompt_logprobs: Those after the first token. A request's samples share the record.
        versions: Each version of the weights, by the index of the output at which it took over.
    """

    checks_each_token: bool = True
    outbox: OutputQueue
    request: Request
    request_id: int
    index: int
    submitted_at: float
    first_token_at: float | None = None
    logprobs: LogprobRecord | None = None
    prompt_logprobs: LogprobRecord | None = None
    versions: dict[int, int] = dataclasses.field(default_factory=dict)
    _text: OutputText | None = None
    _constraint: Constraint | None = None

    @property
    def key(self) -> bytes:
        return self.request.keys[self.index]

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[len(self.request.prompt_ids) :]

    @property
    def text(self) -> OutputText:
        if self._text is None:
            request = self.request
            self._text = OutputText(
                request.tokenizer, request.prompt_ids, request.params, request.stops
            )
        return self._text

    def constraint(self) -> Constraint:
        """As of its confirmed tokens."""
        assert self.request.constraint is not None
        self._constraint = self._constraint or self.request.constraint()
        self._constraint.follow(self.token_ids, len(self.request.prompt_ids))
        return self._constraint

    def advance(self) -> Delta | None:
        """Takes in the token that was just confirmed. Returns a delta if one is due."""
        request, token = self.request, self.token_ids[-1]
        if request.only_scores:
            self.token_ids.pop()
            return self.finish("length", [])
        self.first_token_at = self.first_token_at or time.perf_counter()
        if token in request.stop_ids:
            return self.finish("stop", [token], stop_token=token)
        if len(self.token_ids) == self.max_length:
            return self.finish("length", [token])
        if not self.outbox.streaming and not request.params.stop:
            self.checks_each_token = False  # Decoding all the text at the end is far cheaper.
            return None
        self.text.read(self.token_ids, len(self.token_ids))
        if self.text.stop_string:
            return self.finish("stop", [token])
        return self._delta([token], None) if self.outbox.streaming else None

    def finish(
        self,
        reason: FinishReason,
        new_ids: list[int],
        stop_token: int | None = None,
        error: str | None = None,
    ) -> Delta:
        """The final delta, with all the text that was still held back."""
        self.checks_each_token = True  # So that a token in flight is dropped.
        request, start, first = self.request, self.submitted_at, self.first_token_at
        hide_last = stop_token is not None and not request.params.include_stop_in_text
        text = self.text.close(self.token_ids, len(self.token_ids) - hide_last)
        if self.prompt_logprobs and not all(map(math.isfinite, self.prompt_logprobs.chosen)):
            reason, error, self.prompt_logprobs = "error", BAD_PROMPT_LOGITS, None
        if self.text.stop_string and not error:
            reason = "stop"
        if fault := self._constraints_fault(reason, text, stop_token):
            reason, error = "error", fault
        output, prompt = self.output_ids, self.prompt_logprobs
        prompt_logprobs, prompt_best = prompt.for_prompt() if prompt else (None, None)
        logprobs, best = self.logprobs.last(len(output)) if self.logprobs else (None, None)
        versions = {
            at: version for at, version in self.versions.items() if at < len(output) or not at
        }
        completion = Completion(
            text=text,
            token_ids=output,
            prompt_ids=request.shared_prompt_ids,
            prompt_index=request.prompt_index,
            sample_index=self.index,
            finish_reason=reason,
            stop_reason=None if error else self.text.stop_string or stop_token,
            error=error,
            logprobs=logprobs,
            top_logprobs=best,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_best,
            weight_versions=list(versions.values()),
            version_starts=list(versions),
            timing=Timing(first_token=first and first - start, total=time.perf_counter() - start),
        )
        return self._delta(new_ids, completion)

    def _constraints_fault(self, reason: str, text: str, stop_token: int | None) -> str | None:
        """An output ends with "stop" only if its text is valid."""
        if self._constraint is None or self.request.constraint is None:
            return None
        if self._constraint.failure or reason != "stop":
            return self._constraint.failure
        if stop_token in self._constraint.vocabulary.eos_ids and not self.text.stop_string:
            return self._constraint.fault_at_eos(self.output_ids[:-1])
        return self.request.constraint().fault_in(text)

    def _delta(self, new_ids: list[int], completion: Completion | None) -> Delta:
        logprobs, best = self.logprobs.last(len(new_ids)) if self.logprobs else (None, None)
        return Delta(
            request_id=self.request_id,
            sample_index=self.index,
            token_ids=new_ids,
            text=self.text.take_new(),
            logprobs=logprobs,
            top_logprobs=best,
            completion=completion,
        )


def begin_version(samples: Iterable[Sample], version: int) -> None:
    """Has a request's samples go on with new weights, which score the prompt for any not begun."""
    shared = None
    for sample in samples:
        made, request = len(sample.output_ids), sample.request
        sample.versions[made] = version
        if not made and (k := request.params.prompt_logprobs) is not None:
            shared = shared or (Scoring(len(request.prompt_ids) - 1), LogprobRecord(k))
            sample.scoring, sample.prompt_logprobs = shared
