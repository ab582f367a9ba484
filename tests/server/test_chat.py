"""`/v1/chat/completions` through OpenAI's client."""

import dataclasses
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from benchmarks.serving import MODEL
from cbjax.server.calls import Served
from cbjax.server.chat import ChatCall
from cbjax.server.conversations import for_template
from cbjax.server.protocol.chat import ChatMessage
from cbjax.text.tokenizer import Tokenizer
from tests.server.serving import serving, token_counts
from tests.vocabularies import tokenizer_that_calls

pytestmark = pytest.mark.newest_jax

IDS = {"return_token_ids": True}
NO_BLANKS = {"logit_bias": dict.fromkeys(["200", "201", "204", "223"], -100)}


class Place(pydantic.BaseModel):
    sea: Literal["north", "red"]


class Tide(pydantic.BaseModel):
    place: Place
    high: bool


TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": Tide.model_json_schema()}},
    {"type": "function", "function": {"name": "moon"}},
]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"sea": "é"}}\n</tool_call>'


def both_ways(server, *messages, **fields):
    """The whole answer, once it is known that the client adds the stream up to the same."""
    whole, state = server.chat(*messages, **fields), ChatCompletionStreamState()
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    usage = {"stream_options": {"include_usage": True}}
    for chunk in server.chat(*messages, **fields, stream=True, **usage):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert token_counts(streamed.usage) == token_counts(whole.usage)
    return whole


def summary(choice):
    message = choice.message
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    assert message.role == "assistant"
    return reasoning, message.content or "", calls, choice.finish_reason


def test_it_answers_the_templates_prompt_with_transformers_logprobs(llama, server):
    parts = [{"type": "text", "text": "why "}, {"type": "text", "text": "not?"}]
    messages = [{"role": "developer", "content": "é"}, {"role": "user", "content": parts}]
    fields = {"n": 2, "temperature": 1, "seed": 0, "logprobs": True, "top_logprobs": 3}
    fields["logit_bias"] = dict.fromkeys(range(260, 272), -100)  # The markup.
    answer = both_ways(server, messages, max_completion_tokens=9, extra_body=IDS, **fields)
    prompt = answer.prompt_token_ids
    assert server.tokenizer.decode(prompt) == "[system]é</s>[user]why \nnot?</s>[assistant]"
    assert answer.choices[0].token_ids != answer.choices[1].token_ids
    for choice in answer.choices:
        ids, entries = choice.token_ids, choice.logprobs.content
        assert choice.message.content == server.tokenizer.decode(ids, skip_special_tokens=True)
        rows = llama.logprobs(prompt + ids)[len(prompt) - 1 : -1]
        for token, entry, row in zip(ids, entries, rows, strict=True):
            assert entry.logprob == pytest.approx(row[token], abs=1e-3)
            best = sorted(row, reverse=True)[:3]
            assert [x.logprob for x in entry.top_logprobs] == pytest.approx(best, abs=1e-3)


def test_the_bytes_of_its_tokens_join_into_the_text(server):
    with server.saying("a 🦩"):
        entries = server.chat(logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a 🦩</s>"


TIDE = "tide", {"sea": "é"}
THINK = {"extra_body": {"chat_template_kwargs": {"think": True}}}
NO_THINK = {"reasoning_effort": "none"}


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("<think>\nhm\n</think>\n\nYes<pad>.", {}, ("hm", "Yes.", [], "stop")),
        ("hm</think>Yes", THINK, ("hm", "Yes", [], "stop")),
        ("<think>hm, so", {"max_tokens": 3}, ("hm", "", [], "length")),
        (f"<think>a</think>Wait.\n{CALL}\n{CALL}", {"tools": TOOLS}, ("a", "Wait.", [TIDE] * 2)),
        (CALL * 2, {"tools": TOOLS, "parallel_tool_calls": False}, (None, "", [TIDE])),
        ("<tool_call>{oops}</tool_call>", {"tools": TOOLS}, None),
        (" Just text. ", {"tools": TOOLS}, None),
    ],
)
def test_reasoning_and_calls_come_apart_from_the_content(server, said, fields, expected):
    with server.saying(said):
        (choice,) = both_ways(server, **fields).choices
    assert summary(choice) == (*(expected or (None, said, [], "stop")), "tool_calls")[:4]


