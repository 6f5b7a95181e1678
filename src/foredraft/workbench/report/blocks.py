"""The parts of a report. Every string in them is plain text, and may be a user's or a model's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.workbench.intervals import Interval

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

Span = tuple[str, str]  # A token's text, and its origin.


@dataclass(frozen=True)
class Prose:
    title: str
    lines: Sequence[str]
    first_on_page: bool = False  # A terminal is read from its end, but a page from its start.


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1  # The first columns, which hold words and not figures.


@dataclass(frozen=True)
class Facts:
    """For a page, which is read later and by others. A terminal leaves them out."""

    title: str
    entries: dict[str, str]


@dataclass(frozen=True)
class Snippets:
    title: str
    code: dict[str, str]  # By what it is for.


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    interval: Interval | None = None  # Of y.


@dataclass(frozen=True)
class Series:
    name: str
    measured: Sequence[Point] = ()  # Drawn as dots,
    predicted: Sequence[Point] = ()  # and as a line.


@dataclass(frozen=True)
class Chart:
    """Of speed-ups. With `groups` it has bars, and a point's x is the index of its group."""

    title: str
    axis: str
    series: Sequence[Series]
    groups: Sequence[str] = ()
    note: str = ""
    whole: bool = False  # The axis holds whole numbers.


@dataclass(frozen=True)
class Sample:
    title: str
    prompt: str
    spans: Sequence[Span]


@dataclass(frozen=True)
class Samples:
    title: str
    samples: Sequence[Sample]


Block = Prose | Table | Facts | Snippets | Chart | Samples


def printable(text: str) -> str:
    """With the characters that no page or spreadsheet can hold spelt out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def figure(value: float | None, form: str = ".2f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def ranged(
    value: float | None, interval: Interval | None, form: str = ".2f", unit: str = ""
) -> str:
    text = figure(value, form, unit)
    return f"{text} ({interval[0]:{form}}-{interval[1]:{form}})" if interval else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
