"""Checks prompts and sampling options against a model, and makes requests of them."""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.request import Request
from cbjax.sampling import (
    HUGE,
    ModelSchema,
    SamplingParams,
    constraint_of,
    sample_key,
    with_defaults,
)
from cbjax.text.chats import tool_schemas
from cbjax.text.constraints.constraint import Constraint
from cbjax.text.constraints.grammars import Grammars, enforced_schema
from cbjax.text.prompts import Prompt, TooLongError, encode_prompt
from cbjax.text.replies.markup import Markup
from cbjax.text.replies.reply_format import ANY_CALLS, ReplyFormat, Start, ToolChoice
from cbjax.text.stops import Stops
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.device import check_not_forked

Sampling = SamplingParams | Sequence[SamplingParams] | None


class ReplySettings(NamedTuple):
    """The format of a request's reply, its constraint, and a tokenizer that keeps its markup."""

    form: ReplyFormat
    constraint: Callable[[], Constraint] | None
    tokenizer: Tokenizer


class Settings(NamedTuple):
    """Checked sampling options with their defaults, which any number of requests can share.

    Attributes:
        knows_markup: If not, a constraint holds from the first token, and no tool is strict.
        replies: For each way in which a prompt can end, once one has.
    """

    params: SamplingParams
    portable_params: SamplingParams
    stop_ids: frozenset[int]
    stops: Stops
    tool_choice: ToolChoice
    knows_markup: bool
    replies: dict[Start, ReplySettings]


