"""Transcribes an uploaded recording."""

import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from tempfile import NamedTemporaryFile

from anyio import CapacityLimiter, to_thread
from starlette.datastructures import FormData, UploadFile
from starlette.responses import PlainTextResponse, Response

from foredraft.core.errors import InputError
from foredraft.options.checks import checked
from foredraft.server import limits
from foredraft.server.bodies import validated
from foredraft.server.errors import blaming, invalid
from foredraft.server.gate import Visit
from foredraft.server.metrics import Metrics
from foredraft.server.models import Served, chosen
from foredraft.server.replies import event_stream
from foredraft.server.shapes import Speech
from foredraft.server.wire import Json, json_response
from foredraft.speech.files import AudioFile
from foredraft.speech.transcriber import SpeechRequest, Transcriber
from foredraft.speech.whisper_tokens import language_code


class Dictation:
    def __init__(
        self, form: FormData, models: Sequence[Served], translate: bool, visit: Visit
    ) -> None:
        """Copies and surveys the file, so call it in a thread."""
        self._asked = asked = _fields(form)
        self._visit, self._translate = visit, translate
        model = chosen(models, asked.model, speech=True)
        if not isinstance(upload := form.get("file"), UploadFile):
            raise invalid("file", "file is required, as an upload in a multipart form.")
        gamma = None if asked.speculate else 0
        given = {"temperature": asked.temperature, "seed": asked.seed, "gamma": gamma}
        with blaming("temperature"):
            options = {**model.defaults, **checked(given)}

        self._copy = visit.enter_context(NamedTemporaryFile(prefix="foredraft-"))  # noqa: SIM115
        shutil.copyfileobj(upload.file, self._copy)
        self._copy.flush()
        with self._blaming_the_file():
            recording = AudioFile(self._copy.name)
        self._seconds = round(recording.seconds, 3)
        if self._seconds > limits.AUDIO_HOURS * 3600:
            raise invalid("file", f"It lasts over {limits.AUDIO_HOURS} hours. Send it in parts.")
        timed = asked.response_format not in ("json", "text")
        with blaming("model" if asked.language is None else "language"):
            language = None if asked.language is None else language_code(asked.language)
            task = SpeechRequest(recording, language, translate, timed)
            self._transcriber = Transcriber(model.runner, task, options)

    async def response(self, threads: CapacityLimiter, metrics: Metrics) -> Response:
        events = self._events(threads, metrics)
        if self._asked.stream:
            return event_stream(events, self._visit)
        async for _ in events:
            pass
        result, form = self._transcriber.result(), self._asked.response_format
        if form == "json":
            return json_response({"text": result.text, "usage": self._usage()})
        if form == "verbose_json":
            segments = [{"id": at, **asdict(each)} for at, each in enumerate(result.segments)]
            task = "translate" if self._translate else "transcribe"
            about = {"task": task, "language": result.language, "duration": self._seconds}
            return json_response(
                {**about, "text": result.text, "segments": segments, "usage": self._usage()}
            )
        texts = {"text": result.text + "\n", "srt": result.to_srt(), "vtt": result.to_vtt()}
        return PlainTextResponse(texts[form], headers={"X-Content-Type-Options": "nosniff"})

    async def _events(self, threads: CapacityLimiter, metrics: Metrics) -> AsyncIterator[Json]:
        """A window at a time, so that a client who leaves costs at most one more."""
        windows = self._transcriber.windows()

        def window() -> str | None:
            with self._blaming_the_file():
                return next(windows, None)

        while (text := await to_thread.run_sync(window, limiter=threads)) is not None:
            if text:
                yield {"type": "transcript.text.delta", "delta": text}
        result = self._transcriber.result()
        metrics.finished(result.stats)
        metrics.generated.inc(result.stats.new_tokens)
        metrics.steps.inc(result.stats.steps)
        yield {"type": "transcript.text.done", "text": result.text}

    def _usage(self) -> Json:
        return {"type": "duration", "seconds": self._seconds}

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise invalid("file", str(error).replace(self._copy.name, "file")) from error


def _fields(form: FormData) -> Speech:
    # A list comes as one field for each item, and any of them may be the one to refuse.
    fields = [(key.removesuffix("[]"), value) for key, value in form.multi_items() if key != "file"]
    for name, value in fields:
        validated({name: value}, Speech)
    asked = validated(dict(fields), Speech)
    if asked.stream and asked.response_format not in ("json", "text"):
        raise invalid("stream", "A stream has no times. Set response_format to json or text.")
    return asked
