"""An output that ends with `stop` is valid, as jsonschema and pydantic judge it."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.text.constraints.walks import admits, stops, walks

NUMBERS = [0, 1, -1, 7, 100, 0.1, 0.5, -2.75, 1e-7, 99.99, 2**31, 2**53 - 1, 2**53 + 1, 1e300]
NUMBERS += [2**63 - 1, -(2**63) + 1, 1234567890123456789, -1.2345678901234568e18]
LITERALS = [
    None,
    True,
    False,
    "",
    "a",
    'é"\n',
    "\x01",
    0,
    1,
    10,
    1.0,
    0.1,
    -2.5,
    2**53,
    [1],
    {"a": 1},
]
FORMATS = ["date", "date-time", "time", "email", "ipv4", "ipv6", "uuid", "uri", "hostname"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]


def check_valid(texts, schema):
    draft = jsonschema.Draft202012Validator
    judge = draft(schema, format_checker=draft.FORMAT_CHECKER)
    for text in texts:
        assert judge.is_valid(json.loads(text)), (text, schema)


def random_schema(rng, depth=0):
    def some(**options):
        return {name: value for name, value in options.items() if rng.random() < 0.4}

    def part():
        return random_schema(rng, depth + 1)

    def tagged(tag):
        return {"type": "object", "properties": {"op": {"const": tag}, "a": part()}}

    match rng.randrange(11 if depth < 2 else 5):
        case 0 | 1:
            bounds = {name: rng.choice(NUMBERS) for name in rng.sample(BOUNDS, rng.randrange(3))}
            multiple = {"multipleOf": rng.choice([3, 0.5, 2.0])} if rng.random() < 0.2 else {}
            return {"type": rng.choice(["integer", "number"])} | bounds | multiple
        case 2:
            return {"enum": rng.sample(LITERALS, 3)}
        case 3:
            return {"type": "string", "format": rng.choice(FORMATS)}
        case 4:
            pattern = rng.choice([r"^\d+$", "a.", r"^[ae]{2}\w?$"])
            return {"type": "string"} | some(minLength=1, maxLength=3, pattern=pattern)
        case 5 | 6:
            options = some(minItems=2, maxItems=3, uniqueItems=True, prefixItems=[part()])
            return {"type": "array", "items": part()} | options
        case 7:
            others = some(required=["a"], additionalProperties=rng.choice([False, part()]))
            return {"type": "object", "properties": {"a": part(), "e": part()}} | others
        case 8:
            names = rng.choice([{"enum": ["a", "e"]}, {"maxLength": 1}, {"pattern": "^a"}])
            others = some(propertyNames=names, minProperties=rng.choice([1, 2]))
            return {"type": "object", "additionalProperties": part()} | others
        case 9:
            return {rng.choice(["anyOf", "oneOf", "allOf"]): [part(), part()]}
    return {"oneOf": [tagged("a"), tagged(rng.choice("ae"))]}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_outputs_for_generated_schemas_are_valid(seed):
    rng, enforced, outputs = random.Random(seed), 0, []
    for _ in range(150):
        schema = random_schema(rng)
        try:
            own = list(walks(5, json_schema=schema))
        except ValueError:
            continue
        check_valid([text for text, error in own if not error], schema)
        enforced, outputs = enforced + 1, outputs + own
    assert enforced > 90
    assert sum(not error for _, error in outputs) > 0.95 * len(outputs) > 300


def test_numbers_near_their_bounds_are_admitted_if_and_only_if_they_are_valid():
    rng = random.Random(0)

    def number():
        return round(rng.choice([1, 1, 10, 1000]) * rng.uniform(-1, 1), rng.randrange(4)) + 0.0

    for _ in range(60):
        low, high = sorted([number(), number()])
        lower, upper = rng.choice(BOUNDS[::2]), rng.choice(BOUNDS[1::2])
        schema = NUMBER | rng.choice([{lower: low}, {upper: high}, {lower: low, upper: high + 1}])
        judge = jsonschema.Draft202012Validator(schema)
        for bound in low, high, high + 1:
            for step in 0, 0.1, -0.1, 0.01, -0.01:
                near = round(bound + step, rng.randrange(4)) + 0.0
                text = str(int(near)) if near.is_integer() else str(near)
                assert admits(text, json_schema=schema) == judge.is_valid(near), (text, schema)


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Add(pydantic.BaseModel):
    op: Literal["add"] = "add"


class Drop(pydantic.BaseModel):
    op: Literal["drop", "lose"] = "drop"
    count: int = 0


class Both(pydantic.BaseModel):
    op: Literal["both"] = "both"
    steps: list["ScheduledStep"] = pydantic.Field(max_length=2)


ScheduledStep = Annotated[Add | Drop | Both, pydantic.Field(discriminator="op")]
FIELDS = [
    *(ScheduledStep, set[Colour], set[int], frozenset[str], set[bool], set[Level]),
    *(pydantic.conset(pydantic.conint(ge=0, lt=12), min_length=3), pydantic.conbytes(max_length=2)),
    *(dict[Colour, int], dict[uuid.UUID, bool], dict[Literal["a"], int], tuple[int, str]),
    *(pydantic.UUID4, pathlib.Path, bytes, pydantic.Base64Bytes, pydantic.SecretStr),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
    *(pydantic.HttpUrl, pydantic.AnyUrl, ipaddress.IPv4Address, pydantic.IPvAnyAddress),
    *(pydantic.confloat(gt=0, lt=1), pydantic.conint(gt=2**53, le=2**63 - 1), Colour | None),
]
# The schemas that pydantic gives for these admit values that it refuses, or the other way round.
BEYOND_THE_SCHEMA = [dict[int, bool], dict[Level, int], pydantic.NaiveDatetime, decimal.Decimal]
BEYOND_THE_SCHEMA += [
    pydantic.condecimal(max_digits=n, decimal_places=p) for n, p in [(4, 2), (3, None)]
]


def model_with(*kinds):
    fields = {f"f{i}": (kind, ...) for i, kind in enumerate(kinds)}
    return pydantic.create_model("Model", __config__={"extra": "forbid"}, **fields)


@pytest.mark.parametrize("kind", FIELDS + BEYOND_THE_SCHEMA, ids=lambda kind: str(kind)[-40:])
def test_outputs_for_a_pydantic_type_are_valid(kind):
    model = model_with(kind)
    outputs = list(walks(12, json_schema=model))
    assert outputs
    assert [error for _, error in outputs if error] == []
    for text, _ in outputs:
        model.model_validate_json(text)
    if kind in FIELDS:
        check_valid(stops(6, json_schema=model.model_json_schema()), model.model_json_schema())


def test_outputs_for_generated_pydantic_models_are_valid():
    rng, count = random.Random(0), 0
    for _ in range(15):
        a, b, c = rng.sample(FIELDS, 3)
        model = model_with(list[a], model_with(b) | None, dict[str, c])
        texts = stops(4, json_schema=model)
        check_valid(texts, model.model_json_schema())
        count += len([model.model_validate_json(text) for text in texts])
    assert count > 20


def test_a_validator_that_refuses_an_output_makes_it_an_error():
    def even(number):
        assert number % 2 == 0, "it is odd"
        return number

    model = model_with(Annotated[Literal[1, 2], pydantic.AfterValidator(even)])
    verdicts = {json.loads(text)["f0"]: error for text, error in walks(12, json_schema=model)}
    assert verdicts[2] is None
    assert "it is odd" in verdicts[1]


def test_a_date_is_one_that_the_calendar_has():
    for text in [f"{year:04}-02-29" for year in (0, 4, 400, 1900, 1996, 2000, 2023, 2024, 2100)] + [
        *("0000-01-01", "0001-01-01", "2023-04-31", "2023-12-31", "2023-02-28", "2023-11-30")
    ]:
        is_date = jsonschema.FormatChecker().conforms(text, "date")
        assert admits(f'"{text}"', json_schema={"type": "string", "format": "date"}) == is_date


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("email", "customerservicedepartment.o'neil+x@student.cs.ox.ac.uk"),
        ("hostname", "ip-10-0-0-1.ec2.internal"),
        ("uri", "https://b.s3.us-east-1.thehuffingtonpostonline.com/a%20b?c=d"),
        ("uri", "postgresql+psycopg://me:p%40ss@db:65535/"),
        ("uri", "http://[::1]:8000"),
        ("uri", "urn:isbn:0451450523"),
    ],
)
def test_a_format_admits_what_people_write(kind, text):
    assert admits(f'"{text}"', json_schema={"type": "string", "format": kind})


def test_a_decimals_digits_may_lie_on_either_side_of_its_point():
    model = model_with(pydantic.condecimal(max_digits=5))
    for text, is_valid in ("12345", True), ("1.2345", True), ("123.456", False):
        assert admits(f'{{"f0": {text}}}', json_schema=model) == is_valid


def test_options_that_break_json_fail_only_their_own_output():
    schema = array_of({"type": "boolean"}) | {"minItems": 2, "x-guidance": {"item_separator": ";"}}
    assert all("could not be read" in error for _, error in walks(3, json_schema=schema))
    assert not admits("[true;false]", json_schema=schema)


def array_of(items):
    return {"type": "array", "items": items, "uniqueItems": True}


INTEGER, NUMBER, STRING = ({"type": kind} for kind in ("integer", "number", "string"))
INT64 = INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}
RECORD = {"type": "object", "properties": {"a": INTEGER}}
LINKED = {"$id": "urn:x", "type": "array", "items": {"$ref": "#it"}}
LINKED["$defs"] = {"a": {"$anchor": "it", "$ref": "#/$defs/b~1c"}, "b/c": INTEGER}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INT64, "-1234567890123456789", "9223372036854775808"),
        (INTEGER | {"minimum": 1234567890123456789}, "2" + "0" * 18, "1234567890123456768"),
        (INTEGER | {"exclusiveMinimum": 2**53}, "9007199254740999", "9007199254740992"),
        (INTEGER | {"exclusiveMinimum": 0, "exclusiveMaximum": 2}, "1", "2"),
        (NUMBER | {"exclusiveMaximum": 1}, "0.999999", "0.99999999999999999999"),
        (NUMBER | {"exclusiveMinimum": 0.5}, "0.5001", "0.50000000000000000001"),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, "0.001", "0"),
        (NUMBER | {"maximum": 1.7976931348623157e308}, "12.5", "true"),
        (STRING | {"format": "time"}, '"23:59:59.5+01:00"', '"23:58:60Z"'),
        (STRING | {"format": "date", "pattern": "^19"}, '"1999-01-01"', '"2000-01-01"'),
        (STRING | {"format": "uri"}, '"https://en.example.org/a/b?c=d#e"', '"http:"'),
        (NUMBER | {"multipleOf": 1000}, "2500000000000", "2500"),
        ({"properties": {"a": {"pattern": r"^[\u00C0]$"}}}, '{"a": "À"}', '{"\\u0061": "x"}'),
        (RECORD, '{"a": 1, "b": "x"}', '{"a": 1, "\\u0061": "x"}'),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "ab": 1}', '{"a": 1, "a": 1}'),
        (array_of(STRING), '["b", "a", "ab", "a,b"]', '["b", "a", "b"]'),
        (array_of(INTEGER), "[10, 1, 0, 101]", "[10, 1, 10 ]"),
        (array_of(NUMBER), "[0, 0.5, 1]", "[1, 1.0]"),
        (array_of(RECORD), '[{"a": 1}, {"a": 12}, {}]', '[{"a": 1}, { "a":1 }]'),
        (array_of({"enum": [1, 10, "rose", "red"]}), '["red", 1, 10, "rose"]', "[10, 1, 1]"),
        ({"properties": {"a": array_of(True)}}, '{"a": [1], "b": [1, 1]}', '{"a": [1, 1]}'),
        ({"name": "n", "strict": True, "schema": RECORD}, '{"a": 1}', '{"a": ""}'),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": INTEGER}}, "1", "[]"),
        ({"anyOf": [NUMBER, STRING | {"pattern": "^(?!a)"}]}, "1", '"a"'),
        ({"type": "array", "items": [INTEGER], "additionalItems": False}, "[1]", "[1, 1]"),
        (LINKED, "[1]", "[[]]"),
        ({"const": "\x1b[0m"}, '"\\u001b[0m"', '"[0m"'),
    ],
)
def test_what_a_schema_admits(schema, good, bad):
    assert admits(good, json_schema=schema)
    assert not admits(bad, json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"const": 1234567890123456789}, r"1234567890123456789 is beyond ±2\^53"),
        ({"const": -9223372036854775807}, r"beyond ±2\^53"),
        ({"enum": [1, {"id": [2**53 + 1]}]}, r"beyond ±2\^53"),
        (INTEGER | {"minimum": 2**64}, "minimum of 18446744073709551616 is beyond"),
        ({"a": "integer"}, "constrains nothing by 'a'"),
        ({"age": "integer", "required": ["age"]}, "constrains nothing by 'age'"),
        ({"propertyNames": {"enum": ["a", "bb"], "maxLength": 1}}, "propertyNames"),
        ({"name": "f", "parameters": RECORD}, "constrains nothing"),
        ({"properties": {"a": "integer"}}, "a schema must be an object, and one is 'integer'"),
        ({"oneOf": [RECORD, {"type": "object"}]}, "oneOf"),
        ({"not": INTEGER}, "not"),
        ({"$ref": "#/$defs/absent"}, "leads nowhere"),
        (STRING | {"format": "colour"}, "Unknown format: colour"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, message):
    with pytest.raises(ValueError, match=f"^json_schema cannot be enforced: .*{message}"):
        stops(1, json_schema=schema)
