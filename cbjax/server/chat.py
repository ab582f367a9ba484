"""`/v1/chat/completions`."""

import itertools
from typing import Any

from cbjax.outputs import Delta
from cbjax.request import Request
from cbjax.server.calls import Served
from cbjax.server.choices import Choice, ChoicesCall
from cbjax.server.conversations import Conversation, Reply, SentCall
from cbjax.server.errors import bad
from cbjax.server.protocol.chat import ChatBody
from cbjax.server.protocol.common import Json


class ChatCall(ChoicesCall):
    """A request to `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, content: Any, served: Served) -> None:
        body = ChatBody.parse(content)
        super().__init__(body, served, prompts=1)
        if body.top_logprobs and not body.logprobs:
            raise bad("top_logprobs", "top_logprobs needs logprobs to be true")
        self.sampling |= {
            "max_new_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        tools = content.get("tools") or []
        self._conversation = Conversation(body, tools, self.sampling, served, "messages")

    @property
    def is_constrained(self) -> bool:
        return self._conversation.is_constrained

    def _new_requests(self) -> list[Request]:
        return [self._conversation.request()]

    def _new_choice(self, request: Request) -> Choice:
        return ChatChoice(self, self._conversation.reply_to(request))


class ChatChoice:
    """One sample of a chat's answer: its reasoning, content, calls and logprobs."""

    def __init__(self, call: ChatCall, reply: Reply) -> None:
        self._call, self._reply = call, reply
        self._role = {"role": "assistant"}

    def __call__(self, delta: Delta) -> Json:
        reasoning, content, calls = self._reply.read(delta)
        message: Json = self._role | {"content": content}
        self._role = {}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(map(self._tool_call, calls))
            message["content"] = content or None

        choice: Json = (
            {"delta": message} if self._call.streams else {"message": message | {"refusal": None}}
        )
        if self._reply.calls and delta.completion and delta.completion.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": self._logprobs(delta)}

    def _tool_call(self, call: SentCall) -> Json:
        place = {"index": call.place} if self._call.streams else {}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        entry, ranked = self._call.token_names.entry, delta.top_logprobs
        content = (
            entry(token, logprob) | {"top_logprobs": list(itertools.starmap(entry, best.items()))}
            for token, logprob, best in zip(
                delta.token_ids, delta.logprobs, ranked or itertools.repeat({}), strict=False
            )
        )
        return {"content": content, "refusal": None}
