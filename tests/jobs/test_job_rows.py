"""What a data set's row means: its prompt, system message, tools, schema and last answer."""

import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbjax import SamplingParams
from cbjax.jobs.behaviours import NEWEST
from cbjax.jobs.entries import Columns
from cbjax.jobs.padding import schema_without_padding
from cbjax.jobs.rules import LastAssistant, Rules
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
TOKENIZER = Tokenizer(vocabularies.byte_level())


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def read(row, last_assistant=None, raw=False, sampling=None, **columns):
    """Its prompt, and its template's variables."""
    params = SamplingParams(**sampling or {})
    rules = Rules(params, Columns(**columns), last_assistant, raw, TOKENIZER, NEWEST)
    before = json.dumps(row)
    entry = rules.entry(row)
    assert json.dumps(entry.carried) == before
    return rules.prompt(entry), rules.params(entry).chat_template_kwargs


def padded(rows):
    return pa.array(rows).to_pylist()


SHAREGPT = [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Why?"}]
PARTS = [{"type": "text", "text": "Why?"}]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"q": "Why?", "prompt": "no", "messages": 7}, {"prompt": "q"}, [USER]),
        ({"seed": "Why?"}, {"prompt": "seed"}, [USER]),
        ({"system": "Why?"}, {"prompt": "system"}, [USER]),
        ({"q": [4, 5]}, {"prompt": "q"}, [4, 5]),
        ({"q": "[4, 5]"}, {"prompt": "q", "raw": True}, "[4, 5]"),
        ({"conversations": SHAREGPT}, {"prompt": "conversations"}, [SYSTEM, USER]),
        ({"prompt": [SYSTEM, USER]}, {}, [SYSTEM, USER]),
        ({"messages": json.dumps([USER])}, {}, [USER]),
        ({"messages": [USER | {"content": PARTS, "name": None}]}, {}, [USER]),
        ({"prompt": "Why?\n", "messages": [SYSTEM, USER]}, {}, [SYSTEM, USER]),
        ({"prompt": [SYSTEM], "messages": [SYSTEM, USER]}, {}, [SYSTEM, USER]),
        ({"prompt": "Why?", "messages": [USER, ANSWER]}, {"prompt": "prompt"}, [USER]),
        ({"prompt": "Why?", "system": "Be brief."}, {}, [SYSTEM, USER]),
        ({"messages": [USER], "System": "Be brief."}, {}, [SYSTEM, USER]),
        ({"messages": [SYSTEM, USER], "system": "Be brief."}, {}, [SYSTEM, USER]),
        (
            {"messages": [SYSTEM, USER], "system": "a"},
            {},
            [SYSTEM | {"content": "a"}, SYSTEM, USER],
        ),
        ({"prompt": "Why?", "system": "", "tools": "[]"}, {"raw": True}, "Why?"),
        ({"prompt": "Why?", "system": "Linux", "tools": "a saw"}, {"chat": []}, [USER]),
    ],
)
def test_the_prompt_of_a_row(row, flags, expected):
    assert read(row, **flags) == (expected, None)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "And?", "messages": [USER]}, {}, "prompt and messages; choose one with --pro"),
        ({"prompt": "Why?"}, {"prompt": "q"}, r"it needs q, and has \['prompt'\]"),
        ({"prompt": "a", "system": "b"}, {"raw": True}, "show its system.* --chat-columns none"),
        ({"prompt_ids": [4], "tools": [tool("f")]}, {}, "show its tools.* --chat-columns none"),
        ({"prompt": "a", "system": 7}, {}, "system must be text.* --chat-columns none"),
        ({"prompt": "a", "tools": "a saw"}, {}, "not valid JSON.* --chat-columns none"),
        (
            {"prompt": "a", "tools": [tool("f")]},
            {"sampling": {"chat_template_kwargs": {"tools": [tool("g")]}}},
            "chat_template_kwargs has others",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "audio"}]}]},
            {},
            "only parts of type",
        ),
        ({"messages": [{"from": "narrator", "value": ""}]}, {}, "is from 'narrator'"),
        ({"messages": [USER, ANSWER]}, {}, "ends with the assistant's .* --last-assistant drop"),
        ({"prompt": "Why?", "messages": [USER, calling({})]}, {}, "ends with the assistant's"),
        ({"messages": [ANSWER]}, {"last_assistant": LastAssistant.DROP}, "leaves no prompt"),
    ],
)
def test_a_row_that_could_mean_two_things_is_refused(row, flags, message):
    with pytest.raises(ValueError, match=message):
        read(row, **flags)


def test_a_last_answer_is_dropped_continued_or_scored():
    row = {"messages": [USER, ANSWER, USER, ANSWER, ANSWER]}
    assert read(row, LastAssistant.DROP) == ([USER, ANSWER, USER], None)
    assert read(row, LastAssistant.CONTINUE) == (row["messages"], {"continue_final_message": True})
    assert read({"messages": [USER]}, LastAssistant.CONTINUE) == ([USER], None)
    assert read(row, sampling={"max_new_tokens": 0}) == (row["messages"], None)
    new_turn = {"add_generation_prompt": True}
    assert read(row, sampling={"chat_template_kwargs": new_turn}) == (row["messages"], new_turn)


def test_tools_and_calls_are_the_same_padded_or_as_json_text():
    result = {"role": "tool", "content": "7", "tool_call_id": "1"}
    rows = [
        {
            "messages": [USER, calling({"a": 1}), result],
            "tools": [tool("f", a={"type": "integer"})],
        },
        {"messages": [USER, calling({"b": "x"}), result], "tools": [tool("g", b={}), tool("h")]},
    ]
    flags = {"chat_template_kwargs": {"think": True}}
    for row, from_arrow in zip(rows, padded(rows), strict=True):
        assert from_arrow != row
        arguments = json.dumps(row["messages"][1]["tool_calls"][0]["function"]["arguments"])
        messages = [USER, calling(arguments) | {"content": None}, result]
        as_text = {"messages": messages, "tools": json.dumps(row["tools"])}
        for form in row, from_arrow, as_text:
            expected = row["messages"], {"think": True, "tools": row["tools"]}
            assert read(form, sampling=flags) == expected
    meant = [USER, calling({"a": None}), result]
    assert read({"messages": meant}) == (meant, None)


LEAVES = [
    {"type": "string"},
    {"type": "string", "const": "a"},
    {"type": "string", "enum": ["a", None], "default": "a"},
    {"type": "integer", "minimum": 0, "description": "Any."},
    {"const": None},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
]
NAMES = st.sampled_from(["a", "const", "default", "properties", "type"])
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.dictionaries(NAMES, inner, min_size=1, max_size=2).map(
        lambda fields: {"type": "object", "properties": fields, "required": list(fields)}
    ),
    max_leaves=4,
)


@given(st.lists(SCHEMAS, min_size=2, max_size=3))
def test_a_schema_that_arrow_padded_is_restored_with_the_nulls_that_it_meant(schemas):
    assert list(map(schema_without_padding, schemas)) == schemas
    assert list(map(schema_without_padding, padded([*schemas, {"title": "a"}])))[:-1] == schemas


def test_a_schema_that_is_not_padded_keeps_a_null_default_of_any_type():
    schema = {"properties": {"a": {"type": "string", "default": None}}}
    assert schema_without_padding(schema) == schema
