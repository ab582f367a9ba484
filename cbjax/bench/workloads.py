"""The work that is timed: prompts, mostly random, each of which runs to a fixed length."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from cbjax.bench.texts import TEXTS
from cbjax.text.prompts import as_user_message, encode_prompt
from cbjax.text.tokenizer import Tokenizer

REHEARSED_TOKENS = 8  # New ones for each request, in the run that comes before the timed one.


class LengthRange(NamedTuple):
    """A range that lengths are drawn evenly from, both ends included."""

    low: int
    high: int


class BenchRequest(NamedTuple):
    """One prompt, and the tokens to generate for it."""

    prompt: list[int]
    new_tokens: int


@dataclasses.dataclass(frozen=True)
class Workload:
    """A set of requests to time, which all arrive at once.

    Attributes:
        shared_prefix: Tokens that are the same in all prompts, ahead of their own.
        pool_tokens: What the KV pool holds, if not as many as the engine likes.
        engine: The `EngineConfig` fields that it is about.
        text: A key of `TEXTS`, for real text in place of random tokens.
        prompts: That text, once `tokenized` has encoded it.
    """

    requests: int
    prompt_tokens: LengthRange = dataclasses.field(default=LengthRange(32, 128))
    new_tokens: LengthRange = dataclasses.field(default=LengthRange(512, 512))
    shared_prefix: int = 0
    n: int = 1
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    pool_tokens: int | None = None
    engine: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    text: str | None = None
    prompts: tuple[list[int], ...] = ()

    @property
    def longest(self) -> int:
        return self.shared_prefix + self.prompt_tokens.high + self.new_tokens.high

    @property
    def sampling(self) -> dict[str, Any]:
        """Its sampling options, under the names that cbjax and vLLM share."""
        return {name: getattr(self, name) for name in ("n", "temperature", "top_k", "top_p")}

    def tokenized(self, tokenizer: Tokenizer | None) -> Self:
        if self.text is None:
            return self
        texts = itertools.islice(itertools.cycle(TEXTS[self.text]), self.requests)
        prompts = [
            encode_prompt(as_user_message(x, tokenizer), tokenizer, {}, 2**20) for x in texts
        ]
        span = LengthRange(min(map(len, prompts)), max(map(len, prompts)))
        return dataclasses.replace(self, prompts=tuple(prompts), prompt_tokens=span)

    def lengths(self) -> list[tuple[int, int]]:
        """Each request's own prompt tokens and new tokens, the same in every run."""
        random, spans = np.random.default_rng(0), (self.prompt_tokens, self.new_tokens)
        own, new = (random.integers(*x, self.requests, endpoint=True).tolist() for x in spans)
        return list(zip([*map(len, self.prompts)] or own, new, strict=True))

    def jobs(self, vocab_size: int, run: int, most_new: int | None = None) -> list[BenchRequest]:
        """Each `run` has other tokens, so that it finds nothing of the last in a prefix cache.

        Real text is the same in each, but for a rehearsal, which has a `most_new`.
        """
        random = np.random.default_rng([1, run])
        prefix = random.integers(vocab_size, size=self.shared_prefix).tolist()
        if self.prompts and most_new is None:
            pairs = zip(self.prompts, self.lengths(), strict=True)
            return [BenchRequest(prefix + prompt, new) for prompt, (_, new) in pairs]
        return [
            BenchRequest(
                prefix + random.integers(vocab_size, size=own).tolist(), min(new, most_new or new)
            )
            for own, new in self.lengths()
        ]


UNCACHED = {"prefix_cache": False}
LONG = LengthRange(2048, 2048)
SUITE = {
    "few": Workload(10),
    "50-requests": Workload(50),
    "100-requests": Workload(100),
    "many": Workload(500),
    "small-pool": Workload(20, pool_tokens=5120),
    "xla": Workload(100, engine={"attention": "xla"}),
    "async-off": Workload(500, engine={"async_batching": False}),
    "async-on": Workload(500, engine={"async_batching": True}),
    "fast-path-off": Workload(32, new_tokens=LONG, engine={"decode_fast_path": False}),
    "longer": Workload(32, new_tokens=LONG),
    "shared-prefix": Workload(500, shared_prefix=512),
    "8-samples": Workload(50, n=8, temperature=1),
    "4-samples": Workload(100, n=4, temperature=1),
    "ragged": Workload(256, LengthRange(100, 1024), LengthRange(100, 1024)),
    "longest": Workload(16, new_tokens=LengthRange(16384, 16384)),
}
WORKLOADS = SUITE | {
    "greedy": Workload(256),
    "top-p": Workload(256, temperature=0.8, top_p=0.9),
    "laptop": Workload(32, new_tokens=LengthRange(48, 48)),
    "edit": Workload(1, new_tokens=LengthRange(180, 180), text="edit", engine=UNCACHED),
    "rollouts": Workload(
        32, new_tokens=LengthRange(8, 96), n=8, temperature=1, text="open", engine=UNCACHED
    ),
}


def select(names: list[str], changes: Mapping[str, Any]) -> dict[str, Workload]:
    """The workloads of these names, "suite" standing for several, with some fields changed."""
    chosen = [each for name in names for each in (SUITE if name == "suite" else [name])]
    for name in chosen:
        if name not in WORKLOADS:
            raise ValueError(f"there is no workload {name!r}; use suite, {', '.join(WORKLOADS)}")
    return {name: dataclasses.replace(WORKLOADS[name], **changes) for name in chosen}


def parse_span(text: str) -> LengthRange:
    low, dash, high = text.partition("-")
    high = high if dash else low
    if not (low.isdecimal() and high.isdecimal() and 0 < int(low) <= int(high)):
        raise ValueError("give a length such as 512, or a range such as 32-128")
    return LengthRange(int(low), int(high))
