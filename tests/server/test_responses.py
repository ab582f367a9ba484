"""`/v1/responses` through OpenAI's client, against its types and against the chat route."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from benchmarks.serving import MODEL
from tests.server.test_chat import ARGUMENTS, CALL, TOOLS, VALID_CALL, Tide

pytestmark = pytest.mark.newest_jax

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TIDE = {"type": "function", "strict": True} | TOOLS[0]["function"]


def both_ways(server, **fields):
    """The whole response, once it is known that the stream's events build the same."""
    whole, items = server.respond(**fields), []
    Response.model_validate(whole.to_dict(), strict=True)
    events = list(server.respond(**fields, stream=True))
    for number, event in enumerate(events):
        assert EVENT.validate_python(event.to_dict(), strict=True).sequence_number == number
        if event.type == "response.output_item.added":
            items.append([event.item.type, ""])
            id = event.item.id
        elif event.type.endswith(".delta"):
            assert (event.item_id, event.output_index) == (id, len(items) - 1)
            items[-1][1] += event.delta
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert items == summary(whole) == summary(events[-1].response)
    return whole


def summary(response):
    return [
        [x.type, x.arguments if x.type == "function_call" else x.content[0].text]
        for x in response.output
    ]


def test_it_samples_what_the_chat_route_does(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    bias = {"logit_bias": dict.fromkeys(range(260, 272), -100), "seed": 1}
    chat = server.chat(messages, max_tokens=9, temperature=0.7, extra_body=bias)
    fields = {"instructions": "Be brief.", "max_output_tokens": 9, "temperature": 0.7}
    response = both_ways(server, **fields, extra_body=bias)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert usage.input_tokens_details.cached_tokens == (usage.input_tokens - 1) // 4 * 4


CALLED = ["function_call", json.dumps(ARGUMENTS)]


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("", {}, [["message", ""]]),
        ("<think>hm</think>Yes", {}, [["reasoning", "hm"], ["message", "Yes"]]),
        ("<think>hm, so", {"max_output_tokens": 3}, [["reasoning", "hm"]]),
        (f"Wait.{VALID_CALL * 2}", {"tools": [TIDE]}, [["message", "Wait."], CALLED, CALLED]),
        (f"a{VALID_CALL}b", {"tools": [TIDE | {"strict": False}]}, [["message", "ab"], CALLED]),
        (
            VALID_CALL,
            {"tools": [TIDE], "tool_choice": {"type": "function", "name": "tide"}},
            [CALLED],
        ),
    ],
)
def test_a_reply_becomes_items(server, said, fields, expected):
    with server.saying(said):
        response = both_ways(server, **fields)
    assert summary(response) == expected
    assert response.usage.output_tokens_details.reasoning_tokens == 2 * ("hm" in said)


def test_its_items_go_back_into_the_prompt_as_one_turn(server):
    prompts = []
    with server.saying(f"<think>hm</think>Wait.{CALL}"):
        *output, call = server.respond(tools=[TIDE | {"strict": False}]).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "high"}
    question = {"role": "user", "content": [{"type": "input_text", "text": x} for x in "ab"]}
    with server.saying(lambda prompt: prompts.append(prompt) or ""):
        server.respond([question, *output, call, result], tools=[TIDE])
    called = CALL.replace("\n", "")
    assert prompts == [f"(tide)[user]a\nb</s>[assistant]Wait.{called}</s>[tool]high</s>[assistant]"]


def test_the_client_parses_a_structured_answer_after_reasoning(server):
    fields = {"model": MODEL, "input": "hi", "text_format": Tide}
    with server.saying(f"<think>hm</think>\n{json.dumps(ARGUMENTS)}"):
        assert server.client.responses.parse(**fields).output_parsed == Tide(**ARGUMENTS)
        with server.client.responses.stream(**fields) as stream:
            assert stream.get_final_response().output_parsed == Tide(**ARGUMENTS)


def test_a_sample_that_fails_ends_its_stream_with_named_events(server):
    body = {"input": "hi", "text": {"format": {"type": "json_object"}}}
    with server.saying("No"):
        for stream in False, True:
            with pytest.raises(openai.APIError, match="the constraint"):
                list(server.respond(**body, stream=stream))
        _, text = server.ask("/v1/responses", body | {"stream": True})
    names = [event.partition("\n")[0] for event in text.split("\n\n")]
    assert names[-3:] == ["event: error", "event: response.failed", ""]


@pytest.mark.parametrize("shown", ["tide", "sea__tide"])
def test_a_function_in_a_namespace_is_called_under_it(server, shown):
    group = {"type": "namespace", "name": "sea", "description": "Seas.", "tools": [TIDE]}
    tools = [group] if shown == "tide" else [TIDE, group]
    with server.saying(VALID_CALL.replace("tide", shown)):
        (call,) = both_ways(server, tools=tools, extra_body={"client_metadata": {"a": "1"}}).output
    assert (call.namespace, call.name) == ("sea", "tide")

    prompts = []
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Low."}
    with server.saying(lambda prompt: prompts.append(prompt) or "Ok"):
        server.respond([{"role": "user", "content": "?"}, call.to_dict(), result], tools=tools)
    assert f'"name": "{shown}"' in prompts[0]
