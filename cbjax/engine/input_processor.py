"""Checks prompts and sampling options against a model, and makes requests of them."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.config import EngineConfig
from cbjax.engine.image_prompts import EncodedPrompt, ImagePrompts
from cbjax.engine.named_adapters import NamedAdapters
from cbjax.engine.replies import Replies, ReplyConstraint
from cbjax.images import PromptImage
from cbjax.model_args import merged_args, with_default_args
from cbjax.request import NamedAdapter, PoolingRecord, Request
from cbjax.sampling import (
    HUGE,
    ModelSchema,
    SamplingParams,
    constraint_of,
    sample_key,
    with_defaults,
)
from cbjax.text.chats import tool_schemas
from cbjax.text.constraints.grammars import enforced_schema
from cbjax.text.prompts import Prompt, TooLongError, encode_prompt
from cbjax.text.replies.reply_format import ANY_CALLS, ToolChoice
from cbjax.text.stops import Stops
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.device import check_not_forked

Sampling = SamplingParams | Sequence[SamplingParams] | None


class Settings(NamedTuple):
    """Checked sampling options with their defaults, which any number of requests can share."""

    params: SamplingParams
    portable_params: SamplingParams
    stop_ids: frozenset[int]
    stops: Stops
    constraint: ReplyConstraint | None
    adapter: NamedAdapter | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputProcessor:
    """The input processor, which validates and tokenizes prompts into `Request`s.

    Attributes:
        replies: None without a tokenizer.
        length_limit: Tells a user how to raise `max_len`.
        seeds: The source of seeds for requests that have none.
    """

    checkpoint: Checkpoint
    config: EngineConfig
    tokenizer: Tokenizer | None
    replies: Replies | None
    max_len: int
    length_limit: str
    seeds: random.Random
    adapters: NamedAdapters

    def requests(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        fields: Mapping[str, Any],
        add_special_tokens: bool | None = None,
    ) -> list[Request]:
        """Makes a request of each prompt, or raises an error that names the first bad prompt.

        `fields` override those of `sampling`.
        """
        check_not_forked()
        all_params = self.each_with_defaults(sampling, fields, len(prompts))
        shared_seed = not isinstance(sampling, Sequence) or "seed" in fields
        settings: dict[int, Settings] = {}  # By the identity of the options.
        requests = []
        for index, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
            with naming(f"prompt {index}"):
                if id(params) not in settings:
                    settings[id(params)] = self.settings(params)
                ids, images = self.encode(prompt, params, add_special_tokens)
                requests.append(
                    self.request(index, ids, settings[id(params)], shared_seed, images=images)
                )
        return requests

    def each_with_defaults(
        self, sampling: Sampling, fields: Mapping[str, Any], prompts: int
    ) -> list[SamplingParams]:
        """Returns each prompt's options, from one `SamplingParams` or from a list of them."""
        if sampling is None or isinstance(sampling, SamplingParams):
            return [self.with_defaults(sampling or SamplingParams(), fields)] * prompts
        if not isinstance(sampling, Sequence):
            raise TypeError(
                f"sampling must be a SamplingParams or a list of them, not {sampling!r}"
            )
        if len(sampling) != prompts:
            raise ValueError(f"there are {len(sampling)} SamplingParams for {prompts} prompts")
        return [self.with_defaults(params, fields) for params in sampling]

    def with_defaults(self, params: object, fields: Mapping[str, Any]) -> SamplingParams:
        """Returns `params`, with `fields` over it and the checkpoint's defaults under it."""
        if not isinstance(params, SamplingParams):
            raise TypeError(f"each item of sampling must be a SamplingParams, not {params!r}")
        if (given := fields.get("model_args")) is not None:
            fields = {**fields, "model_args": merged_args(params.model_args, given)}
        return with_defaults(dataclasses.replace(params, **fields), self.checkpoint.defaults)

    def settings(self, params: SamplingParams, tool_choice: ToolChoice = ANY_CALLS) -> Settings:
        """Checks options against the model. They need to have the checkpoint's defaults."""
        self._check_options(params)
        if model_args := with_default_args(params.model_args, self.config.model_args):
            params = dataclasses.replace(params, model_args=model_args)
        stop_ids, stops = self._stops(params)
        self._check_bans(params, stop_ids)
        constraint = self._constraint(params, tool_choice)
        adapter = None if params.adapter is None else self.adapters.find(params.adapter)
        return Settings(params, _portable(params), stop_ids, stops, constraint, adapter)

    def encode(
        self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool | None = None
    ) -> EncodedPrompt:
        """Tokenizes a prompt and reads its images. A scored chat gets no generation prompt."""
        options = {"add_generation_prompt": False} if params.max_new_tokens == 0 else {}
        options |= params.chat_template_kwargs or {}
        sources = self.image_prompts.sources_in(prompt)
        ids = encode_prompt(prompt, self.tokenizer, options, self.max_len, add_special_tokens)
        return self.image_prompts.expanded(ids, sources)

    @property
    def image_prompts(self) -> ImagePrompts:
        return ImagePrompts(self.checkpoint, self.config, self.max_len, self.length_limit)

    def request(
        self,
        index: int,
        ids: list[int],
        settings: Settings,
        shared_seed: bool,
        pooling: PoolingRecord | None = None,
        images: tuple[PromptImage, ...] = (),
    ) -> Request:
        """Makes the request for a tokenized prompt. A shared seed is combined with `index`."""
        params = settings.params
        if pooling is None:
            self.checkpoint.config.check_generates()
        if not ids:
            raise ValueError("it is empty; give it at least one token")
        self._check_length(ids, params)
        self.check_vocabulary("token id", ids)
        if images and settings.adapter:
            self.adapters.check_takes_images(settings.adapter)

        seed = self.seeds.getrandbits(64) if params.seed is None else int(params.seed)
        seed_index = index if shared_seed else 0
        new_tokens = self.max_len if params.max_new_tokens is None else params.max_new_tokens
        request = Request(
            prompt_ids=ids,
            images=images,
            prompt_index=index,
            params=params,
            portable_params=settings.portable_params,
            max_length=min(len(ids) + new_tokens, self.max_len),
            stop_ids=settings.stop_ids,
            stops=settings.stops,
            keys={sample: sample_key(seed, seed_index, sample) for sample in range(params.n)},
            tokenizer=self.tokenizer,
            adapter=settings.adapter,
            routes_shape=self._routes_shape if params.return_routed_experts else None,
            pooling=pooling,
        )
        return settings.constraint.applied_to(request) if settings.constraint else request

    def fitted(self, requests: Sequence[Request]) -> list[Request]:
        """Holds requests that were made under a longer limit to this processor's limit."""
        fitted = []
        for request in requests:
            with naming(f"prompt {request.prompt_index}"):
                self._check_length(request.prompt_ids, request.params)
            max_length = min(request.max_length, self.max_len)
            fitted.append(dataclasses.replace(request, max_length=max_length))
        return fitted

    def check_vocabulary(self, what: str, ids: Sequence[int]) -> None:
        if not ids:
            return
        size = self.checkpoint.config.vocab_size
        lowest = min(ids)
        extreme = max(ids) if 0 <= lowest < size else lowest
        if not 0 <= extreme < size:
            raise ValueError(
                f"{what} {extreme} is outside the vocabulary; use ids from 0 to {size - 1}"
            )

    @property
    def _routes_shape(self) -> tuple[int, int]:
        (spec,) = self.checkpoint.config.mixtures
        return len(self.checkpoint.config.expert_layers), spec.chosen

    def _check_options(self, params: SamplingParams) -> None:
        self.check_vocabulary("stop token id", params.stop_token_ids)
        self.check_vocabulary("logit_bias id", list(params.logit_bias or ()))
        unknown = set(params.processor_args or ()) - set(self.config.processor_args or ())
        if unknown:
            raise ValueError(
                f"processor_args has {min(unknown)!r}; add it to the engine's processor_args"
            )
        if params.return_routed_experts and not self.checkpoint.config.mixtures:
            raise ValueError("return_routed_experts is set, but the model has no experts")

    def _stops(self, params: SamplingParams) -> tuple[frozenset[int], Stops]:
        """Returns the tokens and the strings that end an output."""
        if params.stop and self.tokenizer is None:
            raise ValueError(
                "the checkpoint's stop_strings need a tokenizer; pass Engine(tokenizer=...)"
                if self.checkpoint.defaults.stop_strings
                else "stop strings need a tokenizer; use stop_token_ids, or Engine(tokenizer=...)"
            )
        # A special token that is skipped never reaches the text, so its id has to stop the output.
        skipped: dict[str, int] = {}
        if self.tokenizer and params.stop and params.skip_special_tokens:
            skipped = self.tokenizer.skipped_ids
        stop_ids = set(params.stop_token_ids)
        stop_ids.update(skipped[stop] for stop in params.stop if stop in skipped)
        if not params.ignore_eos:
            stop_ids |= eos_ids(self.checkpoint, self.tokenizer)
        return frozenset(stop_ids), Stops(params.stop, skipped)

    def _constraint(
        self, params: SamplingParams, tool_choice: ToolChoice
    ) -> ReplyConstraint | None:
        option = constraint_of(params)
        if self.replies is None:
            if option:
                raise ValueError(f"{option} needs a tokenizer; pass Engine(tokenizer=...)")
            return None
        has_tools = bool((params.chat_template_kwargs or {}).get("tools"))
        may_call = has_tools and params.max_new_tokens != 0
        return ReplyConstraint(self.replies, params, tool_choice) if option or may_call else None

    def _check_bans(self, params: SamplingParams, stop_ids: frozenset[int]) -> None:
        size = self.checkpoint.config.vocab_size
        banned = {token for token, bias in (params.logit_bias or {}).items() if bias <= -HUGE}
        if len(banned) == size:
            raise ValueError("logit_bias bans every token")
        banned.update(token for token in stop_ids if token < size)
        if params.min_new_tokens and len(banned) == size:
            raise ValueError("logit_bias and min_new_tokens, which bans stops, ban every token")

    def _check_length(self, ids: Sequence[int], params: SamplingParams) -> None:
        generates = params.max_new_tokens != 0
        longest = self.max_len - 1 if generates else self.max_len
        if len(ids) > longest:
            problem = "leave no room for output within" if generates else "exceed"
            raise TooLongError(
                f"its {len(ids)} tokens {problem} the limit of {self.max_len}; "
                f"shorten it, or {self.length_limit}"
            )


def _portable(params: SamplingParams) -> SamplingParams:
    """Returns options that pickle: JSON replaces pydantic models and tools' functions."""
    changes: dict[str, Any] = {}
    if isinstance(params.json_schema, ModelSchema):
        changes["json_schema"] = enforced_schema(params.json_schema)
    if variables := params.chat_template_kwargs:
        kept = {name: value for name, value in variables.items() if not callable(value)}
        if variables.get("tools"):
            kept["tools"] = tool_schemas(variables)
        changes["chat_template_kwargs"] = kept
    return dataclasses.replace(params, **changes) if changes else params


def eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> set[int]:
    """Returns the tokens that end an output. Often only the tokenizer names a chat's."""
    ids = set(checkpoint.eos_ids)
    if tokenizer and tokenizer.eos_id is not None:
        ids.add(tokenizer.eos_id)
    return ids


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts `place`, such as "prompt 3", ahead of the message of a `ValueError` from the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
