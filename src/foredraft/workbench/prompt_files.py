"""Prompts from plain text, CSV, JSON or JSON Lines, read a record at a time."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from foredraft.core.errors import InputError, gist
from foredraft.core.text_input import MAX_TEXT_BYTES

BUILTIN_PROMPTS = Path(__file__).with_name("prompts.jsonl")

_FENCE = re.compile(r"```[\w-]*")  # Around what was copied from a chat or a README.
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_JSON_RECORD = re.compile(r'\s*\{.*"(prompt|messages|turns)"\s*:', re.IGNORECASE)
_BETWEEN_RECORDS = re.compile(rf"(?:[\s,]|{_FENCE.pattern})*")

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, Any]]  # Each with the line on which it starts.


@dataclass(frozen=True)
class Case:
    prompt: str | list[dict[str, str]]  # A text, or a conversation.
    category: str
    place: str  # Its file and line.
    reference: str | None = None  # A good answer.

    @property
    def text(self) -> str:
        """The prompt, or a conversation's last message."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


def read_cases(path: Path) -> list[Case]:
    return list(_cases(path, whole=True))


def iter_cases(path: Path) -> Iterator[Case]:
    """Holds one record in memory, so the file may have any length. A fault is found when read."""
    return _cases(path, whole=False)


def builtin_cases() -> list[Case]:
    """Every six cover the six tasks."""
    cases = read_cases(BUILTIN_PROMPTS)
    return [replace(case, place=f"Built-in prompt {n}") for n, case in enumerate(cases, 1)]


def _cases(path: Path, whole: bool) -> Iterator[Case]:
    empty = True
    for line, record in _PARSERS.get(path.suffix.lower(), _text)(_lines(path, whole), path):
        empty = False
        yield _case(record, f"{path}, line {line}")
    if empty:
        raise InputError(f"{path} holds no prompts. Add at least one.")


def _lines(path: Path, whole: bool) -> Lines:
    """The limit is on the whole file, or else on each line."""
    size = 0
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
                if _UNDECODED.search(line):
                    raise InputError(
                        f"{path} is not UTF-8 text, at line {number}. Save it as UTF-8."
                    )
                if (size := size * whole + len(line)) > MAX_TEXT_BYTES:
                    raise _too_long(str(path) if whole else f"{path}, line {number}")
                yield number, line.removeprefix("\ufeff")  # From files that were joined.
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def _too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of 32 MiB. Shorten it.")


def _text(lines: Lines, path: Path) -> Records:
    """JSON Lines are recognised too, since a pipe has no extension."""
    filled = ((n, line) for n, line in lines if line.strip() and not _FENCE.fullmatch(line.strip()))
    if first := next(filled, None):
        if _JSON_RECORD.match(first[1]):
            yield from _json(chain([first], lines), path, first[0])
        else:
            yield from ((number, line.strip()) for number, line in chain([first], filled))


def _json(lines: Lines, path: Path, line: int = 1) -> Records:
    """A list, or records one after another, however they are spread over lines."""
    decoder, text, at, in_list = json.JSONDecoder(), "", 0, False

    def read_more() -> bool:
        """Doubles what is unread, so that a record of many lines is not parsed once for each."""
        nonlocal text, at
        parts, wanted = [text[at:]], len(text) - at
        if wanted > MAX_TEXT_BYTES:
            raise _too_long(f"{path}, the record at line {line}")
        while wanted >= 0 and (more := next(lines, None)):
            parts.append(more[1])
            wanted -= len(more[1])
        if len(parts) > 1:
            text, at = "".join(parts), 0
        return len(parts) > 1

    while at < len(text) or read_more():
        gap = _BETWEEN_RECORDS.match(text, at)
        if gap and gap[0]:
            end = gap.end()
        elif text[at] == "[]"[in_list]:
            in_list, end = not in_list, at + 1
        else:
            try:
                record, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                if error.pos == len(text) and read_more():
                    continue
                line += text.count("\n", at, min(error.pos, len(text.rstrip())))
                raise _invalid(path, line, error.msg.removesuffix(" at")) from error
            except (ValueError, RecursionError) as error:
                raise _invalid(path, line, gist(error)) from error
            yield line, record
        line, at = line + text.count("\n", at, end), end
    if in_list:
        raise _invalid(path, line - text.endswith("\n"), "The list is not closed")


def _invalid(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line} is not valid JSON: {cause}. Fix it there.")


def _table(lines: Lines, path: Path) -> Records:
    csv.field_size_limit(MAX_TEXT_BYTES)
    first, header, delimiter = _header(lines, path)
    texts = (text for _, text in lines)
    rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns. Put a prompt that "
                    f"holds {delimiter!r} in double quotes."
                )
            if any(cells) and _names(cells) != header and not _FENCE.fullmatch("".join(cells)):
                yield line, dict(zip(header, cells, strict=False))
            line = first + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {gist(error)}. Check its quotes.") from error


def _header(lines: Lines, path: Path) -> tuple[int, list[str], str]:
    """The first row that has a prompt column, under any usual separator."""
    for number, text in lines:
        for delimiter in ",;\t|":
            names = _names(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))
            if names.count("prompt") > 1:
                raise InputError(f'{path}, line {number}: two columns are "prompt". Rename one.')
            if "prompt" in names:
                return number, names, delimiter
    raise InputError(f'{path} has no "prompt" column. Name one in the header row.')


def _names(cells: list[str]) -> list[str]:
    """Without the empty ones that a spreadsheet leaves at the end."""
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


_PARSERS = {".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json, ".ndjson": _json}


def _case(record: Any, place: str) -> Case:
    fields = record if isinstance(record, dict) else {"prompt": record}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    category = str(fields.get("category") or "").strip() or "other"
    reference = None
    match fields.get("reference"):
        case str(answer) | [str(answer), *_]:  # A list has one for each turn.
            reference = answer if answer.strip() else None
        case int() | float() as number:
            reference = str(number)
    match fields:
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return Case(text, category, place, reference)
        case {"messages": [dict(), *_] as messages} | {"prompt": [dict(), *_] as messages}:
            return Case(_conversation(messages, place), category, place, reference)
    raise InputError(
        f'{place}: there is no prompt. Give a "prompt" text, a list of "messages" or of "turns".'
    )


def _conversation(messages: list[Any], place: str) -> list[dict[str, str]]:
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": str(), "content": str()}:
                continue
        raise InputError(f'{place}: message {number} needs a "role" and a "content", both texts.')
    return messages
