"""Whatever a reply's grammar admits is read back as valid, and it admits what models write."""

import functools
import json
import random
import re
from typing import Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from cbjax import SamplingParams
from cbjax.text.constraints.grammars import MAX_TOOLS, Grammars
from cbjax.text.replies.reply_format import ANY_CALLS, Start, ToolChoice
from tests.text.constraints.test_schemas import random_schema
from tests.text.constraints.walks import allowed
from tests.text.test_replies import CALL, FORMATS, TYPES, Place, markup_of
from tests.vocabularies import EOS

FAMILIES = sorted(FORMATS.keys() - {"its-own"})
REQUIRED = ToolChoice(is_required=True)
ANSWER = {"type": "array", "items": {"enum": ["<tool_call>", "</think>", 1]}, "uniqueItems": True}
NEXT = "<|start|>assistant"


class Tree(pydantic.BaseModel, extra="forbid"):
    label: Literal["a", "1", None]
    branches: list["Tree"] = pydantic.Field([], max_length=2)


class Trip(pydantic.BaseModel, extra="forbid"):
    to: Place
    note: str | None
    days: int = pydantic.Field(ge=1, le=9)
    code: str = pydantic.Field("a1", pattern=r"^[a-c]\d$")
    word: str = pydantic.Field("ab", min_length=2, max_length=3)
    is_far: bool = False
    prices: dict[str, bool] = {}
    tree: Tree | None = None
    extra: Any = None


class Hand(pydantic.BaseModel, extra="forbid"):
    cards: set[Literal[1, 2, 3]] = pydantic.Field(min_length=2)


class Either(pydantic.BaseModel, extra="forbid"):
    value: Literal["7"] | pydantic.conint(ge=10)


SCHEMAS = {"a-b": TYPES | {"required": ["n"]}, "a": {"additionalProperties": False}}
SCHEMAS |= {x.__name__: x.model_json_schema() for x in (Trip, Tree, Hand, Either)}


@functools.cache
def grammars(family):
    tokenizer = markup_of(family)[0].tokenizer
    return Grammars(tokenizer, tokenizer.size, [EOS])


def constrained(family, schemas, choice=ANY_CALLS, start=Start.NEW_TURN, strict=True, **fields):
    tools = [{"name": name, "parameters": x, "strict": strict} for name, x in schemas.items()]
    params = SamplingParams(chat_template_kwargs={"tools": tools}, **fields)
    form = markup_of(family)[0].reply_format(params, choice, start)
    return form, grammars(family).checked(params, form)


def thought(family, text):
    if family == "gpt-oss":
        return f"<|channel|>analysis<|message|>{text}<|end|>{NEXT}"
    return f"<think>\n{text}\n</think>\n\n"


def answer(family, text):
    return f"<|channel|>final<|message|>{text}" if family == "gpt-oss" else text


def call_of(family):
    return FORMATS[family][1].removeprefix(NEXT)


def read(family, text, *arguments, **options):
    """The reply's parts, or None if the grammar does not admit it."""
    form, new_constraint = constrained(family, *arguments, **options)
    constraint, ids = new_constraint(), []
    for token in [*markup_of(family)[1].encode(text, add_special_tokens=False), EOS]:
        constraint.follow(ids, 0)
        if not allowed(constraint)[token]:
            return None
        ids.append(token)
    parts = form.parse(text)
    return parts.reasoning, parts.content, parts.calls


def admitted(family, new_constraint, count, rng):
    """Texts that come to their EOS. Each is made of markup and of scraps, as far as they fit."""
    tokenizer, call = markup_of(family)[1], call_of(family)
    markup = [call, thought(family, "hm"), answer(family, ""), call.partition("a-b")[0]]
    markup += ["</think>", "\n</parameter>", "</function>", '<|"|>', "<|end|>", ";", "None"]
    scraps = [tokenizer.encode(x, add_special_tokens=False) for x in [*markup, *'"]}"]}1,'] if x]
    for _ in range(count):
        constraint, ids, wanted = new_constraint(), [], []
        while len(ids) < 400:
            constraint.follow(ids, 0)
            mask = allowed(constraint)
            if not mask.any():
                break
            if mask[EOS] and (mask.sum() == 1 or rng.random() < 0.03):
                text = constraint.vocabulary.text_of(ids).decode()
                yield text, constraint.failure or constraint.fault_at_eos(ids)
                break
            if not (wanted and mask[wanted[0]]):
                mask[EOS] = 0
                options = np.flatnonzero(mask).tolist()
                marks = [x for x in options if constraint.vocabulary.spellings[x].strip()]
                wanted = rng.choice([x for x in scraps if mask[x[0]]] or [None])
                if not wanted or rng.random() < 0.4:
                    wanted = [rng.choice(marks or options)]
            ids, wanted = [*ids, wanted[0]], wanted[1:]


def streamed(form, text):
    parser = form.parser()
    parts = [parser.push(x, is_last=False) for x in text] + [parser.push("", is_last=True)]
    return "".join(x.content for x in parts), [call for x in parts for call in x.calls]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"choice": REQUIRED},
        {"json_schema": ANSWER, "start": Start.IN_REASONING},
        {"regex": ".{0,9}"},
    ],
    ids=["auto", "required", "schema", "regex"],
)
def test_every_reply_is_valid_calls_or_a_valid_answer(family, options):
    form, new_constraint = constrained(family, SCHEMAS, **options)
    found = list(admitted(family, new_constraint, 12, random.Random(0)))
    for text, error in found:
        parts = form.parse(text)
        assert (error, streamed(form, text)) == (None, (parts.content, parts.calls)), text
        for name, arguments in parts.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
        if "choice" in options:
            assert (len(parts.calls), parts.content) == (1, ""), text
        elif parts.calls:
            assert not (options and parts.content), text
        elif "json_schema" in options:
            jsonschema.validate(json.loads(parts.content), ANSWER)
        elif "regex" in options:
            assert re.fullmatch(options["regex"], parts.content), text
    assert len(found) > 5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3-coder", "gemma4"])
