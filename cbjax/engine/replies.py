"""Gives a request the format of its reply (reasoning, calls, an answer) and any constraint."""

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import NamedTuple

from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.text.constraints.constraint import Constraint
from cbjax.text.constraints.grammars import Grammars
from cbjax.text.replies.markup import Markup
from cbjax.text.replies.reply_format import ANY_CALLS, ReplyFormat, Start, ToolChoice
from cbjax.text.tokenizer import Tokenizer


class ReplySettings(NamedTuple):
    """The format of a reply, its constraint, and a tokenizer that keeps the format's tokens."""

    form: ReplyFormat
    constraint: Callable[[], Constraint] | None
    tokenizer: Tokenizer

    def applied_to(self, request: Request) -> Request:
        return dataclasses.replace(
            request, reply_format=self.form, constraint=self.constraint, tokenizer=self.tokenizer
        )


class Replies:
    """What an engine with a tokenizer knows of its model's replies."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Set[int]) -> None:
        self.tokenizer = tokenizer
        self.grammars = Grammars(tokenizer, vocab_size, eos_ids)
        self._eos_ids = eos_ids

    @functools.cached_property
    def markup(self) -> Markup:
        """How the model marks reasoning and calls, as its chat template shows."""
        return Markup.of(self.tokenizer, self._eos_ids)

    def with_markup(self, request: Request) -> Request:
        """Returns the request with a `reply_format`, whose tokens then stay in its text."""
        if request.reply_format:
            return request
        start = self.markup.start_after(request.prompt_ids)
        form = self.markup.reply_format(request.params, ANY_CALLS, start)
        form = dataclasses.replace(form, enforces_calls=False)
        return ReplySettings(form, None, self.tokenizer.printing(form.tokens)).applied_to(request)


class ReplyConstraint:
    """The constraint that some sampling options put on replies, by a schema or by their tools.

    The grammar depends on whether a prompt leaves the model room to reason. So it is compiled once
    for each way in which a prompt can end.
    """

    def __init__(self, replies: Replies, params: SamplingParams, tool_choice: ToolChoice) -> None:
        self.replies = replies
        self.params = params
        self._tool_choice = tool_choice
        self._compiled: dict[Start, ReplySettings] = {}

    def applied_to(self, request: Request) -> Request:
        """Returns the request with its constraint, if the options turn out to impose one."""
        start = self.start_after(request.prompt_ids)
        if start not in self._compiled:
            self._compiled[start] = self._compile(self.reply_format(start))
        settings = self._compiled[start]
        return settings.applied_to(request) if settings.constraint else request

    def start_after(self, prompt_ids: list[int]) -> Start:
        return self.replies.markup.start_after(prompt_ids)

    def reply_format(self, start: Start) -> ReplyFormat:
        return self.replies.markup.reply_format(self.params, self._tool_choice, start)

    def _compile(self, form: ReplyFormat) -> ReplySettings:
        has_strict_tool = any(tool.is_strict for tool in form.tools)
        if has_strict_tool and not form.is_constrained:
            raise ValueError(
                "a tool is strict, but the model's format for calls cannot be enforced; "
                "leave strict out"
            )
        constraint = None
        if form.is_constrained:
            constraint = self.replies.grammars.checked(self.params, form)
        tokenizer = self.replies.tokenizer
        if form.tokens:
            tokenizer = tokenizer.printing(form.tokens)
        return ReplySettings(form, constraint, tokenizer)
