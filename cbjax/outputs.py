"""What the engine gives back."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from cbjax.images import PromptImage
from cbjax.sampling import SamplingParams

TopLogprobs = dict[int, float]
FinishReason = Literal["stop", "length", "cancelled", "error"]
CUT_SHORT = "length", "cancelled", "error"  # The reasons for an end that no text or token chose.


class _ListOnFirstRead:
    """A field that may be given a tuple, which becomes a list of its own when it is first read.

    So a thousand samples of a long prompt hold it once, and changing one's list changes no other.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            raise AttributeError(self._name)  # To a dataclass, this means that it has no default.
        fields = vars(instance)
        if isinstance(fields[self._name], tuple):
            fields[self._name] = list(fields[self._name])
        return fields[self._name]


def _shared() -> Any:
    return _ListOnFirstRead()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timing:
    """Seconds from submission to the first token (None if there was none) and to the end."""

    first_token: float | None
    total: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished sample.

    Attributes:
        text: The output without its stop string or token; empty when there is no tokenizer.
        token_ids: Every sampled token, a final EOS or stop included.
        stop_reason: The stop string or token id, when `finish_reason` is "stop".
        error: What went wrong, when `finish_reason` is "error".
        logprobs: Of each of `token_ids`, if `SamplingParams.logprobs` asked for them.
        top_logprobs: For each of `token_ids`, the likeliest tokens, if it asked for one or more.
        prompt_logprobs, prompt_top_logprobs: The same for `prompt_ids`. The first is None.
        weight_versions: Those that made the tokens, in order. `update_weights` numbers them.
        version_starts: For each of these, the index of its first token in `token_ids`.
        routed_experts: If `return_routed_experts` asked for them, those that each token but the
            last was sent to: `[prompt + output - 1, expert layers, top_k]`.
        draw_key: What its random draws follow from, for `Engine.resume`.
        answer: The part of `text` that follows the constraint, without any reasoning. It is None
            if there is no constraint, or the model called a tool instead.
        cached_tokens: The prompt's tokens that were not computed, since their pages were there.
        sampling: Its options with their defaults filled in, which `Engine.resume` goes on with.
        adapter_versions: For a named adapter, a hash of its weights, by the index in `token_ids`
            from which it made the tokens. Only `Engine.resume` can add a second; there, None is
            the engine's own model.
        images: The prompt's, resized, for `Engine.resume` and `pack`. Its samples share them.
    """

    text: str
    token_ids: list[int]
    prompt_ids: list[int] = _shared()
    prompt_index: int
    sample_index: int
    finish_reason: FinishReason
    stop_reason: str | int | None
    error: str | None
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    prompt_logprobs: list[float | None] | None = _shared()
    prompt_top_logprobs: list[TopLogprobs | None] | None = _shared()
    weight_versions: list[int]
    version_starts: list[int]
    timing: Timing = dataclasses.field(compare=False)
    routed_experts: np.ndarray | None = dataclasses.field(default=None, compare=False)
    draw_key: int | None = dataclasses.field(default=None, compare=False)
    answer: str | None = dataclasses.field(default=None, compare=False)
    cached_tokens: int = dataclasses.field(default=0, compare=False)
    sampling: SamplingParams | None = dataclasses.field(default=None, compare=False, repr=False)
    adapter_versions: dict[int, str | None] | None = dataclasses.field(default=None, compare=False)
    images: tuple[PromptImage, ...] = dataclasses.field(default=(), compare=False, repr=False)


def as_record(completion: Completion) -> dict[str, Any]:
    """The fields that the command writes as JSON."""
    record = vars(completion) | {"timing": dataclasses.asdict(completion.timing)}
    left_out = (
        "adapter_versions",
        "routed_experts",
        "draw_key",
        "answer",
        "cached_tokens",
        "sampling",
        "images",
    )
    return {name: x for name, x in record.items() if name not in left_out}


class Score(NamedTuple):
    """A continuation's tokens, their logprobs, and whether each was the likeliest."""

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: bool


# It is not frozen, since a stream makes one for each token, and frozen ones are slower to make.
@dataclasses.dataclass(kw_only=True)
class Delta:
    """A sample's new tokens, text and logprobs. The last one carries the whole `completion`."""

    request_id: int
    sample_index: int
    token_ids: list[int]
    text: str
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    completion: Completion | None = None


def in_order(deltas: Iterable[Delta]) -> list[Completion]:
    """Their completions, by prompt and then by sample."""
    completions = (delta.completion for delta in deltas if delta.completion)
    return sorted(completions, key=lambda c: (c.prompt_index, c.sample_index))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineStats:
    """Counts since the engine was built.

    Attributes:
        running, waiting: The samples that have a place in the batch now, and the others.
        pages_in_use: Pages that live requests hold now, a shared one counted once.
        pool_use: Their share of the pool, from 0 to 1.
        preemptions: Times that a request gave up its pages, to go on later.
        swaps: The preemptions that kept the request's KV in host memory.
        cached_prompt_tokens: Prompt tokens that were not computed, since their pages were there.
        peak_running: The most samples that ran at once.
        compiles: Programs compiled, or loaded from the persistent cache.
        steps: Steps run, by kind: "prefill", "decode" and "mixed".
        computed_tokens: Tokens that steps ran, of prompts and of outputs.
        padding_tokens: Those that filled steps up to their buckets.
        drafted_tokens, accepted_tokens: The drafts that steps verified, and those that were right.
        seconds: The time of steps, by what the host did: its own work ("host"), calling programs
            ("dispatch"), waiting for the device ("wait"), and compiling on first use ("compile").
    """

    running: int
    waiting: int
    pages_in_use: int
    pool_use: float
    preemptions: int
    swaps: int
    cached_prompt_tokens: int
    peak_running: int
    compiles: int
    steps: dict[str, int]
    computed_tokens: int
    padding_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    seconds: dict[str, float] = dataclasses.field(compare=False)