def test_arguments_for_generated_schemas_are_valid(family):
    rng, calls = random.Random(0), 0
    one_call = ToolChoice(is_required=True, is_parallel=False)
    for _ in range(150):
        schema = {"properties": {"x": random_schema(rng)}, "required": ["x"]}
        try:
            form, new_constraint = constrained(family, {"f": schema}, one_call, Start.IN_ANSWER)
        except ValueError:
            continue
        for text, error in admitted(family, new_constraint, 3, rng):
            if not error:
                jsonschema.validate(form.parse(text).calls[0].arguments, schema)
                calls += 1
    assert calls > 200


@pytest.mark.parametrize("family", FAMILIES)
def test_it_admits_reasoning_text_and_calls_in_the_models_own_format(family):
    call, hm = call_of(family), thought(family, "No <tool_call> is due.")
    said = "No <tool_call> is due."
    assert read(family, call, SCHEMAS) == ("", "", [CALL])
    assert read(family, hm + call, SCHEMAS, REQUIRED) == (said, "", [CALL])
    assert read(family, hm + answer(family, "A {b} <c>"), SCHEMAS) == (said, "A {b} <c>", [])
    assert read(family, hm + answer(family, "No"), SCHEMAS, REQUIRED) is None
    for wrong in call.replace("2", "2.5"), call.replace("a-b", "a-c"):
        assert read(family, wrong, SCHEMAS) is None

    both = {"json_schema": {"required": ["name"], "type": "object"}, "strict": False}
    named = json.dumps({"name": call.replace('"', "")[:40]})
    assert read(family, hm + answer(family, named), SCHEMAS, **both) == (said, named, [])
    assert read(family, hm + call.replace('"type": "function", ', ""), SCHEMAS, **both)[2] == [CALL]
    for wrong in answer(family, "No"), call.replace("2", "2.5"):
        assert read(family, hm + wrong, SCHEMAS, **both) is None


def test_calls_may_end_the_reasoning_and_be_several_unless_that_is_turned_off():
    text = "hm\n\n" + "\n".join([call_of("qwen3-coder")] * 2)
    assert read("qwen3-coder", text, SCHEMAS | {"Hand": {}}, start=Start.IN_REASONING) == (
        "hm",
        "",
        [CALL] * 2,
    )
    one = ToolChoice(is_parallel=False)
    assert read("qwen3-coder", text, SCHEMAS | {"Hand": {}}, one, Start.IN_REASONING) is None


TRIP = {"days": 3, "is_far": True, "note": 'a "b"\n', "prices": {"a-b": True}, "to": {"sea": "1"}}


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (
            "qwen3-coder",
            "<tool_call>\n<function=Trip>\n<parameter=days>\n3\n</parameter>\n<parameter=is_far>\n"
            'True\n</parameter>\n<parameter=note>\na "b"\n\n</parameter>\n<parameter=prices>\n'
            '{"a-b": true}\n</parameter>\n<parameter=to>\n{"sea": "1"}\n</parameter>\n</function>\n'
            "</tool_call>",
        ),
        (
            "gemma4",
            '<|tool_call>call:Trip{days:3,is_far:true,note:<|"|>a "b"\n<|"|>,prices:{a-b:true},'
            'to:{sea:<|"|>1<|"|>}}<tool_call|>',
        ),
    ],
)
def test_arguments_that_are_not_json_may_come_in_any_order(family, text):
    assert read(family, text, SCHEMAS) == ("", "", [("Trip", TRIP)])


def test_a_call_that_cannot_be_read_back_is_an_error_and_never_a_stop():
    _, new_constraint = constrained(
        "hermes", {"a-b": {"properties": {"n": {"type": "number"}, "s": {}}}}
    )
    assert new_constraint().fault_in(call_of("hermes").replace("2", "2e99")) is None
    assert "too large" in new_constraint().fault_in(call_of("hermes").replace("2", "2e999"))


def test_it_takes_as_many_tools_as_its_limit_says():
    schemas = {f"tool{i}": {"properties": {f"p{i}": {}}} for i in range(MAX_TOOLS - 1)}
    schemas["a-b"] = TYPES
    assert read("llama", call_of("llama"), schemas) == ("", "", [CALL])
    with pytest.raises(ValueError, match="there are 257, and the limit is 256"):
        constrained("llama", schemas | {"more": {}})


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced():
    schemas = {"a-b": TYPES, "odd": {"properties": {"n": {"not": {}}}}}
    with pytest.raises(ValueError, match=r"strict tool 'odd' cannot be enforced.*not"):
        constrained("hermes", schemas)
    call = call_of("hermes")
    assert read("hermes", call.replace("a-b", "odd"), schemas, REQUIRED, strict=False)
    assert not read("hermes", call.replace("2", "2.5"), schemas, REQUIRED, strict=False)
    with pytest.raises(ValueError, match=r"^json_schema cannot be enforced"):
        constrained("hermes", schemas, strict=False, json_schema={"type": "bird"})
