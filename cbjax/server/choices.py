"""The answers of the routes that give a list of choices, whole and as chunks."""

import abc
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

from cbjax.outputs import Completion, Delta
from cbjax.request import Request
from cbjax.server.calls import SamplingCall, Served, check_succeeded, new_id
from cbjax.server.encoding import LazyList
from cbjax.server.errors import ApiError
from cbjax.server.protocol.common import ChoicesBody, Json

OF_THE_PROMPT = {"prompt_token_ids", "prompt_logprobs"}


class Choice(Protocol):
    """Turns one sample's deltas into its choice of the answer."""

    def __call__(self, delta: Delta, /) -> Json:
        """The fields that are particular to a route. A whole answer comes as one delta."""


class ChoicesCall(SamplingCall):
    """A request whose answer has a choice for each sample."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    has_one_prompt = False  # The prompt's ids and logprobs then stand beside the choices.
    end_of_stream = "data: [DONE]\n\n"

    def __init__(self, body: ChoicesBody, served: Served, prompts: int) -> None:
        super().__init__(body, served)
        self.n, self.samples = body.n, body.n * prompts
        self.sampling |= {"n": body.n, "prompt_logprobs": body.prompt_logprobs}
        self.with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.with_ids = body.return_token_ids
        self.token_names = served.token_names
        if body.return_tokens_as_token_ids:
            self.token_names = served.token_names.by_id()
        self._prompt_ranks = body.prompt_logprobs
        self._choices: dict[int, Choice] = {}
        self._output_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # By prompt.
        self._header = {
            "id": new_id(f"{self.id_prefix}-"),
            "created": int(time.time()),
            "model": self.model_name,
        }

    @property
    def needs_each_token(self) -> bool:
        """A prompt's logprobs come with the completion, and have to be sent ahead of it."""
        return self.streams and self.sampling["prompt_logprobs"] is None

    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        """The answer, which makes each choice as it is encoded, and takes it out of `results`."""
        results.sort(key=lambda result: self._index(*result), reverse=True)
        for request, delta in reversed(results):
            self._take_in(request, delta)

        def choices() -> Iterator[Json]:
            while results:
                yield self._choice_for(*results.pop())

        return self._object(self.whole_object, choices()) | {"usage": self._usage()}

    def events(self, request: Request, delta: Delta) -> list[Json]:
        self._take_in(request, delta)
        chunk = self._object(self.chunk_object, [self._choice_for(request, delta)])
        return [chunk | {"usage": None} if self.with_usage else chunk]

    def last_events(self) -> list[Json]:
        if not self.with_usage:
            return []
        return [self._object(self.chunk_object, []) | {"usage": self._usage()}]

    def error_events(self, error: ApiError) -> list[Json]:
        return [error.body]

    @abc.abstractmethod
    def _new_choice(self, request: Request) -> Choice: ...

    def _object(self, kind: str, choices: Iterable[Json]) -> Json:
        of_prompt = {}
        if self.has_one_prompt:
            choices = list(choices)
            of_prompt = {k: x.pop(k) for x in choices for k in x.keys() & OF_THE_PROMPT}
        return self._header | {"object": kind, "choices": LazyList(choices)} | of_prompt

    def _index(self, request: Request, delta: Delta) -> int:
        return request.prompt_index * self.n + delta.sample_index

    def _take_in(self, request: Request, delta: Delta) -> None:
        """Counts a finished sample's tokens, or raises its error."""
        if done := delta.completion:
            check_succeeded(done, f"choice {self._index(request, delta)}")
            self._output_tokens += len(done.token_ids)
            # A prompt counts once, and its later samples find the pages of its first.
            fewest = self._cached_tokens.get(request.prompt_index, done.cached_tokens)
            self._cached_tokens[request.prompt_index] = min(fewest, done.cached_tokens)

    def _choice_for(self, request: Request, delta: Delta) -> Json:
        done, index = delta.completion, self._index(request, delta)
        choice: Json = {"index": index, "finish_reason": done and done.finish_reason}
        if self.with_ids:
            choice["token_ids"] = delta.token_ids
        if index not in self._choices:
            self._choices[index] = self._new_choice(request)
            if self.with_ids:
                choice["prompt_token_ids"] = request.prompt_ids
        if done and self._prompt_ranks is not None:
            choice["prompt_logprobs"] = self._prompt_logprobs(done)
        fields_of = self._choices.pop(index) if done else self._choices[index]
        return choice | fields_of(delta)

    def _prompt_logprobs(self, done: Completion) -> Iterator[Json | None]:
        """In vLLM's form. A token that is not among the likeliest has no rank."""
        assert done.prompt_logprobs is not None
        name, ranked = self.token_names.name, done.prompt_top_logprobs or itertools.repeat(None)
        for token, own, best in zip(done.prompt_ids, done.prompt_logprobs, ranked, strict=False):
            if own is None:
                yield None
                continue
            likeliest = list((best or {}).items())[: self._prompt_ranks]
            ranks = {other: rank for rank, (other, _) in enumerate(likeliest, start=1)}
            yield {
                str(other): {"logprob": x, "rank": ranks.get(other), "decoded_token": name(other)}
                for other, x in [(token, own), *likeliest]
            }

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt_tokens + self._output_tokens,
        }
