"""`/v1/responses`, without stored state. It is a chat, whose reply is given as a list of items."""

import itertools
import time
from typing import Any, NamedTuple

from cbjax.outputs import Completion, Delta
from cbjax.request import Request
from cbjax.server.calls import SamplingCall, Served, check_succeeded, new_id
from cbjax.server.conversations import Conversation, SentCall
from cbjax.server.errors import ApiError
from cbjax.server.protocol.chat import ChatBody
from cbjax.server.protocol.common import Json
from cbjax.server.protocol.responses import FunctionTool, ResponsesBody

# The fields of a request that its response repeats, with their defaults.
REPEATED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "reasoning"]),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
    **{"text": {"format": {"type": "text"}}, "metadata": {}},
}


class TextKind(NamedTuple):
    """A kind of item that holds text, with the fields that are particular to it and its events."""

    id_prefix: str
    item: Json
    part: Json
    event: Json


REASONING = TextKind("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
MESSAGE = TextKind(
    "msg_",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)


class ResponseCall(SamplingCall):
    """A request to `/v1/responses`. A whole answer is the response in its stream's last event."""

    def __init__(self, content: Any, served: Served) -> None:
        body = ResponsesBody.parse(content)
        super().__init__(body, served)
        self.sampling["max_new_tokens"] = body.max_output_tokens
        chat = body.as_chat()
        self._conversation = Conversation(
            ChatBody.parse(chat), chat["tools"], self.sampling, served, "input"
        )
        self._output = ResponseOutput(body.functions)
        self._numbers = itertools.count()
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "status": "in_progress",
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **{
                name: x if content.get(name) is None else content[name]
                for name, x in REPEATED.items()
            },
        }

    @property
    def is_constrained(self) -> bool:
        return self._conversation.is_constrained

    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        return self.events(*results[0])[-1]["response"]

    def first_events(self) -> list[Json]:
        return self._numbered([self._event("created"), self._event("in_progress")])

    def events(self, request: Request, delta: Delta) -> list[Json]:
        if done := delta.completion:
            check_succeeded(done, "the output")
        reasoning, content, _ = self._reply.read(delta)
        events = self._output.add_text(REASONING, reasoning) + self._output.add_text(
            MESSAGE, content
        )
        if done:
            status = "completed" if done.finish_reason == "stop" else "incomplete"
            events += self._output.finish(status, self._reply.calls)
            self._response |= {"status": status, "usage": self._usage(request, done)}
            if status == "incomplete":
                self._response["incomplete_details"] = {"reason": "max_output_tokens"}
            events.append(self._event(status))
        return self._numbered(events)

    def error_events(self, error: ApiError) -> list[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        details = {"code": code, "message": str(error)}
        self._response |= {"status": "failed", "error": details}
        # OpenAI's client raises at an event that has `error`, and others wait for `failed`.
        event = {"type": "error", "param": error.param} | details | error.body
        return self._numbered([event, self._event("failed")])

    def _new_requests(self) -> list[Request]:
        request = self._conversation.request()
        self._reply = self._conversation.reply_to(request)
        self._response |= {"temperature": request.params.temperature, "top_p": request.params.top_p}
        return [request]

    def _event(self, name: str) -> Json:
        response = self._response | {"output": list(self._output.items)}
        return {"type": f"response.{name}", "response": response}

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _usage(self, request: Request, done: Completion) -> Json:
        """The reasoning's tokens are counted from its text, since a token may straddle its end."""
        prompt, output = len(request.prompt_ids), len(done.token_ids)
        items = (item for item in self._output.items if item["type"] == "reasoning")
        text = "".join(item["content"][0]["text"] for item in items)
        reasoning = len(self.served.tokenizer.encode(text, add_special_tokens=False))
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, output)},
            "total_tokens": prompt + output,
        }


class ResponseOutput:
    """A response's items. Each method returns the events that tell a stream what it has done.

    Attributes:
        items: Those that are finished.
    """

    def __init__(self, functions: dict[str, FunctionTool]) -> None:
        self._functions = functions
        self.items: list[Json] = []
        # The item that text is being added to.
        self._kind: TextKind | None = None
        self._id = ""
        self._pieces: list[str] = []

    def add_text(self, kind: TextKind, text: str) -> list[Json]:
        if not text:
            return []
        events = [] if kind is self._kind else self._close("completed") + self._open(kind)
        self._pieces.append(text)
        return [*events, self._of_part(f"{kind.part['type']}.delta", delta=text, **kind.event)]

    def finish(self, status: str, calls: list[SentCall]) -> list[Json]:
        """Calls come last, so that text on both sides of one is one message, streamed or not."""
        is_empty = status == "completed" and not calls and self._kind is not MESSAGE
        events = self._close("completed") + self._open(MESSAGE) if is_empty else []
        events += self._close(status)
        for call in calls:
            events += self._add_call(call)
        return events

    def _open(self, kind: TextKind) -> list[Json]:
        self._kind, self._id, self._pieces = kind, new_id(kind.id_prefix), []
        item = kind.item | {"id": self._id, "status": "in_progress", "content": []}
        return [
            self._of_item("output_item.added", item=item),
            self._of_part("content_part.added", part=kind.part | {"text": ""}),
        ]

    def _close(self, status: str) -> list[Json]:
        kind, self._kind = self._kind, None
        if kind is None:
            return []
        text = "".join(self._pieces)
        part = kind.part | {"text": text}
        return [
            self._of_part(f"{part['type']}.done", text=text, **kind.event),
            self._of_part("content_part.done", part=part),
            self._done(kind.item | {"id": self._id, "status": status, "content": [part]}),
        ]

    def _add_call(self, call: SentCall) -> list[Json]:
        id, arguments = new_id("fc_"), call.arguments
        item = {"type": "function_call", "id": id, "call_id": call.id, "name": call.name}
        function = self._functions.get(call.name)
        if function and function.namespace:
            item |= {"name": function.name, "namespace": function.namespace}
        return [
            self._of_item(
                "output_item.added", item=item | {"arguments": "", "status": "in_progress"}
            ),
            self._of_item("function_call_arguments.delta", item_id=id, delta=arguments),
            self._of_item(
                "function_call_arguments.done", item_id=id, name=item["name"], arguments=arguments
            ),
            self._done(item | {"arguments": arguments, "status": "completed"}),
        ]

    def _done(self, item: Json) -> Json:
        event = self._of_item("output_item.done", item=item)
        self.items.append(item)
        return event

    def _of_item(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "output_index": len(self.items), **fields}

    def _of_part(self, event: str, /, **fields: Any) -> Json:
        return self._of_item(event, item_id=self._id, content_index=0, **fields)
