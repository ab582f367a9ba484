"""vLLM's `/tokenize` and `/detokenize`. They run no step, but share the other routes' limits."""

from typing import Any

from cbjax.outputs import Delta
from cbjax.request import Request
from cbjax.server.calls import Call, Served
from cbjax.server.conversations import Conversation
from cbjax.server.protocol.common import Json
from cbjax.server.protocol.tokens import (
    MAX_TOKENIZED,
    DetokenizeBody,
    TokenizeChatBody,
    TokenizeTextBody,
)


class TokenizeCall(Call):
    """A request to `/tokenize`. A text may exceed the model's limit, for its client to cut."""

    def __init__(self, content: Any, served: Served) -> None:
        is_chat = isinstance(content, dict) and content.get("messages") is not None
        body = TokenizeChatBody.parse(content) if is_chat else TokenizeTextBody.parse(content)
        super().__init__(body, served)
        self._body = body
        self._tools = content.get("tools") or []
        self._ids: list[int] = []

    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        pieces = map(self.served.tokenizer.piece, self._ids)
        return {
            "count": len(self._ids),
            "max_model_len": self.served.inputs.max_len,
            "tokens": iter(self._ids),
            "token_strs": pieces if self._body.return_token_strs else None,
        }

    def _new_requests(self) -> list[Request]:
        body = self._body
        if isinstance(body, TokenizeChatBody):
            chat = Conversation(body, self._tools, body.sampling, self.served, "messages")
            self._ids = chat.prompt().token_ids
        elif len(body.prompt) > MAX_TOKENIZED:
            raise ValueError(f"prompt may have at most {MAX_TOKENIZED:,} characters; split it")
        else:
            self._ids = self.served.tokenizer.encode(body.prompt, body.add_special_tokens)
        return []


class DetokenizeCall(Call):
    """A request to `/detokenize`. Special tokens are spelt out."""

    def __init__(self, content: Any, served: Served) -> None:
        body = DetokenizeBody.parse(content)
        super().__init__(body, served)
        self._ids = body.tokens

    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        return {"prompt": self.served.tokenizer.decode(self._ids)}

    def _new_requests(self) -> list[Request]:
        self.served.inputs.check_vocabulary("token id", self._ids)
        return []