def test_a_call_and_its_result_go_back_into_the_prompt(server):
    with server.saying(CALL):
        message = server.chat(tools=TOOLS).choices[0].message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "high"}
    for choice, offer in ("auto", "(tide)(moon)"), ("none", ""):
        fields = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 1, "extra_body": IDS}
        prompt = server.chat([message, result], **fields).prompt_token_ids
        assert server.tokenizer.decode(prompt) == (
            f"{offer}[assistant]{CALL.replace(chr(10), '')}</s>[tool]high</s>[assistant]"
        )


def test_a_forced_call_follows_its_tools_schema(server):
    tools = [openai.pydantic_function_tool(Tide, name="tide"), TOOLS[1]]
    fields = {"tools": tools, "temperature": 5, "seed": 0, **NO_BLANKS}
    fields |= NO_THINK
    answer = both_ways(server, tool_choice="required", parallel_tool_calls=False, n=8, **fields)
    calls = [call for choice in answer.choices for call in summary(choice)[2]]
    assert (len(calls), {name for name, _ in calls}) == (8, {"tide", "moon"})
    for name, arguments in calls:
        assert Tide.model_validate(arguments) if name == "tide" else arguments == {}
    moon = {"type": "function", "function": {"name": "moon"}}
    (choice,) = server.chat(tool_choice=moon, **fields).choices
    assert summary(choice) == (None, "", [("moon", {})], "tool_calls")


def test_response_format_gives_what_the_client_can_parse(server):
    fields = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}], **NO_BLANKS}
    answer = server.client.chat.completions.parse(**fields, response_format=Tide, **NO_THINK)
    assert isinstance(answer.choices[0].message.parsed, Tide)
    closing = {"logit_bias": {"95": 100}, "response_format": {"type": "json_object"}}
    assert server.chat(**closing, **NO_THINK).choices[0].message.content == "{}"


ARGUMENTS = {"place": {"sea": "red"}, "high": True}
VALID_CALL = f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': ARGUMENTS})}\n</tool_call>"
STRICT = {"tools": [openai.pydantic_function_tool(Tide, name="tide")]}
BOTH = {"tools": TOOLS, "response_format": {"type": "json_object"}}
ONLY_MOON = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}


@pytest.mark.parametrize(
    ("fields", "said", "expected", "banned"),
    [
        (STRICT, "<think>hm</think>Just text.", ("hm", "Just text.", []), CALL),
        (STRICT, f"Wait.{VALID_CALL}", (None, "Wait.", [("tide", ARGUMENTS)]), "<tool_call>?"),
        (BOTH, VALID_CALL, (None, "", [("tide", ARGUMENTS)]), "Just text."),
        (BOTH | THINK, 'So {.</think>\n\n{"a": 1}', ("So {.", '{"a": 1}', []), "{}"),
        ({"tools": TOOLS, "tool_choice": ONLY_MOON}, "No.", (None, "No.", []), VALID_CALL),
    ],
)
def test_a_constraint_leaves_room_for_reasoning_and_calls(server, fields, said, expected, banned):
    with server.saying(said):
        assert summary(both_ways(server, **fields).choices[0])[:3] == expected
    with server.saying(banned), pytest.raises(openai.BadRequestError, match="the constraint"):
        server.chat(**fields)


def test_a_format_that_is_unknown_can_still_make_a_call_that_is_required(llama):
    with serving(llama.folder, tokenizer_that_calls("{{ c.function.name }}!", ())) as server:
        answer = server.chat(tools=TOOLS[1:], tool_choice="required", **NO_BLANKS, **NO_THINK)
        assert summary(answer.choices[0]) == (None, "", [("moon", {})], "tool_calls")
        with pytest.raises(openai.BadRequestError, match="unknown format"):
            server.chat(tools=TOOLS)


SWITCH = "{{ enable_thinking }}"
LEVELS = "{{ reasoning_effort if reasoning_effort in ['low', 'xhigh'] else raise_exception('no') }}"


@pytest.mark.parametrize(
    ("template", "effort", "prompt"),
    [
        (SWITCH, "none", "False"),
        (SWITCH, "low", "True"),
        (LEVELS, "high", "xhigh"),
        (LEVELS, "minimal", "low"),
        ("<think>\n", "high", "<think>\n"),
        ("<think>\n", "none", "<think>\n\n</think>\n\n"),
        ("plain", "none", "plain"),
    ],
)
def test_an_effort_becomes_what_the_template_has_for_it(server, template, effort, prompt):
    tokenizer = tokenizer_that_calls()
    tokenizer.chat_template = "{{ messages[0].content }}" + template + "{# end #}"
    inputs = dataclasses.replace(server.engine.inputs, tokenizer=Tokenizer(tokenizer))
    body = {"messages": [{"role": "user", "content": "hi"}], "reasoning_effort": effort}
    call = ChatCall(body, Served.of(MODEL, inputs))
    call.prepare()
    assert tokenizer.decode(call.requests[0].prompt_ids) == f"hi{prompt}"