@dataclasses.dataclass(frozen=True)
class InputProcessor:
    """The input processor, which validates and tokenizes prompts into `Request`s.

    Attributes:
        length_limit: Tells a user how to raise `max_len`.
        seeds: For requests that have none.
        arg_names: Those of the engine's `processor_args`.
    """

    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    max_len: int
    length_limit: str
    seeds: random.Random
    grammars: Grammars | None
    arg_names: tuple[str, ...] = ()

    def requests(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        fields: Mapping[str, Any],
        add_special_tokens: bool | None = None,
    ) -> list[Request]:
        """One request a prompt, or an error that names the first bad one. `fields` override."""
        check_not_forked()
        each = self.each_with_defaults(sampling, fields, len(prompts))
        shared = not isinstance(sampling, Sequence)
        requests, settings = [], None
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            with naming(f"prompt {index}"):
                if settings is None or settings.params is not params:
                    settings = self.settings(params)
                ids = self.encode(prompt, params, add_special_tokens)
                requests.append(self.request(index, ids, settings, shared or "seed" in fields))
        return requests

    def each_with_defaults(
        self, sampling: Sampling, fields: Mapping[str, Any], prompts: int
    ) -> list[SamplingParams]:
        if sampling is None or isinstance(sampling, SamplingParams):
            return [self.with_defaults(sampling or SamplingParams(), fields)] * prompts
        if not isinstance(sampling, Sequence):
            raise TypeError(
                f"sampling must be a SamplingParams or a list of them, not {sampling!r}"
            )
        if len(sampling) != prompts:
            raise ValueError(f"there are {len(sampling)} SamplingParams for {prompts} prompts")
        return [self.with_defaults(params, fields) for params in sampling]

    def fitted(self, requests: Sequence[Request]) -> list[Request]:
        """Holds requests that were made under a longer limit to this one."""
        for request in requests:
            with naming(f"prompt {request.prompt_index}"):
                self._check_length(request.prompt_ids, request.params)
        return [
            dataclasses.replace(r, max_length=min(r.max_length, self.max_len)) for r in requests
        ]

    def encode(
        self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool | None = None
    ) -> list[int]:
        """A chat that is only scored has no next turn to open."""
        options = {"add_generation_prompt": False} if params.max_new_tokens == 0 else {}
        options |= params.chat_template_kwargs or {}
        return encode_prompt(prompt, self.tokenizer, options, self.max_len, add_special_tokens)

    def request(self, index: int, ids: list[int], settings: Settings, shared_seed: bool) -> Request:
        """A shared seed is combined with `index`."""
        params = settings.params
        if not ids:
            raise ValueError("it is empty; give it at least one token")
        self._check_length(ids, params)
        self.check_vocabulary("token id", ids)

        seed = self.seeds.getrandbits(64) if params.seed is None else int(params.seed)
        new_tokens = self.max_len if params.max_new_tokens is None else params.max_new_tokens
        request = Request(
            prompt_ids=ids,
            prompt_index=index,
            params=params,
            portable_params=settings.portable_params,
            max_length=min(len(ids) + new_tokens, self.max_len),
            stop_ids=settings.stop_ids,
            stops=settings.stops,
            keys={i: sample_key(seed, index if shared_seed else 0, i) for i in range(params.n)},
            tokenizer=self.tokenizer,
            routes_shape=self._routes_shape if params.return_routed_experts else None,
        )
        has_tools = (params.chat_template_kwargs or {}).get("tools") and not request.only_scores
        if self.tokenizer and (constraint_of(params) or has_tools):
            reply = self._reply(ids, settings)
            if reply.constraint:
                return _with_reply(request, reply)
        return request

    def with_markup(self, request: Request) -> Request:
        """The request with its `reply_format`, and with that format's tokens kept in its text."""
        if self.tokenizer is None or request.reply_format:
            return request
        start = self.markup.start_after(request.prompt_ids)
        form = self.markup.reply_format(request.params, ANY_CALLS, start)
        form = dataclasses.replace(form, enforces_calls=False)
        return _with_reply(request, ReplySettings(form, None, self.tokenizer.printing(form.tokens)))

    @functools.cached_property
    def markup(self) -> Markup:
        assert self.tokenizer is not None
        return Markup.of(self.tokenizer, eos_ids(self.checkpoint, self.tokenizer))

    def with_defaults(self, params: Any, fields: Mapping[str, Any]) -> SamplingParams:
        """`params`, with `fields` over it and the checkpoint's defaults under it."""
        if not isinstance(params, SamplingParams):
            raise TypeError(f"each item of sampling must be a SamplingParams, not {params!r}")
        return with_defaults(dataclasses.replace(params, **fields), self.checkpoint.defaults)

    def settings(
        self, params: SamplingParams, tool_choice: ToolChoice = ANY_CALLS, knows_markup: bool = True
    ) -> Settings:
        """Checks options that have their defaults against the model."""
        self.check_vocabulary("stop token id", params.stop_token_ids)
        self.check_vocabulary("logit_bias id", list(params.logit_bias or ()))
        for name in sorted((params.processor_args or {}).keys() - set(self.arg_names)):
            raise ValueError(f"processor_args has {name!r}; add it to the engine's processor_args")
        if params.return_routed_experts and not self.checkpoint.config.mixtures:
            raise ValueError("return_routed_experts is set, but the model has no experts")
        if params.stop and self.tokenizer is None:
            raise ValueError(
                "the checkpoint's stop_strings need a tokenizer; pass Engine(tokenizer=...)"
                if self.checkpoint.defaults.stop_strings
                else "stop strings need a tokenizer; use stop_token_ids, or Engine(tokenizer=...)"
            )
        skipped: dict[str, int] = {}
        if self.tokenizer and params.stop and params.skip_special_tokens:
            skipped = self.tokenizer.skipped_ids
        ids = {*params.stop_token_ids, *(skipped[stop] for stop in params.stop if stop in skipped)}
        if not params.ignore_eos:
            ids |= eos_ids(self.checkpoint, self.tokenizer)
        self._check_bans(params, ids)
        if (constraint := constraint_of(params)) and self.grammars is None:
            raise ValueError(f"{constraint} needs a tokenizer; pass Engine(tokenizer=...)")
        stops = Stops(params.stop, skipped)
        return Settings(
            params, _portable(params), frozenset(ids), stops, tool_choice, knows_markup, {}
        )

    @property
    def _routes_shape(self) -> tuple[int, int]:
        (spec,) = self.checkpoint.config.mixtures
        return len(self.checkpoint.config.expert_layers), spec.chosen

    def _reply(self, ids: list[int], settings: Settings) -> ReplySettings:
        """Compiles any constraint, which depends on whether the prompt leaves room to reason."""
        assert self.tokenizer and self.grammars
        params = settings.params
        start = self.markup.start_after(ids) if settings.knows_markup else Start.IN_ANSWER
        if start not in settings.replies:
            form = ReplyFormat(has_answer=constraint_of(params) is not None)
            if settings.knows_markup:
                form = self.markup.reply_format(params, settings.tool_choice, start)
            if not form.is_constrained and any(tool.is_strict for tool in form.tools):
                raise ValueError(
                    "a tool is strict, but the model's format for calls cannot be enforced; "
                    "leave strict out"
                )
            constraint = self.grammars.checked(params, form) if form.is_constrained else None
            tokenizer = self.tokenizer.printing(form.tokens) if form.tokens else self.tokenizer
            settings.replies[start] = ReplySettings(form, constraint, tokenizer)
        return settings.replies[start]

    def _check_bans(self, params: SamplingParams, stop_ids: set[int]) -> None:
        size = self.checkpoint.config.vocab_size
        banned = {token for token, bias in (params.logit_bias or {}).items() if bias <= -HUGE}
        if len(banned) == size:
            raise ValueError("logit_bias bans every token")
        if params.min_new_tokens and len(banned.union(x for x in stop_ids if x < size)) == size:
            raise ValueError("logit_bias and min_new_tokens, which bans stops, ban every token")

    def _check_length(self, ids: Sequence[int], params: SamplingParams) -> None:
        generates = params.max_new_tokens != 0
        if len(ids) + generates > self.max_len:
            problem = "leave no room for output within" if generates else "exceed"
            raise TooLongError(
                f"its {len(ids)} tokens {problem} the limit of {self.max_len}; "
                f"shorten it, or {self.length_limit}"
            )

    def check_vocabulary(self, what: str, ids: Sequence[int]) -> None:
        size = self.checkpoint.config.vocab_size
        for extreme in (min(ids), max(ids)) if ids else ():
            if not 0 <= extreme < size:
                raise ValueError(
                    f"{what} {extreme} is outside the vocabulary; use ids from 0 to {size - 1}"
                )


def _portable(params: SamplingParams) -> SamplingParams:
    """Returns options that pickle: JSON stands for pydantic models and tools' functions."""
    changes: dict[str, Any] = {}
    if isinstance(params.json_schema, ModelSchema):
        changes["json_schema"] = enforced_schema(params.json_schema)
    if variables := params.chat_template_kwargs:
        kept = {name: value for name, value in variables.items() if not callable(value)}
        if variables.get("tools"):
            kept["tools"] = tool_schemas(variables)
        changes["chat_template_kwargs"] = kept
    return dataclasses.replace(params, **changes) if changes else params


def _with_reply(request: Request, reply: ReplySettings) -> Request:
    return dataclasses.replace(
        request, reply_format=reply.form, constraint=reply.constraint, tokenizer=reply.tokenizer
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
