"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class APIError(Exception):
    """`param` is the field of the request that is at fault, and `code` is OpenAI's name for the fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_request(error: Exception, param: str | None = None) -> APIError:
    """From the library's own error, whose message starts with the name of a call that the client never made."""
    return APIError(400, str(error).split(": ", 1)[-1], param)