def test_vllms_fields_shape_the_prompt_and_score_it(llama, server):
    fields = {"add_special_tokens": True, "continue_final_message": True, "prompt_logprobs": 0}
    fields |= {"return_tokens_as_token_ids": True, "structured_outputs": {"choice": ["!"]}} | IDS
    begun = [{"role": "assistant", "content": "So"}]
    answer = server.chat(begun, logprobs=True, extra_body=fields)
    prompt, (choice,) = answer.prompt_token_ids, answer.choices
    assert (server.tokenizer.decode(prompt), choice.message.content) == ("<s>[assistant]So", "!")
    assert [x.token for x in choice.logprobs.content] == [f"token_id:{i}" for i in choice.token_ids]
    found = [
        x[str(i)]["logprob"] for i, x in zip(prompt[1:], answer.prompt_logprobs[1:], strict=True)
    ]
    assert found == pytest.approx(llama.logprobs(prompt)[range(len(found)), prompt[1:]], abs=1e-3)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_that_led_to_a_call_goes_back_under_the_name_that_gpt_oss_reads(name):
    call = {"function": {"name": "a-b", "arguments": "{}"}}
    sent = {"role": "assistant", name: "hm", "tool_calls": [call]}
    assert for_template(ChatMessage(**sent))["thinking"] == "hm"
    assert "thinking" not in for_template(ChatMessage(**sent, content="Wait."))


def test_tools_are_refused_where_the_template_drops_them(llama):
    with serving(llama.folder) as server, pytest.raises(openai.BadRequestError) as refusal:
        server.chat(tools=TOOLS)
    assert (refusal.value.param, "drops tools" in refusal.value.message) == ("tools", True)


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("ab\nc", {"extra_body": {"regex": "[a-c\n]+"}}, ("x\ny", "ab", [])),
        (VALID_CALL.replace("\n", ""), {"tool_choice": "required"}, ("x\ny", "", ["tide"])),
        ("ab", {}, ("x", "", [])),
    ],
    ids=["answer", "call", "free"],
)
def test_a_stop_string_spares_reasoning_that_an_answer_has_to_follow(
    server, said, fields, expected
):
    with server.saying(f"<think>x\ny</think>\n\n{said}"):
        (choice,) = both_ways(server, tools=TOOLS, stop="\n", **fields).choices
    reasoning, content, calls = summary(choice)[:3]
    assert (reasoning, content, [name for name, _ in calls]) == expected


def test_parts_refusals_and_broken_calls_reach_the_prompt(server):
    parts = [{"type": "text", "text": "Sum"}, {"type": "text", "text": "up"}]
    call = {"id": "1", "type": "function", "function": {"name": "moon", "arguments": '{"a": "ne'}}
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Bad."},
    ]
    answer = server.chat(messages, tools=TOOLS, max_tokens=1, extra_body=IDS)
    prompt = server.tokenizer.decode(answer.prompt_token_ids)
    for text in "[user]Sum\nup", "[assistant]No.", json.dumps('{"a": "ne'):
        assert text in prompt


def test_usage_counts_cached_tokens_once_and_vllms_defaults_are_accepted(server):
    fields = {"use_beam_search": False, "priority": 0, "echo": False, "request_id": "a"}
    first, second = (
        server.chat("uncached " * 4, n=2, max_tokens=1, extra_body=fields).usage for _ in range(2)
    )
    assert first.prompt_tokens_details.cached_tokens <= 8
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 4 * 4
    with pytest.raises(openai.BadRequestError, match="use_beam_search"):
        server.chat(extra_body={"use_beam_search": True})


def test_required_allows_several_calls_and_a_named_function_one(server):
    with server.saying(VALID_CALL * 2):
        (choice,) = server.chat(tools=TOOLS, tool_choice="required").choices
        assert len(choice.message.tool_calls) == 2
        with pytest.raises(openai.BadRequestError, match="ban them all"):
            server.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "tide"}})
