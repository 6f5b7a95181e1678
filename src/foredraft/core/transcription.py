"""What `transcribe` returns, and its form as subtitles."""

import html
import re
from dataclasses import asdict, dataclass
from typing import Any

from foredraft.core.results import FinishReason, Stats

VTT_HEADER = "WEBVTT\n\n"

# SubRip has no escapes, so an invisible word joiner breaks up whatever a player would obey: an
# arrow, a tag, an entity or a style code.
_SRT_MARKUP = re.compile(r"--(?=>)|<(?=.*>)|&(?=#?\w+;)|\{(?=\\|\w:)|\\(?=[Nnh])")
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


@dataclass(frozen=True)
class TimedText:
    start: float  # Seconds into the audio.
    end: float
    text: str


@dataclass(frozen=True)
class Transcription:
    text: str
    language: str | None  # The spoken language's code. None if there was no speech to detect it in.
    segments: list[TimedText]
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    exact: bool = True  # False under a lossy verification rule.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_srt(self) -> str:
        return "".join(srt_cue(segment, n) for n, segment in enumerate(self.segments, 1))

    def to_vtt(self) -> str:
        return VTT_HEADER + "".join(map(vtt_cue, self.segments))


def srt_cue(segment: TimedText, number: int) -> str:
    text = _SRT_MARKUP.sub("\\g<0>\u2060", one_line(segment.text))
    return f"{number}\n{span(segment).replace('.', ',')}\n{text}\n\n"


def vtt_cue(segment: TimedText) -> str:
    return f"{span(segment)}\n{html.escape(one_line(segment.text), quote=False)}\n\n"


def one_line(text: str) -> str:
    return _BLANKS.sub(" ", text).strip()


def span(segment: TimedText) -> str:
    return f"{clock(segment.start)} --> {clock(segment.end)}"


def clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
