"""Errors in OpenAI's format."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response

from foredraft.core.errors import InputError, whereabouts
from foredraft.server.serialization import json_response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

log = logging.getLogger("foredraft")


class APIError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **details}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def bad_request(field: str, message: str, code: str | None = None) -> APIError:
    text = message if message.startswith(field) else f"{field}: {message}"
    return APIError(400, text, field, code)


@contextmanager
def attributed_to(field: str, fields: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns an `InputError` into a 400 for the option that it names, or else for `field`.

    `fields` maps an option's name to that of the request's field.
    """
    try:
        yield
    except InputError as error:
        message = str(error)
        if option := error.option:
            field = (fields or {}).get(option, option)
            message = message.replace(option, field, 1)
        code = "context_length_exceeded" if "context holds" in message else None
        raise bad_request(field, message, code) from error


def as_api_error(error: Exception) -> APIError:
    """An unexpected error is logged without its message, which may quote a prompt."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, InputError):
        return APIError(400, str(error), error.option)
    if isinstance(error, MemoryError):
        log.error("Memory ran out during a request. Lower --max-batch or --prefix-cache-mb.")
        return APIError(503, "The server ran out of memory. Try again, or send less text.")
    log.error("A request failed with %s", whereabouts(error))
    return APIError(500, "The server failed on this request. Its log says where.")
