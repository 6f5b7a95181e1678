"""Submits a prepared request to the engine, and builds the response from its output."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from foredraft.core.errors import GrammarError
from foredraft.core.results import Piece, Stats
from foredraft.requests.request import Request
from foredraft.server import limits
from foredraft.server.choices import Choice
from foredraft.server.errors import as_api_error
from foredraft.server.metrics import Metrics, SequenceMetrics
from foredraft.server.middleware import RequestContext
from foredraft.server.preprocessing import PreparedRequest
from foredraft.server.serialization import Json, json_response, sse_event

Event = list[Piece] | Exception


class ResponseBuilder:
    def __init__(
        self,
        prepared: PreparedRequest,
        requests: Sequence[Request],
        choice_type: type[Choice],
        context: RequestContext,
        metrics: Metrics,
        arrived: float,
    ) -> None:
        self._prepared, self._requests, self._context = prepared, requests, context
        self._choices = [choice_type(prepared, index) for index in range(len(requests))]
        self._sequence_metrics = [SequenceMetrics(metrics, arrived) for _ in requests]
        self._outputs: list[list[Piece]] = [[] for _ in requests]
        self._stats: dict[int, Stats] = {}
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        streamed = prepared.body.stream
        self._head = {
            "id": f"{choice_type.id_prefix}-{secrets.token_hex(12)}",
            "object": choice_type.chunk_object if streamed else choice_type.response_object,
            "created": int(time.time()),
            "model": prepared.model.name,
        }

    async def response(self) -> Response:
        listener = partial(_relay, asyncio.get_running_loop(), self._events)
        for index, request in enumerate(self._requests):
            handle = self._prepared.model.runner.submit(request, partial(listener, index))
            handle.paused = partial(_backed_up, self._events)
            self._context.callback(handle.cancel)
        if self._prepared.body.stream:
            return event_stream(self._chunks(), self._context, "data: [DONE]\n\n")
        async for _ in self._steps():
            pass
        return await run_in_threadpool(self._full_response)

    async def _steps(self) -> AsyncIterator[tuple[int, list[Piece]]]:
        while len(self._stats) < len(self._choices):
            index, pieces = await self._events.get()
            if self._events.qsize() == limits.UNSENT_STEPS - 1:
                self._prepared.model.runner.scheduler.wake()
            if isinstance(pieces, GrammarError) and self._prepared.tools:
                content = "".join(piece.text for piece in self._outputs[index])
                raise self._prepared.tools.attribute_error(pieces, content)
            if isinstance(pieces, Exception):
                raise pieces
            self._outputs[index] += pieces
            self._sequence_metrics[index].step(pieces)
            if result := pieces[-1].result:
                self._stats[index] = result.stats
            yield index, pieces

    def _full_response(self) -> Response:
        outputs = zip(self._choices, self._outputs, strict=True)
        choices = [choice.write(pieces) for choice, pieces in outputs]
        return json_response({**self._head, "choices": choices, "usage": self._usage()})

    async def _chunks(self) -> AsyncIterator[Json]:
        include_usage = self._prepared.body.stream_options.include_usage
        head = {**self._head, "usage": None} if include_usage else self._head
        for choice in self._choices:
            if first := choice.first_chunk():
                yield {**head, "choices": [first]}
        async for index, pieces in self._steps():
            yield {**head, "choices": [self._choices[index].write(pieces)]}
        if include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        outputs = self._stats.values()
        firsts = [
            stats for index, stats in self._stats.items() if index % self._prepared.body.n == 0
        ]
        prompt = sum(stats.prompt_tokens for stats in firsts)
        completion = sum(stats.new_tokens for stats in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in outputs),
                "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in outputs),
            },
        }


def event_stream(
    bodies: AsyncIterator[Json], context: RequestContext, ending: str = ""
) -> Response:
    """The status has been sent by the time anything fails, so an error is the last event."""

    async def events() -> AsyncIterator[str]:
        try:
            async for body in bodies:
                yield sse_event(body)
                await asyncio.sleep(0)  # Or a backlog would starve other clients.
        except Exception as error:
            api_error = as_api_error(error)
            context.status = api_error.status
            yield sse_event(api_error.body())
        yield ending

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The second is for nginx.
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")


def _backed_up(events: asyncio.Queue[tuple[int, Event]]) -> bool:
    return events.qsize() >= limits.UNSENT_STEPS


def _relay(
    loop: asyncio.AbstractEventLoop,
    events: asyncio.Queue[tuple[int, Event]],
    index: int,
    event: Event,
) -> None:
    with suppress(RuntimeError):  # The loop has closed, after a forced exit.
        loop.call_soon_threadsafe(events.put_nowait, (index, event))
