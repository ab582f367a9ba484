"""vLLM's `/inference/v1/generate`: token ids in and token ids out, for trainers."""

import itertools
from collections.abc import Iterable
from typing import Any

from cbjax.outputs import Delta, TopLogprobs
from cbjax.request import Request
from cbjax.server.calls import Served
from cbjax.server.choices import Choice, ChoicesCall
from cbjax.server.protocol.common import Json
from cbjax.server.protocol.tokens import GenerateBody


class GenerateCall(ChoicesCall):
    """A request to `/inference/v1/generate`."""

    id_prefix = "generate"
    whole_object = chunk_object = "generate"
    has_one_prompt = True

    def __init__(self, content: Any, served: Served) -> None:
        body = GenerateBody.parse(content)
        super().__init__(body.flattened(), served, prompts=1)
        self.sampling["max_new_tokens"] = body.sampling_params.max_tokens
        self.sampling["logprobs"] = body.sampling_params.logprobs
        self.token_names = served.token_names.by_id()
        self._header["request_id"] = self._header["id"]
        self._token_ids = body.token_ids

    def _new_requests(self) -> list[Request]:
        return self.served.inputs.requests([self._token_ids], None, self.sampling)

    def _new_choice(self, request: Request) -> Choice:
        return self._fields_of

    def _fields_of(self, delta: Delta) -> Json:
        fields: Json = {"token_ids": delta.token_ids, "logprobs": None}
        if delta.logprobs is not None:
            ranked: Iterable[TopLogprobs] = delta.top_logprobs or itertools.repeat({})
            content = map(self._position, delta.token_ids, delta.logprobs, ranked)
            fields["logprobs"] = {"content": content}
        if done := delta.completion:
            fields["weight_versions"] = done.weight_versions
            fields["version_starts"] = done.version_starts
        return fields

    def _position(self, token: int, logprob: float, best: TopLogprobs) -> Json:
        likeliest = list(itertools.starmap(self._entry, best.items()))
        return self._entry(token, logprob) | {"top_logprobs": likeliest}

    def _entry(self, token: int, logprob: float) -> Json:
        """verifiers reads the id from the token's name, and TRL from `token_id`."""
        return self.token_names.entry(token, logprob) | {"token_id": token}
