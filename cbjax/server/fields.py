"""Reads a request's JSON, so that no field goes unnoticed."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from cbjax.server.errors import ApiError, bad
from cbjax.utils import checks

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 200  # The parser's own limit.

Json = dict[str, Any]

REQUIRED: Any = object()


async def read_json(request: Request) -> Any:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if declared > MAX_BODY_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ClientDisconnect as error:
        raise ApiError(400, "the client left before the body's end") from error
    except ValueError as error:
        expected = f"JSON in UTF-8, nested at most {MAX_NESTING} deep"
        raise ApiError(400, f"the body must be {expected}: {error}") from error


class Fields:
    """A JSON object whose fields are taken out one by one. A null counts as absent."""

    def __init__(self, name: str, value: Any) -> None:
        if not isinstance(value, dict):
            message = f"{name or 'the body'} must be an object, not {value!r:.60}"
            raise ApiError(400, message, param=name or None)
        self._prefix = name and f"{name}."
        self.rest = {key: item for key, item in value.items() if item is not None}

    def take(self, key: str, check: checks.Check, default: Any = None) -> Any:
        name = self._prefix + key
        if key not in self.rest:
            if default is REQUIRED:
                raise bad(name, f"{name} is required")
            return default
        try:
            return check(name, self.rest.pop(key))
        except ValueError as error:
            raise bad(name, str(error)) from error

    def refuse_the_rest(
        self, harmless: Collection[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """`harmless` fields change no result, and nor do others at their `neutral` values."""
        for key, value in self.rest.items():
            if key not in harmless and value != (neutral or {}).get(key):
                name = self._prefix + key
                message = f"{name} is not supported; leave it out"
                raise ApiError(400, message, param=name, code="unsupported_parameter")


def list_of(each: checks.Check) -> checks.Check:
    def check(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise ValueError(f"{name} must be a list, not {value!r:.60}")
        return [each(f"{name}[{index}]", item) for index, item in enumerate(value)]

    return check
