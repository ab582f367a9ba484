"""Samples a real model under varied JSON schemas, and fails if a finished output does not validate.

It needs the test extra, for jsonschema.
"""

import argparse
import collections
import json

import jsonschema

import cbjax


def record(**properties: dict) -> dict:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


TEXT, NUMBER = {"type": "string", "maxLength": 24}, {"type": "number"}
TREE = record(leaf=TEXT, child={"anyOf": [{"type": "null"}, {"$ref": "#"}]})
SCHEMAS = {
    "a person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a verdict": record(label={"enum": ["good", "bad", "médiocre 🦩"]}, sure={"type": "boolean"}),
    "a few colours": {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 4},
    "a price": record(euros=NUMBER | {"exclusiveMinimum": 0.5, "maximum": 99.25}),
    "an event": record(day={"type": "string", "format": "date"}, note={"type": ["string", "null"]}),
    "a product code": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "a tree": TREE,
    "a route": {"$defs": {"point": record(x=NUMBER, y=NUMBER)}}
    | record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
    "a pair": {"type": "array", "prefixItems": [TEXT, {"type": "integer", "multipleOf": 5}]}
    | {"items": False, "minItems": 2},
    "anything about a cat": {"type": "object"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--n", type=int, default=20, help="samples for each schema")
    arguments = parser.parse_args()
    chats = [[{"role": "user", "content": f"Write {what} as short JSON."}] for what in SCHEMAS]
    sampling = [cbjax.SamplingParams(json_schema=schema) for schema in SCHEMAS.values()]
    fields = {"n": arguments.n, "temperature": 1.0, "seed": 0, "max_new_tokens": 96}
    completions = cbjax.generate(arguments.model, chats, sampling, **fields)
    checker = jsonschema.FormatChecker()
    for c in completions:
        if c.finish_reason == "stop":
            schema = sampling[c.prompt_index].json_schema
            jsonschema.validate(json.loads(c.text), schema, format_checker=checker)
    endings = collections.Counter(c.finish_reason for c in completions)
    print(f"{len(completions)} samples ended with {dict(endings)}; each that stopped is valid")


if __name__ == "__main__":
    main()
