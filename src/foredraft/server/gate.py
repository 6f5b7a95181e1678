"""What every request passes first: the key, the limits, and a watch for a client that leaves."""

import hashlib
import hmac
from collections.abc import Collection
from contextlib import ExitStack

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.server import limits
from foredraft.server.errors import Refusal, as_refusal, invalid
from foredraft.server.metrics import Metrics


class Seats:
    """Answers that are running or waiting. Only the event loop counts them."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.taken = capacity, 0


class Visit(ExitStack):
    """One request. What is pushed here is undone when it ends, however that comes about."""

    def __init__(self, seats: Seats) -> None:
        super().__init__()
        self._seats, self._held = seats, 0
        self.status = 499  # As nginx marks a client that left before its answer was complete.
        self.callback(self._hold, 0)

    def seat(self, answers: int) -> None:
        seats = self._seats
        if answers > seats.capacity:
            raise invalid(
                "n", f"This server holds {seats.capacity} answers at once. Ask for fewer."
            )
        if seats.taken - self._held + answers > seats.capacity:
            raise Refusal(429, "The server's queue is full. Try again soon.", code="queue_full")
        self._hold(answers)

    def _hold(self, answers: int) -> None:
        self._seats.taken += answers - self._held
        self._held = answers


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        public: Collection[str],
        uploads: Collection[str],
        seats: Seats,
        metrics: Metrics,
    ) -> None:
        self._app, self._public, self._uploads = app, public, uploads
        self._seats, self._metrics = seats, metrics
        self._key = None if api_key is None else hashlib.sha256(api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        limit = limits.UPLOAD_BYTES if path in self._uploads else limits.BODY_BYTES
        with Visit(self._seats) as visit:
            if scope["method"] == "POST":
                visit.callback(lambda: self._metrics.requests.labels(visit.status).inc())
            async with anyio.create_task_group() as tasks:
                line = _Line(receive, send, limit, visit, tasks.cancel_scope)
                tasks.start_soon(line.watch)
                try:
                    self._admit(scope, path, limit, visit)
                    await self._app({**scope, "visit": visit}, line.receive, line.send)
                except Exception as error:
                    response = as_refusal(error).response()
                    if line.status is None:
                        await response(scope, line.receive, line.send)
                tasks.cancel_scope.cancel()
        return None

    def _admit(self, scope: Scope, path: str, limit: int, visit: Visit) -> None:
        """From the headers alone."""
        headers = Headers(scope=scope)
        if self._key is not None and path not in self._public:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Digests have one length, so the time taken does not tell the key's length either.
            given = hashlib.sha256(key.strip().encode("latin-1")).digest()
            if not hmac.compare_digest(given, self._key) or scheme.lower() != "bearer":
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise Refusal(401, message, code="invalid_api_key")
        if int(headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        if scope["method"] == "POST":
            visit.seat(1)


class _Line:
    """The connection. It cancels the request when the client leaves or stalls."""

    def __init__(
        self, receive: Receive, send: Send, limit: int, visit: Visit, request: anyio.CancelScope
    ) -> None:
        self._receive, self._send, self._limit = receive, send, limit
        self._visit, self._request = visit, request
        self._received, self._body_read = 0, anyio.Event()
        self._body_due = anyio.current_time() + limits.STALL_SECONDS
        self.status: int | None = None

    async def watch(self) -> None:
        await self._body_read.wait()
        await self._receive()  # After the body, only a disconnection can come.
        self._request.cancel()

    async def receive(self) -> Message:
        if self._body_read.is_set():
            await anyio.sleep_forever()
        allowed = self._body_due + self._received / limits.BODY_BYTES_A_SECOND
        try:
            with anyio.fail_after(min(limits.STALL_SECONDS, allowed - anyio.current_time())):
                message = await self._receive()
        except TimeoutError:
            raise Refusal(408, "The request's body comes too slowly. Send it again.") from None
        if message["type"] == "http.disconnect":
            await self._hang_up()
        self._received += len(message.get("body", b""))
        if self._received > self._limit:
            raise _too_large(self._limit)
        if not message.get("more_body"):
            self._body_read.set()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif self.status and not message.get("more_body") and self._visit.status == 499:
            self._visit.status = self.status
        try:
            with anyio.fail_after(limits.STALL_SECONDS):
                await self._send(message)
        except OSError:  # A timeout is one too.
            await self._hang_up()

    async def _hang_up(self) -> None:
        self._request.cancel()
        await anyio.sleep_forever()


def _too_large(limit: int) -> Refusal:
    message = f"The request's body is larger than {limit // 2**20} MiB. Send less at a time."
    return Refusal(413, message, code="request_too_large")
