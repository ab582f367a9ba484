"""Checks prompts and sampling options against a model, and makes requests of them."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.request import Request
from cbjax.sampling import SamplingParams, constraint_of, sample_key, with_defaults
from cbjax.text.constraints import Constraint, Grammars
from cbjax.text.prompts import Prompt, TooLongError, encode_prompt
from cbjax.text.tokenizer import Tokenizer

Sampling = SamplingParams | Sequence[SamplingParams] | None


@dataclasses.dataclass(frozen=True)
class Intake:
    """`length_limit` tells a user how to raise `max_len`. `seeds` are for requests with none."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    max_len: int
    length_limit: str
    seeds: random.Random
    grammars: Grammars | None

    def requests(
        self, prompts: Sequence[Prompt], sampling: Sampling, fields: Mapping[str, Any]
    ) -> list[Request]:
        """One request a prompt, or an error that names the first bad one. `fields` override."""
        shared = sampling is None or isinstance(sampling, SamplingParams)
        if shared:
            settings = [self.settle(sampling or SamplingParams(), fields)] * len(prompts)
        elif not isinstance(sampling, Sequence):
            raise TypeError(
                f"sampling must be a SamplingParams or a list of them, not {sampling!r}"
            )
        elif len(sampling) != len(prompts):
            raise ValueError(f"there are {len(sampling)} SamplingParams for {len(prompts)} prompts")
        else:
            settings = [self.settle(params, fields) for params in sampling]

        requests = []
        for index, (prompt, params) in enumerate(zip(prompts, settings, strict=True)):
            with naming(f"prompt {index}"):
                requests.append(self.request(index, prompt, params, shared or "seed" in fields))
        return requests

    def fitted(self, requests: Sequence[Request]) -> list[Request]:
        """Holds requests that were made under a longer limit to this one."""
        for request in requests:
            with naming(f"prompt {request.prompt_index}"):
                self._check_length(request.prompt_ids, request.params)
        return [
            dataclasses.replace(r, max_length=min(r.max_length, self.max_len)) for r in requests
        ]

    def request(
        self, index: int, prompt: Prompt, params: SamplingParams, shared_seed: bool
    ) -> Request:
        """`params` has its defaults filled in. A shared seed is combined with `index`."""
        ids = encode_prompt(prompt, self.tokenizer, params.chat_template_kwargs or {}, self.max_len)
        if not ids:
            raise ValueError("it is empty; give it at least one token")
        self._check_length(ids, params)
        self._check_vocabulary("token id", ids)
        self._check_vocabulary("stop token id", params.stop_token_ids)
        self._check_vocabulary("logit_bias id", list(params.logit_bias or ()))
        if params.stop and self.tokenizer is None:
            raise ValueError(
                "stop strings need a tokenizer; use stop_token_ids, or Engine(tokenizer=...)"
            )

        seed = self.seeds.getrandbits(64) if params.seed is None else int(params.seed)
        new_tokens = self.max_len if params.max_new_tokens is None else params.max_new_tokens
        return Request(
            prompt_ids=ids,
            prompt_index=index,
            params=params,
            max_length=min(len(ids) + new_tokens, self.max_len),
            stop_ids=self._stop_ids(params),
            keys={i: sample_key(seed, index if shared_seed else 0, i) for i in range(params.n)},
            tokenizer=self.tokenizer,
            constraint=self._constraint(params),
        )

    def settle(self, params: Any, fields: Mapping[str, Any]) -> SamplingParams:
        """`params`, with `fields` over it and the checkpoint's defaults under it."""
        if not isinstance(params, SamplingParams):
            raise TypeError(f"each item of sampling must be a SamplingParams, not {params!r}")
        return with_defaults(
            dataclasses.replace(params, **fields), self.checkpoint.sampling_defaults
        )

    def _constraint(self, params: SamplingParams) -> Callable[[], Constraint] | None:
        if (name := constraint_of(params)) is None:
            return None
        if self.grammars is None:
            raise ValueError(f"{name} needs a tokenizer; pass Engine(tokenizer=...)")
        return self.grammars.checked(params)

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        tokenizer = self.tokenizer
        ids: list[int | None] = [*params.stop_token_ids]
        if not params.ignore_eos:
            ids += eos_ids(self.checkpoint, tokenizer)
        if tokenizer and params.skip_special_tokens:  # These stops would never reach the text.
            ids += map(tokenizer.special_ids.get, params.stop)
        return frozenset(token for token in ids if token is not None)

    def _check_length(self, ids: Sequence[int], params: SamplingParams) -> None:
        generates = params.max_new_tokens != 0
        if len(ids) + generates > self.max_len:
            problem = "leave no room for output within" if generates else "exceed"
            raise TooLongError(
                f"its {len(ids)} tokens {problem} the limit of {self.max_len}; "
                f"shorten it, or {self.length_limit}"
            )

    def _check_vocabulary(self, what: str, ids: Sequence[int]) -> None:
        size = self.checkpoint.config.vocab_size
        for extreme in (min(ids), max(ids)) if ids else ():
            if not 0 <= extreme < size:
                raise ValueError(
                    f"{what} {extreme} is outside the vocabulary; use ids from 0 to {size - 1}"
                )


def eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> set[int]:
    """Chat fine-tunes often name their end of turn in the tokenizer alone."""
    own = tokenizer.eos_id if tokenizer else None
    return {token for token in (*checkpoint.eos_ids, own) if token is not None}


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
