"""foredraft transcribe"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli.options import Json, Shared, ShowStats, with_shared
from foredraft.cli.terminal import inert, note, report
from foredraft.core.defaults import DEFAULT_SPEECH_MODEL
from foredraft.core.errors import InputError, require_one_of
from foredraft.core.transcription import VTT_HEADER, TimedText, one_line, span, srt_cue, vtt_cue

if TYPE_CHECKING:
    from foredraft.speech.transcriber import Transcriber

_FORMATS = ("text", "srt", "vtt", "json")
_CUES: dict[str, Callable[[TimedText, int], str]] = {
    "timed text": lambda segment, _: f"[{span(segment)}] {one_line(segment.text)}\n",
    "srt": srt_cue,
    "vtt": lambda segment, _: vtt_cue(segment),
}


@with_shared
def transcribe(
    shared: Shared,
    audio: Annotated[str, typer.Argument(help="A WAV, FLAC, MP3, OGG or M4A file.")],
    language: Annotated[
        str | None, typer.Option(help="The spoken one, by code or English name. Default: detected.")
    ] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write it in English.")] = False,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Time each phrase.")] = False,
    form: Annotated[
        str | None, typer.Option("--format", help="text (default), srt, vtt or json.")
    ] = None,
    as_json: Json = False,
    stats: ShowStats = False,
) -> None:
    """Write down the speech in an audio file."""
    from foredraft.api.llm import runner_of
    from foredraft.speech.transcriber import Transcriber, refuse_text_options, speech_request

    if form is None:
        form = "json" if as_json else "text"
    require_one_of("--format", form, _FORMATS)
    if as_json and form != "json":
        raise InputError(f"There is both --json and --format {form}. Give only one.")
    refuse_text_options(options := shared.request())
    task = speech_request(audio, language, translate, timestamps or form in ("srt", "vtt"))
    llm = shared.load(DEFAULT_SPEECH_MODEL, kind="speech")
    transcriber = Transcriber(runner_of(llm), task, options)

    form = "timed text" if form == "text" and timestamps else form
    try:
        _stream(transcriber, form, task.recording.seconds)
    finally:  # Ctrl-C and a late error keep the windows that are done.
        result = transcriber.result()
        if form == "json":
            print(json.dumps(result.to_dict()))
        elif form == "text" and result.text and not sys.stdout.isatty():
            print()
    if not result.text and result.finish_reason == "stop" and not shared.stop:
        note("No speech was found.")
    elif language is None:
        note(f"Language: {result.language}")
    if not result.exact:
        note("Not exact: a lossy rule let the draft change this transcript.")
    if result.stats.new_tokens:
        report(result.stats, stats)


def _stream(transcriber: "Transcriber", form: str, seconds: float) -> None:
    print(VTT_HEADER if form == "vtt" else "", end="", flush=True)
    shown = 0
    with _progress(seconds) as update:
        for text in transcriber.windows():
            if form in _CUES:
                fresh = enumerate(transcriber.segments[shown:], shown + 1)
                text = "".join(_CUES[form](segment, number) for number, segment in fresh)
                shown = len(transcriber.segments)
            elif text and sys.stdout.isatty():  # The bar would overwrite an unfinished line.
                text = inert(text.strip()) + "\n"
            update(transcriber.position, "" if form == "json" else text)


@contextmanager
def _progress(seconds: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that prints some text, and moves the bar to a position."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Transcribing", total=seconds)

        def update(position: float, text: str) -> None:
            bar.update(task, completed=position)
            if text:
                bar.stop()  # Both streams may go to one screen.
                print(text, end="", flush=True)
                bar.start()

        yield update
