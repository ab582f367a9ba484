"""Each family's markup is found from its template, and read the same however the text is cut."""

import enum
import functools
import json
import re
from unittest import mock

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbjax import SamplingParams
from cbjax.text.replies.markup import Markup
from cbjax.text.replies.parser import Parser, Parts
from cbjax.text.replies.reply_format import ANY_CALLS, Start
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies
from tests.vocabularies import EOS, HERMES, tokenizer_that_calls

pytestmark = pytest.mark.newest_jax

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
EACH = "{% for k, v in c.function.arguments.items() %}"
# How a template writes a call, and how the model might write the one below.
FORMATS = {
    "hermes": (
        HERMES,
        '<tool_call>\n{"name": "a-b", "arguments": {"n": 2, "s": "7"}}\n</tool_call>',
    ),
    "qwen3-coder": (
        f"<tool_call><function={NAME}>{EACH}"
        "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>",
        "<tool_call>\n<function=a-b>\n<parameter=n>\n2\n</parameter>\n"
        "<parameter=s>\n7\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": (
        f"<tool_call>{NAME}\n{EACH}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
        "<tool_call>a-b\n<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n"
        "<arg_key>s</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
    ),
    "llama": (
        f'{{"name": "{NAME}", "parameters": {JSON} }}',
        '{"type": "function", "name": "a-b", "parameters": {"n": 2, "s": "7"}}',
    ),
    "mistral-list": (
        "[TOOL_CALLS] [{{ c.function | tojson }}]",
        '[TOOL_CALLS][{"name": "a-b", "arguments": {"n": 2, "s": "7"}, "id": "123456789"}]',
    ),
    "mistral": (f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", '[TOOL_CALLS]a-b[ARGS]{"n": 2, "s": "7"}'),
    "gemma4": (
        f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{EACH}"
        '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
        '<|tool_call>call:a-b{n:2,s:<|"|>7<|"|>}<tool_call|>',
    ),
    "its-own": ("<<{{ c.function | tojson }}>>", '<<{"name":"a-b","arguments":{"n":2,"s":"7"}}>>'),
    "gpt-oss": (
        f"<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}",
        "<|start|>assistant<|channel|>commentary to=functions.a-b <|constrain|>json<|message|>"
        '{"n": 2, "s": "7"}',
    ),
}
CALL = "a-b", {"n": 2, "s": "7"}
TYPES = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "a-b", "parameters": TYPES}}]
SPECIAL = "[TOOL_CALLS]", "[ARGS]", '<|"|>', "<|tool_call>", "<tool_call|>", "<pad>"
SPECIAL += "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


@functools.cache
def markup_of(family):
    tokenizer = tokenizer_that_calls(FORMATS[family][0], SPECIAL)
    if family == "gpt-oss":
        opening = "<|channel|>analysis<|message|>"
        tokenizer.chat_template = tokenizer.chat_template.replace("<think>", opening)
    if family == "its-own":
        calls = {"open": "<<", "close": ">>", "content": "json", "repeats": True}
        tokenizer.response_template = {
            "start_anchor": "[assistant]",
            "fields": {"tool_calls": calls},
        }
    return Markup.of(Tokenizer(tokenizer), [EOS]), tokenizer


def read(family, pieces, tools=TOOLS):
    params = SamplingParams(chat_template_kwargs={"tools": tools})
    reply = markup_of(family)[0].reply_format(params, ANY_CALLS, Start.NEW_TURN).parser()
    parts = [reply.push(piece, is_last=False) for piece in pieces] + [reply.push("", is_last=True)]
    reasoning, content = (
        "".join(getattr(x, name) for x in parts) for name in ("reasoning", "content")
    )
    return reasoning, content, [call for x in parts for call in x.calls]


@pytest.mark.parametrize("family", sorted(FORMATS.keys() - {"gpt-oss"}))
def test_a_call_is_read_in_the_format_that_the_template_writes(family):
    (markup, tokenizer), call = markup_of(family), FORMATS[family][1]
    count = 1 if family == "mistral-list" else 2
    text = "<think>\nhm\n</think>\n\nSo: " + call * count
    assert read(family, [text]) == read(family, text) == ("hm", "So:", [CALL] * count)
    assert read(family, broken := call[:25]) == ("", broken, [])
    kept = set(tokenizer.convert_ids_to_tokens(list(markup.call_tokens)))
    assert {token for token in SPECIAL if token in call} <= kept
    assert "<pad>" not in kept


