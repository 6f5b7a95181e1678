"""A user's text from a file or a pipe."""

import io
import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

from foredraft.core.errors import InputError

MAX_TEXT_BYTES = 32 << 20


def read_text(path: Path | None) -> str:
    """UTF-8, from standard input if there is no path. Every line ends in a plain newline."""
    name = path or "Standard input"
    try:
        if path is None:
            data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1) if sys.stdin else b""
        else:
            with path.open("rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is longer than the limit of 32 MiB. Shorten it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name} is not UTF-8 text, at line {line}. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{name} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def stdin_is_fed() -> bool:
    """Whether a file or a pipe has text for it, or may yet have. Nothing is read."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    with suppress(OSError, ValueError):
        if (stream := sys.stdin.buffer).seekable():
            here = stream.tell()
            end = stream.seek(0, os.SEEK_END)
            return stream.seek(here) < end
        (poller := select.poll()).register(stream, select.POLLIN)
        if events := poller.poll(0):
            return bool(events[0][1] & select.POLLIN)
        return stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)  # Its writer is still at work.
    return False
