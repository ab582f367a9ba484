"""Errors, in the shape that OpenAI's clients read."""

from typing import Any

LONGEST_MESSAGE = 2000  # One may quote what the client sent.


class ApiError(Exception):
    """An error with an HTTP status, for the client."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def bad(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param)
