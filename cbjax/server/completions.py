"""`/v1/completions`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cbjax.outputs import Delta, TopLogprobs
from cbjax.request import Request
from cbjax.server.calls import Served
from cbjax.server.choices import Choice, ChoicesCall
from cbjax.server.protocol.common import Json
from cbjax.server.protocol.completions import CompletionBody
from cbjax.text.detokenizer import Detokenizer
from cbjax.text.prompts import Prompt
from cbjax.text.tokenizer import Tokenizer


class PromptText(NamedTuple):
    """A prompt's text, and where each of its tokens starts in it."""

    text: str
    offsets: list[int]


class CompletionCall(ChoicesCall):
    """A request to `/v1/completions`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, content: Any, served: Served) -> None:
        body = CompletionBody.parse(content)
        super().__init__(body, served, len(body.prompt))
        self.echoes = body.echo
        self.ranks = body.logprobs
        self.sampling |= {"max_new_tokens": body.max_tokens, "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            self.sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        self.prompt_texts: list[PromptText] = []
        self._prompts, self._adds_special_tokens = body.prompt, body.add_special_tokens

    def prepare(self) -> None:
        super().prepare()
        if self.echoes or self.ranks is not None:
            tokenizer, adds = self.served.tokenizer, self._adds_special_tokens
            for given, request in zip(self._prompts, self.requests, strict=True):
                self.prompt_texts.append(_spell(given, request.prompt_ids, tokenizer, adds))

    def _new_requests(self) -> list[Request]:
        inputs = self.served.inputs
        return inputs.requests(self._prompts, None, self.sampling, self._adds_special_tokens)

    def _new_choice(self, request: Request) -> Choice:
        return TextChoice(self, request)


class TextChoice:
    """One sample of a completion's answer: its text, and its logprobs with their offsets."""

    def __init__(self, call: CompletionCall, request: Request) -> None:
        self._call, self._request, self._is_new = call, request, True
        if call.prompt_texts:
            self._prompt = call.prompt_texts[request.prompt_index]
            self._offset = len(self._prompt.text)
            skips = request.params.skip_special_tokens
            self._decoder = Detokenizer(call.served.tokenizer, request.prompt_ids, skips)

    def __call__(self, delta: Delta) -> Json:
        echoes, self._is_new = self._call.echoes and self._is_new, False
        text = self._prompt.text + delta.text if echoes else delta.text
        if delta.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets = map(self._next_offset, delta.token_ids)
        logprobs = self._logprobs(delta.token_ids, delta.logprobs, delta.top_logprobs, offsets)
        if echoes and (done := delta.completion):
            scores = done.prompt_logprobs or [], done.prompt_top_logprobs
            ahead = self._logprobs(self._request.prompt_ids, *scores, self._prompt.offsets)
            logprobs = {name: itertools.chain(ahead[name], own) for name, own in logprobs.items()}
        return {"text": text, "logprobs": logprobs}

    def _next_offset(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.push([token]))
        return start

    def _logprobs(
        self,
        ids: list[int],
        chosen: Sequence[float | None],
        best: Sequence[TopLogprobs | None] | None,
        offsets: Iterable[int],
    ) -> dict[str, Iterator[Any]]:
        name, ranks = self._call.token_names.name, self._call.ranks

        def by_name(token: int, logprob: float | None, others: TopLogprobs | None) -> Json | None:
            if logprob is None:
                return None
            likeliest = itertools.islice((others or {}).items(), ranks)
            named = {name(other): value for other, value in likeliest}
            named.setdefault(name(token), logprob)
            return named

        return {
            "tokens": map(name, ids),
            "token_logprobs": iter(chosen),
            "top_logprobs": map(by_name, ids, chosen, best or itertools.repeat(None)),
            "text_offset": iter(offsets),
        }


def _spell(
    given: Prompt, ids: list[int], tokenizer: Tokenizer, add_special_tokens: bool
) -> PromptText:
    if isinstance(given, str):
        return PromptText(given, tokenizer.offsets(given, add_special_tokens))
    decoder = Detokenizer(tokenizer, [], skip_special=False)
    pieces = [decoder.push([token]) for token in ids]
    *offsets, _ = itertools.accumulate(map(len, pieces), initial=0)
    return PromptText("".join(pieces) + decoder.flush(), offsets)
