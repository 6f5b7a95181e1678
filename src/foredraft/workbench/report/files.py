"""Output files: checked before the work, and written whole or not at all."""

import csv
import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import InputError
from foredraft.workbench.report.blocks import printable


def require_writable(paths: Sequence[Path | None], force: bool, prompts: Path | None) -> None:
    used = {os.path.realpath(prompts)} if prompts else set()
    for path in filter(None, paths):
        if (real := os.path.realpath(path)) in used:
            raise InputError(f"{path} is named twice. Give each file a path of its own.")
        used.add(real)
        if os.path.exists(real) and not os.path.isfile(real):
            raise InputError(f"{path} is a folder or a device. Give the name of a file.")
        if os.path.exists(real) and not force:
            raise InputError(f"{path} exists. Give another name, or replace it with --force.")
        _write(path, "", keep=False)


def write(path: Path, text: str) -> None:
    _write(path, text, keep=True)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    writer = csv.DictWriter(
        out := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    )
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return "\ufeff" + out.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write(path: Path, text: str, keep: bool) -> None:
    real = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".foredraft") as folder:
            (fresh := Path(folder, real.name)).write_bytes(text.encode())
            if keep:
                fresh.replace(real)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Give a path in a folder that you may "
            "write to."
        ) from error
