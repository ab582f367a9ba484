"""The schema of a pydantic model, with demands that pydantic makes but leaves out of its own."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from cbjax.text.constraints import formats

INTEGER = "(?:0|-?[1-9][0-9]*)"
MOST_PLACES = 8
KEY_PATTERNS = {"int": INTEGER, "float": rf"{INTEGER}(?:\.[0-9]+)?", "bool": "(?:true|false)"}


def strict_schema(model: Any, usual: dict[str, Any]) -> dict[str, Any]:
    """`usual` is what the model gave, which stands if the model has its own way to make it."""
    try:
        return model.model_json_schema(schema_generator=StrictSchema)
    except TypeError:
        return usual


class StrictSchema(GenerateJsonSchema):
    """pydantic's generator of schemas, made stricter for the types whose schemas admit too much."""

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return _matching(f"{formats.DATE}T{formats.LOCAL_TIME}")
        return super().datetime_schema(schema)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        if schemes := schema.get("allowed_schemes"):
            return _matching(f"(?:{'|'.join(map(re.escape, schemes))}){formats.AFTER_SCHEME}")
        return super().url_schema(schema)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Its string form would admit any text."""
        usual = super().decimal_schema(schema)
        number = next((x for x in usual.get("anyOf", ()) if x.get("type") == "number"), None)
        if number is None:
            return usual
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is None:
            return number if places is None else number | {"allOf": [{"multipleOf": 10**-places}]}
        splits = range(min(digits, MOST_PLACES) + 1) if places is None else [places]
        return number | {"anyOf": [_with_digits(digits - own, own) for own in splits]}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        usual = super().dict_schema(schema)
        if pattern := KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type")):
            usual["propertyNames"] = _matching(pattern)
        if "patternProperties" in usual:
            usual["additionalProperties"] = False
        return usual


def _with_digits(whole: int, places: int) -> JsonSchemaValue:
    return {
        "multipleOf": 10**-places,
        "exclusiveMinimum": -(10**whole),
        "exclusiveMaximum": 10**whole,
    }


def _matching(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^{pattern}$"}