def test_the_channels_of_gpt_oss_become_reasoning_content_and_a_call():
    def message(channel, text):
        return f"<|channel|>{channel}<|message|>{text}"

    thought, call = message("analysis", "hm") + "<|end|>", FORMATS["gpt-oss"][1]
    for text, expected in (
        (message("final", "A < B"), ("", "A < B", [])),
        (thought + "<|start|>assistant" + message("final", " Yes."), ("hm", " Yes.", [])),
        (thought + call, ("hm", "", [CALL])),
        (message("commentary", "Wait.") + "<|end|>" + call, ("", "Wait.", [CALL])),
        (message("final <|constrain|>JSON", "{}") + "<|end|>", ("", "{}", [])),
        (f"{thought}<|start|>assistant{thought}" + message("final", "A"), ("hmhm", "A", [])),
        (thought + "<|start|>assistant<|channel|>final", ("hm", "", [])),
        (call.replace("<|constrain|>json", "code"), ("", "", [CALL])),
    ):
        assert read("gpt-oss", [text]) == read("gpt-oss", text) == expected
    markup, tokenizer = markup_of("gpt-oss")
    assert len(markup.reasoning_tokens) == 5
    assert set(tokenizer.convert_ids_to_tokens(list(markup.call_tokens))) == set(SPECIAL[-5:])


HERMES_CALL, XML_CALL, LLAMA_CALL = (FORMATS[x][1] for x in ("hermes", "qwen3-coder", "llama"))
TERSE = '{"name":"a-b","parameters":{"n":"2","s":"7"}}'


def with_text(text):
    return "a-b", {"n": 2, "s": text}


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen3-coder", f"<think>hm\n\n{XML_CALL}", ("hm", "", [CALL])),
        ("hermes", f"<think>hm{HERMES_CALL}\n{HERMES_CALL}\n</think>Ok", ("hm", "Ok", [CALL] * 2)),
        ("hermes", f"<think>{HERMES_CALL}? No.</think>Ok", (f"{HERMES_CALL}? No.", "Ok", [])),
        ("hermes", f"<think>a <tool_call> b</think>{HERMES_CALL}", ("a <tool_call> b", "", [CALL])),
        ("hermes", f"<think>{HERMES_CALL}</think>{HERMES_CALL}", ("", "", [CALL])),
        ("qwen3-coder", "So " + XML_CALL[12:-13] + " ok", ("", "Sook", [CALL])),
        ("qwen3-coder", XML_CALL[12:] * 2, ("", "", [CALL] * 2)),
        ("llama", TERSE, ("", "", [CALL])),
        ("llama", f"<|python_tag|>{TERSE}; {LLAMA_CALL};{TERSE}", ("", "", [CALL] * 3)),
        ("llama", '{"name": "Ann", "age": 3}', ("", '{"name": "Ann", "age": 3}', [])),
        (
            "gemma4",
            '<|tool_call>call:a-b{max-n:2, x.y z:{é:[1,<|"|>a,b:"<|"|>],'
            '<|"|>k:<|"|>:null}}<tool_call|>',
            ("", "", [("a-b", {"max-n": 2, "x.y z": {"é": [1, 'a,b:"'], "k:": None}})]),
        ),
    ],
)
def test_calls_are_read_as_models_really_write_them(family, text, expected):
    assert read(family, [text]) == read(family, text) == expected


@pytest.mark.parametrize(
    ("family", "marker"),
    [
        ("hermes", "</tool_call>"),
        ("qwen3-coder", "</function>"),
        ("llama", "}}; {"),
        ("mistral", "[TOOL_CALLS]"),
        ("gemma4", "}<tool_call|>"),
    ],
)
def test_a_marker_within_a_string_ends_no_call(family, marker):
    text = FORMATS[family][1].replace("7", marker) * 2
    assert read(family, [text]) == read(family, text) == ("", "", [with_text(marker)] * 2)


class Place(pydantic.BaseModel):
    sea: str


class Trip(pydantic.BaseModel):
    to: Place
    back: Place | None
    stops: list[Place]
    speed: enum.IntEnum("Speed", "slow fast")
    is_far: bool
    code: str
    note: str | None


def test_arguments_that_come_as_text_get_the_types_of_their_schema():
    texts = {"to": '{"sea": "1"}', "back": "None", "stops": "[{'sea': 'red'}]", "speed": "2"}
    texts |= {"is_far": "True", "code": "007", "note": "[1]", "other": "1"}
    tags = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in texts.items())
    tools = [{"name": "go", "parameters": Trip.model_json_schema()}]
    ((_, arguments),) = read("qwen3-coder", f"<function=go>\n{tags}</function>", tools)[2]
    values = {"to": {"sea": "1"}, "back": None, "stops": [{"sea": "red"}], "speed": 2}
    assert arguments == texts | values | {"is_far": True}


