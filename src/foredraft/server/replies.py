"""Hands a job to the engine, and what comes back to the client."""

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
from foredraft.server.completions import CompletionRequest
from foredraft.server.errors import as_refusal
from foredraft.server.gate import Visit
from foredraft.server.metrics import Meter, Metrics
from foredraft.server.wire import Json, event, json_response

Event = list[Piece] | Exception


class Reply:
    def __init__(
        self,
        job: CompletionRequest,
        orders: Sequence[Request],
        kind: type[Choice],
        visit: Visit,
        metrics: Metrics,
        arrived: float,
    ) -> None:
        self._job, self._orders, self._visit = job, orders, visit
        self._choices = [kind(job, index) for index in range(len(orders))]
        self._meters = [Meter(metrics, arrived) for _ in orders]
        self._answers: list[list[Piece]] = [[] for _ in orders]
        self._stats: dict[int, Stats] = {}
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_kind if job.asked.stream else kind.whole_kind,
            "created": int(time.time()),
            "model": job.model.name,
        }

    async def response(self) -> Response:
        listener = partial(_relay, asyncio.get_running_loop(), self._events)
        for index, order in enumerate(self._orders):
            handle = self._job.model.runner.submit(order, partial(listener, index))
            handle.paused = partial(_backed_up, self._events)
            self._visit.callback(handle.cancel)
        if self._job.asked.stream:
            return event_stream(self._chunks(), self._visit, "data: [DONE]\n\n")
        async for _ in self._steps():
            pass
        return await run_in_threadpool(self._whole)

    async def _steps(self) -> AsyncIterator[tuple[int, list[Piece]]]:
        while len(self._stats) < len(self._choices):
            index, pieces = await self._events.get()
            if self._events.qsize() == limits.UNSENT_STEPS - 1:
                self._job.model.runner.scheduler.wake()
            if isinstance(pieces, GrammarError) and self._job.tools:
                said = "".join(piece.text for piece in self._answers[index])
                raise self._job.tools.blame(pieces, said)
            if isinstance(pieces, Exception):
                raise pieces
            self._answers[index] += pieces
            self._meters[index].step(pieces)
            if result := pieces[-1].result:
                self._stats[index] = result.stats
            yield index, pieces

    def _whole(self) -> Response:
        answers = zip(self._choices, self._answers, strict=True)
        choices = [choice.write(pieces) for choice, pieces in answers]
        return json_response({**self._head, "choices": choices, "usage": self._usage()})

    async def _chunks(self) -> AsyncIterator[Json]:
        counted = self._job.asked.stream_options.include_usage
        head = {**self._head, "usage": None} if counted else self._head
        for choice in self._choices:
            if opening := choice.opening():
                yield {**head, "choices": [opening]}
        async for index, pieces in self._steps():
            yield {**head, "choices": [self._choices[index].write(pieces)]}
        if counted:
            yield {**head, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        answers = self._stats.values()
        firsts = [stats for index, stats in self._stats.items() if index % self._job.asked.n == 0]
        prompt = sum(stats.prompt_tokens for stats in firsts)
        completion = sum(stats.new_tokens for stats in answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in answers),
                "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in answers),
            },
        }


def event_stream(bodies: AsyncIterator[Json], visit: Visit, ending: str = "") -> Response:
    """The status has gone out by the time anything fails, so an error is the last event."""

    async def events() -> AsyncIterator[str]:
        try:
            async for body in bodies:
                yield event(body)
                await asyncio.sleep(0)  # Or a backlog would keep the loop from other clients.
        except Exception as error:
            refusal = as_refusal(error)
            visit.status = refusal.status
            yield event(refusal.body())
        yield ending

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The second is for nginx.
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")


def _backed_up(events: asyncio.Queue[tuple[int, Event]]) -> bool:
    return events.qsize() >= limits.UNSENT_STEPS


def _relay(
    loop: asyncio.AbstractEventLoop, events: asyncio.Queue[tuple[int, Event]], index: int, it: Event
) -> None:
    with suppress(RuntimeError):  # The loop has closed, after a forced exit.
        loop.call_soon_threadsafe(events.put_nowait, (index, it))
