"""The routes."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files

from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from foredraft.server import limits
from foredraft.server.choices import ChatChoice, Choice, TextChoice
from foredraft.server.completions import CompletionRequest, chat_job, completion_job
from foredraft.server.errors import Refusal
from foredraft.server.gate import Gate, Seats
from foredraft.server.metrics import Metrics
from foredraft.server.models import Served, chosen, named
from foredraft.server.replies import Reply
from foredraft.server.wire import Json, json_response

_UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class Policy:
    api_key: str | None = None
    max_batch: int = 32
    max_queue: int = 256


class Service:
    def __init__(self, models: Sequence[Served], policy: Policy) -> None:
        self.models, self.metrics = models, Metrics(models)
        self._policy, self._started = policy, int(time.time())
        # Recordings get threads of their own, or a crowd of them would hold up every prompt.
        self._listeners = CapacityLimiter(policy.max_batch)
        # So do new grammars, which also bounds the memory that compiling them takes.
        self._compilers = CapacityLimiter(limits.COMPILATIONS)

    def app(self, exposed: CollectorRegistry | None = None) -> FastAPI:
        """`exposed` is what /metrics shows, if that is more than this process's figures."""
        app = FastAPI(lifespan=self._lifespan, openapi_url=None, redirect_slashes=False)
        app.post("/v1/chat/completions")(self._generation(chat_job, ChatChoice))
        app.post("/v1/completions")(self._generation(completion_job, TextChoice))
        for path in _UPLOADS:
            app.post(path)(self._dictation)
        app.get("/v1/models")(self._list)
        app.get("/v1/models/{name:path}")(self._describe)
        app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        for path, (name, kind) in _PAGE.items():
            app.get(path)(_static(name, kind))

        @app.get("/metrics")
        def metrics() -> Response:
            registry = exposed or self.metrics.registry
            return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

        app.exception_handler(HTTPException)(_unrouted)
        app.add_middleware(
            Gate,
            api_key=self._policy.api_key,
            public=("/health", *_PAGE),
            uploads=_UPLOADS,
            seats=Seats(self._policy.max_batch + self._policy.max_queue),
            metrics=self.metrics,
        )
        return app

    async def health(self) -> Response:
        if not all(model.runner.scheduler.alive for model in self.models):
            raise Refusal(503, "The engine has stopped. Restart the server.")
        return json_response({"status": "ok"})

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as engines:
            for model in self.models:
                engines.enter_context(model.runner.scheduler.serving())
            yield

    def _generation(
        self, prepare: Callable[[bytes, Sequence[Served]], CompletionRequest], kind: type[Choice]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            body = b"".join([chunk async for chunk in request.stream()])
            arrived = time.perf_counter()
            job = await run_in_threadpool(prepare, body, self.models)
            visit = request.scope["visit"]
            visit.seat(len(job.prompts) * job.asked.n)
            if (orders := await run_in_threadpool(job.orders_at_once)) is None:
                orders = await to_thread.run_sync(job.orders, limiter=self._compilers)
            return await Reply(job, orders, kind, visit, self.metrics, arrived).response()

        return generate

    async def _dictation(self, request: Request) -> Response:
        chosen(self.models, None, speech=True)  # Without one, the upload need not be read.
        # Imported here, so that text models never load FFmpeg.
        from foredraft.server.speech import Dictation

        translate, visit = request.scope["path"].endswith("translations"), request.scope["visit"]
        async with request.form(max_files=1, max_fields=32, max_part_size=2**16) as form:
            dictation = await run_in_threadpool(Dictation, form, self.models, translate, visit)
        return await dictation.response(self._listeners, self.metrics)

    async def _list(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self.models))})

    async def _describe(self, name: str) -> Response:
        return json_response(self._card(named(self.models, name)))

    def _card(self, model: Served) -> Json:
        kind = "speech" if model.speech else "chat" if model.tokenizer.has_chat_template else "text"
        card = {"id": model.name, "object": "model", "created": self._started}
        return {**card, "owned_by": "foredraft", "kind": kind}


def _static(name: str, kind: str) -> Callable[[], Awaitable[Response]]:
    content = (files("foredraft.server") / "page" / name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return send


async def _unrouted(request: Request, error: HTTPException) -> Response:
    """Starlette's own refusals: of a path, a method or a form."""
    message = f"{request.method} {request.scope['path'][:80]}: {error.detail.rstrip('.')}."
    if error.status_code == 404:
        message += " OpenAI's routes are under /v1, so end the client's base URL with that."
    response = Refusal(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
