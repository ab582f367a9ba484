"""Every part of a chat reaches the prompt, or the chat is refused."""

import re
import threading

import pytest

import cbjax
from cbjax.text.arrangements import MAX_GROWTH, with_references_replaced
from cbjax.text.chats import render_chat
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies
from tests.tiny import ENGINE

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
CALLS = [{"id": x, "type": "function", "function": {"name": x, "arguments": {}}} for x in "fg"]
USER, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}
CALLING = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULTS = [{"role": "tool", "tool_call_id": x, "content": x.upper()} for x in "gf"]
SYSTEMS = [{"role": "system", "content": text} for text in ("one", "two")]

PLAIN = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
# It reads one system message, the first tool, and a message's first call in place of its text.
NARROW = (
    "{% if messages[0].role == 'system' %}<{{ messages[0].content }}>{% endif %}"
    "{% if tools %}({{ tools[0].function.name }}){% endif %}"
    "{% for m in messages if m.role != 'system' %}"
    "[{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}]{% endfor %}"
)
# Text beside a call is reasoning to it, which it shows only in the turn that is under way.
REASONS = (
    "{% for m in messages %}[{% if not m.tool_calls or loop.last %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}]{% endfor %}"
)
TWO_ROLES = (
    "{% for m in messages if m.role in ['user', 'assistant'] %}[{{ m.content }}]{% endfor %}"
)
# As Mistral's does, it wants short ids, and turns that alternate apart from calls and results.
ALTERNATES = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('order') }}{% endif %}"
    "{% endfor %}{% for m in messages %}{% if m.tool_calls %}({% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    "{{ c.function.name }}{{ c.id if ids }}{% endfor %})"
    "{% else %}[{{ m.content }}{{ m.tool_call_id if ids }}]{% endif %}{% endfor %}"
)
RESULTS_FIRST = (
    "{% for m in messages if m.role != 'tool' %}[{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{% endfor %}{% for r in messages if m.tool_calls and r.role == 'tool' %}"
    "{{ r.content }}{% endfor %}{{ m.content }}]{% endfor %}"
)
WAITING = CALLING | {"content": "wait"}
TAGGED = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


def render(template, messages, **options):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = template
    return render_chat(messages, Tokenizer(tokenizer), options).text


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (PLAIN, [*SYSTEMS, USER], "[one][two][hi]"),
        (NARROW, [*SYSTEMS, USER], "<one\n\ntwo>[hi]"),
        (NARROW, [USER, CALLING, *RESULTS], "[hi][f][F][g][G]"),
        (NARROW, [USER, CALLING | {"content": "wait"}, RESULTS[0]], "[hi][wait][f][g][G]"),
        (REASONS, [USER, CALLING | {"content": "hm"}, *RESULTS, ANSWER], "[hi][fg][G][F][so]"),
        (NARROW, [SYSTEMS[0], USER, SYSTEMS[1]], "<one\n\ntwo>[hi]"),
        (TWO_ROLES, [SYSTEMS[0] | {"role": "developer"}, USER], "[one\n\nhi]"),
        (TWO_ROLES, [*SYSTEMS, USER, ANSWER], "[one\n\ntwo\n\nhi][so]"),
        (ALTERNATES, [USER, USER, ANSWER, ANSWER, USER], "[hi\n\nhi][so\n\nso][hi]"),
        (ALTERNATES, [USER, CALLING, *RESULTS, USER], "[hi](fg)[G][F][][hi]"),
        (ALTERNATES, [USER, WAITING, *RESULTS, ANSWER, USER], "[hi](fg)[G][F][wait\n\nso][hi]"),
        (RESULTS_FIRST, [USER, WAITING, *RESULTS], "[hi][wait][fgGF]"),
        ("<tool_call>" + PLAIN, [CALLING | {"tool_calls": CALLS[:1]}], f"<tool_call>[{TAGGED}]"),
    ],
)
def test_a_chat_is_arranged_only_as_far_as_its_template_needs(template, messages, expected):
    assert render(template, messages) == expected


def test_an_id_that_is_shortened_still_joins_its_call_to_its_result():
    text = render(ALTERNATES, [USER, CALLING, *RESULTS], ids=True)
    f, g = re.fullmatch(r"\[hi\]\(f(\w{9})g(\w{9})\)\[G\2\]\[F\1\]", text).groups()
    assert f != g