@pytest.mark.parametrize(
    ("open", "close"), [("<think>", "</think>"), ("<|channel>thought", "<channel|>")]
)
def test_reasoning_is_known_from_a_template_that_only_strips_it(open, close):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = f"{{{{ messages[0].content.split('{close}')[-1] }}}}[bot]"
    markup = Markup.of(Tokenizer(tokenizer), [EOS])
    form = markup.reply_format(SamplingParams(), ANY_CALLS, Start.NEW_TURN)
    assert form.parse(f"{open}\nhm\n{close}Yes") == Parts("hm", "Yes")


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("[user]a <think></s>[assistant]", Start.NEW_TURN),
        ("[user]a</s>[assistant]<think>\n", Start.IN_REASONING),
        ("[user]a</s>[assistant]<think>" + "so " * 99, Start.IN_REASONING),
        ("Question: a\n<think>", Start.IN_REASONING),
        ("[user]a</s>[assistant]<think>\n\n</think>\n\n", Start.IN_ANSWER),
        ("[user]a</s>[assistant]<think>so</think>It is", Start.IN_ANSWER),
        ("[user]a <think></s>[assistant]It is", Start.IN_ANSWER),
        ("A <think> tag is", Start.IN_ANSWER),
    ],
)
def test_a_prompts_tokens_say_whether_the_model_is_reasoning(prompt, start):
    markup, tokenizer = markup_of("hermes")
    assert markup.start_after(tokenizer.encode(prompt)) is start


def test_no_cut_turns_a_draft_in_the_reasoning_into_a_call():
    params = SamplingParams(chat_template_kwargs={"tools": TOOLS})
    form = markup_of("hermes")[0].reply_format(params, ANY_CALLS, Start.NEW_TURN)
    thought = f"Maybe {HERMES_CALL} no, wait."
    reply = f"<think>{thought}</think>I will not."
    for end in range(len(reply) + 1):
        assert not form.parse(reply[:end], is_cut=True).calls
    assert form.parse(f"<think>{thought}") == Parts(reasoning=thought)  # As at a stop string.


def test_a_long_call_is_not_searched_again_at_every_token():
    call = FORMATS["hermes"][1].replace('"7"', f'"{"x" * 50_000}"')
    with mock.patch.object(Parser, "_in_call", autospec=True, side_effect=Parser._in_call) as spy:
        assert read("hermes", call)[2] == [("a-b", {"n": 2, "s": "x" * 50_000})]
    assert spy.call_count < 1100


def test_a_parameter_that_is_never_closed_runs_to_the_end_of_its_call():
    call = FORMATS["qwen3-coder"][1].replace("7\n</parameter>", "7")
    assert read("qwen3-coder", [call])[2] == [CALL]
    assert read("qwen3-coder", [call.replace("7", "<parameter=a>" * 9999)])[2] == []


def test_an_unknown_format_is_not_guessed():
    markup = Markup.of(Tokenizer(tokenizer_that_calls("{{ c.function.name }}!")), [EOS])
    assert (markup.shows_tools, markup.calls) == (True, None)


@given(st.sampled_from(list(FORMATS)), st.data())
def test_the_parts_do_not_depend_on_where_the_text_is_cut(family, data):
    call = FORMATS[family][1]
    words = "<think>", "</think>", "<th", " ", "\n", "a", "}", call, call[:11], call[-12:], '"', ";"
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    cut = data.draw(st.integers(0, len(text)))
    whole = read(family, [text])
    assert whole == read(family, text) == read(family, [text[:cut], text[cut:]])
    has_markup = text.lstrip().startswith("<think>") or "<|start|>" in text
    if not whole[2] and not has_markup:
        assert whole == ("", text, [])


@pytest.mark.parametrize("family", FORMATS)
@given(text=st.text('ab/ \n{}"<', min_size=1, max_size=12).map(lambda x: f"p{x}q"), data=st.data())
@settings(max_examples=4)
def test_a_reply_that_is_cut_anywhere_has_only_whole_calls(family, text, data):
    value = text if family in ("qwen3-coder", "glm", "gemma4") else json.dumps(text)[1:-1]
    call = re.sub("7(?!8)", lambda _: value, FORMATS[family][1])
    count = 1 if family in ("mistral-list", "gpt-oss") else 2
    reply = call * count
    assert read(family, [reply])[2] == [with_text(text)] * count
    for end in range(len(reply)):
        cut = data.draw(st.integers(0, end))
        whole = read(family, [reply[:end]])
        assert whole == read(family, [reply[:cut], reply[cut:end]])
        assert whole[2] == [with_text(text)] * len(whole[2])
        assert len(whole[2]) <= reply[:end].count(value)


@pytest.mark.parametrize(
    ("family", "closing"), [("qwen3-coder", "</parameter>"), ("glm", "</arg_value>")]
)
def test_a_value_that_is_not_closed_takes_in_no_other_argument(family, closing):
    call = FORMATS[family][1].replace(closing, "", 1)
    assert read(family, [call]) == read(family, call) == ("", call, [])


def test_glm_calls_with_no_arguments_and_with_no_line_breaks():
    terse = FORMATS["glm"][1].replace("\n", "")
    for text in f"{terse}<tool_call>f</tool_call>", f"{terse}\n<tool_call>f\n</tool_call>":
        assert read("glm", [text]) == read("glm", text) == ("", "", [CALL, ("f", {})])
