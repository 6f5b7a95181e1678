"""Errors in OpenAI's shape."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response

from foredraft.core.errors import InputError, whereabouts
from foredraft.server.wire import json_response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

log = logging.getLogger("foredraft")


class Refusal(Exception):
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


def invalid(field: str, message: str, code: str | None = None) -> Refusal:
    named = message if message.startswith(field) else f"{field}: {message}"
    return Refusal(400, named, field, code)


@contextmanager
def blaming(field: str, fields: Mapping[str, str] | None = None) -> Iterator[None]:
    """Pins a mistake on the option that it names, as `fields` calls it, or else on `field`."""
    try:
        yield
    except InputError as error:
        message = str(error)
        if option := error.option:
            field = (fields or {}).get(option, option)
            message = message.replace(option, field, 1)
        code = "context_length_exceeded" if "context holds" in message else None
        raise invalid(field, message, code) from error


def as_refusal(error: Exception) -> Refusal:
    """What the client is told. An unforeseen error is logged, without what may quote a prompt."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, str(error), error.option)
    if isinstance(error, MemoryError):
        log.error("Memory ran out during a request. Lower --max-batch or --prefix-cache-mb.")
        return Refusal(503, "The server ran out of memory. Try again, or send less text.")
    log.error("A request failed with %s", whereabouts(error))
    return Refusal(500, "The server failed on this request. Its log says where.")
