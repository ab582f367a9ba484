"""No constraint can end the process, or take its time or memory."""

import json
from unittest import mock

import psutil
import pytest

from cbjax import SamplingParams
from cbjax.text.constraints import grammars as grammars_module
from cbjax.text.constraints import trials
from cbjax.text.constraints.grammars import PREAMBLE, Grammars
from cbjax.text.constraints.references import MAX_NESTING, MAX_REFERENCE_DEPTH
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies
from tests.text.constraints.walks import ANSWER_ALONE, admits, checked


def chain(length, is_cycle=False):
    def link(to):
        return {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": f"#/$defs/{to}"}}]}

    definitions = {str(i): link(i + 1) for i in range(length - 1)}
    definitions[str(length - 1)] = link(0) if is_cycle else {"type": "null"}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def nested(depth):
    return {"type": "null"} if not depth else {"type": "array", "items": nested(depth - 1)}


SETS_OF_ONE_ENUM = {
    "prefixItems": [{"items": {"$ref": "#/$defs/a"}, "uniqueItems": True}] * 1000,
    "$defs": {"a": {"enum": list(range(5000))}},
}


def test_listed_keys_within_listed_keys_do_not_multiply():
    schema = {"type": "null"}
    for _ in range(20):
        keys = {"propertyNames": {"enum": list("abcdefgh")}}
        schema = {"type": "object", "additionalProperties": schema} | keys
    assert admits('{"h": {"a": {}}}', json_schema=schema)


@pytest.mark.parametrize("is_cycle", [False, True])
def test_references_work_up_to_their_limit(is_cycle):
    assert admits("[[null]]", json_schema=chain(MAX_REFERENCE_DEPTH, is_cycle))
    for length in MAX_REFERENCE_DEPTH + 1, 2000:
        with pytest.raises(ValueError, match="a chain of over 256 references"):
            admits("null", json_schema=chain(length, is_cycle))


def test_large_constraints_within_the_limits_work():
    names = [f"field {i}" for i in range(500)]
    record = {"properties": {name: {"type": "integer"} for name in names}, "required": names}
    assert admits(json.dumps(dict.fromkeys(names, 1)), json_schema=record)
    assert admits("item 19999", choices=[f"item {i}" for i in range(20_000)])
    assert admits("[" * MAX_NESTING + "null" + "]" * MAX_NESTING, json_schema=nested(MAX_NESTING))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "a?" * 20_000}, "40,000 characters, and the limit is 32,768"),
        ({"regex": "(" * 2**23}, "the limit is 32,768"),
        ({"choices": ["a" * 2**21]}, "the limit is 2,097,152"),
        ({"json_schema": {"const": "a" * 2**21}}, "the limit is 2,097,152"),
        ({"json_schema": nested(MAX_NESTING + 1)}, "nested over 50 deep"),
        ({"json_schema": SETS_OF_ONE_ENUM}, "refer to over 500,000 values"),
        ({"regex": "a?" * 1000}, "too many expressions"),
    ],
)
def test_one_past_a_limit_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        checked(**fields)


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"MAX_SECONDS": 0.05}, "over 0.05 s"), ({"MAX_BYTES": 2**23}, "over 8.* MiB")],
)
def test_a_costly_compile_is_cut_off(limits, message):
    with mock.patch.multiple(trials, **limits), pytest.raises(ValueError, match=message):
        checked(regex="a?" * 16_000)
    assert admits("a", regex="a?")


def test_a_grammar_that_crashes_llguidance_ends_only_the_child():
    """Narrowing refuses this schema, but there may be others like it."""
    own = trials.Trials()
    with pytest.raises(ValueError, match="it crashes llguidance"):
        own.bytes_to_compile(PREAMBLE + f"start: %json {json.dumps(chain(5000))}")
    assert own.bytes_to_compile('start: "a"')


def test_the_cache_is_bounded_in_bytes_and_the_child_ends_with_its_engine():
    before = set(psutil.Process().children())
    tokenizer = Tokenizer(vocabularies.byte_level())
    own = Grammars(tokenizer, tokenizer.size, [vocabularies.EOS])
    with mock.patch.object(grammars_module, "CACHE_BYTES", 3.5 * trials.MAX_SLACK):
        first, *_ = [
            own.checked(SamplingParams(regex=f"a{{{n}}}"), ANSWER_ALONE) for n in range(1, 9)
        ]
        with pytest.raises(ValueError, match="unclosed group"):
            own.checked(SamplingParams(regex="a("), ANSWER_ALONE)
        assert len(own._cache) == 3
        assert first().fault_in("a") is None
    assert len(set(psutil.Process().children()) - before) == 1
    del own, first, _
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("moment", ["_wait_until_ready", "_exchange"])
def test_a_child_that_is_killed_is_replaced(moment):
    method, killed = getattr(trials.Child, moment), []

    def after_a_kill(child, *arguments):
        if not killed:
            killed.append(child._process.kill())
        return method(child, *arguments)

    with mock.patch.object(trials.Child, moment, after_a_kill):
        assert trials.Trials().bytes_to_compile('start: "a"') > 0
    assert killed
