"""Prompts from plain text, CSV, JSON or JSON Lines."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.core.errors import InputError, gist
from foredraft.core.text_input import read_text


@dataclass(frozen=True)
class Case:
    prompt: str | list[dict[str, str]]  # A text, or a conversation.
    category: str
    place: str  # Where it stands in its file.


def read_cases(path: Path) -> list[Case]:
    text = read_text(path)
    parse = _PARSERS.get(path.suffix.lower(), _lines)
    cases = [_case(record, f"{path}, {place}") for place, record in parse(text, path)]
    if not cases:
        raise InputError(f"{path} holds no prompts. Add at least one.")
    return cases


Records = Iterator[tuple[str, Any]]


def _lines(text: str, path: Path) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", line.strip()


def _json(text: str, path: Path) -> Records:
    """A list, or records one after another, however they are spread over lines."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while at < len(text):
        if text[at].isspace():
            line += text[at] == "\n"
            at += 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {gist(error)}. Mend it there.") from error
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line, at = line + text.count("\n", at, end), end


def _table(text: str, path: Path) -> Records:
    """The header is the first row that has a prompt column, under any usual separator."""
    problem = None
    for delimiter in ",;\t|":
        rows = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            names = ([cell.strip().lower() for cell in row] for row in rows)
            if (header := next((row for row in names if "prompt" in row), None)) is None:
                continue
            body = [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
        except csv.Error as error:
            problem = problem or f"{path}, line {rows.line_num}: {gist(error)}. Check its quotes."
            continue
        for number, row in body:
            if any(row[len(header) :]):
                raise InputError(
                    f"{path}, line {number}: there are more cells than columns. Put a prompt that "
                    f"holds {delimiter!r} in double quotes."
                )
            if any(row):
                yield f"line {number}", dict(zip(header, row, strict=False))
        return
    raise InputError(problem or f'{path} has no "prompt" column. Name one in the header row.')


_PARSERS = {".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json, ".ndjson": _json}


def _case(record: Any, place: str) -> Case:
    fields = record if isinstance(record, dict) else {"prompt": record}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    category = str(fields.get("category") or "other")
    match fields:
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return Case(text, category, place)
        case {"messages": [dict(), *_] as messages}:
            return Case(messages, category, place)
    raise InputError(
        f'{place}: there is no prompt. Give a "prompt" text, a list of "messages" or of "turns".'
    )