def test_a_tool_reaches_a_template_that_needs_a_description_and_knows_no_references():
    template = (
        "{% for t in tools %}{{ t.function.name + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}"
        "({{ p.properties | list | join }}{{ p.default + '!' if p.enum }}){% endfor %}{% endfor %}"
    )
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}}
    properties = {"a": {"$ref": "#/$defs/Node"}, "b": {"enum": [1, 2], "default": 1}}
    function = {"name": "f", "parameters": {"properties": properties, "$defs": {"Node": node}}}
    assert render(template + PLAIN, [USER], tools=[{"function": function}]) == "f(next)(1!)[hi]"


def test_references_within_references_grow_a_tool_only_so_far():
    links = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 9} for i in range(30)}
    tool = {"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": links}}
    assert 2 < len(repr(with_references_replaced(tool))) / len(repr(tool)) < MAX_GROWTH + 2


def lookup(word: str):
    """Looks a word up.

    Args:
        word: Any.
    """


def test_a_tool_may_be_a_function():
    assert render(NARROW, [USER], tools=[lookup]) == "(lookup)[hi]"


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (PLAIN, [USER], {"tools": TOOLS}, "drops tools"),
        (NARROW, [USER], {"tools": TOOLS}, "drops tools"),
        (PLAIN, [USER], {"documents": [{"title": "a", "text": "b"}]}, "drops documents"),
        (PLAIN, [USER, CALLING], {}, "drops the tool_calls of message 1"),
        (PLAIN, [ANSWER | {"function_call": {"name": "f"}}], {}, "drops the function_call of"),
        # Its text is in the prompt all the same, from another message.
        (TWO_ROLES, [USER, USER | {"role": "judge"}], {}, "drops message 1, whose role is 'judge'"),
        (PLAIN, [USER], {"tools": TOOLS[0]}, "tools must be a list"),
        (PLAIN, [USER], {"tools": ["f"]}, "each of tools must be"),
        (PLAIN, [CALLING | {"content": [{"text": "a"}]}], {}, "'content' of message 0 must be a"),
        (PLAIN, [CALLING | {"tool_calls": "f"}], {}, "'tool_calls' of message 0 must be a list"),
    ],
)
def test_what_a_template_drops_is_refused_by_name(template, messages, options, message):
    with pytest.raises(ValueError, match=message):
        render(template, messages, **options)


@pytest.mark.parametrize("prompt", [[USER], "hi", [4, 5]])
def test_an_engine_refuses_tools_that_would_not_reach_the_prompt(engine, prompt):
    with pytest.raises(ValueError, match=r"prompt 0: .* tools"):
        engine.generate([prompt], chat_template_kwargs={"tools": TOOLS})


def test_a_chat_that_is_only_scored_has_its_own_tokens(llama, engine):
    for options, opens in (None, False), ({"add_generation_prompt": True}, True):
        (c,) = engine.generate([USER, ANSWER], max_new_tokens=0, chat_template_kwargs=options)
        expected = llama.tokenizer.apply_chat_template([USER, ANSWER], add_generation_prompt=opens)
        assert c.prompt_ids == expected["input_ids"]


def test_what_is_done_with_a_given_tokenizer_does_not_reach_the_engine(llama):
    tokenizer, prompt, done = vocabularies.byte_level(), "a long prompt" * 4, threading.Event()
    expected = tokenizer.encode(prompt)

    def truncate():
        while not done.wait(1e-5):
            tokenizer(prompt, truncation=True, max_length=8)

    tokenizer(prompt, truncation=True, max_length=8)
    with cbjax.Engine(llama.folder, tokenizer=tokenizer, **ENGINE) as engine:
        tokenizer.add_tokens(["long"])
        (other := threading.Thread(target=truncate)).start()
        try:
            completions = engine.generate([prompt] * 100, max_new_tokens=1)
        finally:
            done.set()
            other.join()
    assert [c.prompt_ids for c in completions] == [expected] * 100


def test_arguments_become_text_for_a_template_that_takes_no_object():
    template = (
        "{% for m in messages %}[{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}]{% endfor %}"
    )
    assert render(template, [USER, CALLING]) == "[hi][f{}g{}]"
