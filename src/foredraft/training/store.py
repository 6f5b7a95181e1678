"""Prompts and answers live in SQLite, so that memory holds a few and a kill loses none."""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.numpy import load, save

from foredraft.core.errors import InputError
from foredraft.training.folders import require_format, require_same
from foredraft.training.targets import SoftTargets
from foredraft.workbench.prompt_files import Case

_FORMAT = 1
_MAX_HELD_OUT, _HELD_OUT_SHARE = 16, 0.2
# `lesson` holds the soft targets. The name is part of the stored format.
_TABLES = f"""
PRAGMA user_version = {_FORMAT};
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS prompts (number INTEGER PRIMARY KEY, prompt TEXT);
CREATE TABLE IF NOT EXISTS answers (number INTEGER PRIMARY KEY, lesson BLOB);
CREATE TEMP TABLE listed (digest BLOB UNIQUE, place TEXT, prompt TEXT, usable DEFAULT 1);
"""

Prompt = str | list[dict[str, str]]


class Store:
    """Training prompts are numbered from 0, and held-out ones from -1 down."""

    def __init__(self, path: Path) -> None:
        self._path, self._db = path, sqlite3.connect(path, timeout=0)
        try:
            # The lock lasts as long as the connection, and so guards the whole work folder.
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            require_format(self._one("PRAGMA user_version") or _FORMAT, _FORMAT, path)
            self._db.executescript(_TABLES)
        except BaseException as error:
            self.close()
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise InputError(
                    f"Another distill is working in {path.parent}. Wait for it, or pick another "
                    "--out."
                ) from error
            raise
        self.run: str = self._fact("run") or secrets.token_hex(8)

    def close(self) -> None:
        self._db.close()

    def read(self, cases: Iterable[Case], settings: Mapping[str, Any], resuming: bool) -> None:
        """Goes through the prompts once, since they may come from a pipe."""
        whole = hashlib.sha256()
        with self._db:
            for case in cases:
                prompt = json.dumps(case.prompt, sort_keys=True)
                self._db.execute(
                    "INSERT OR IGNORE INTO listed (digest, place, prompt) VALUES (?, ?, ?)",
                    (hashlib.sha256(prompt.encode()).digest(), json.dumps(case.place), prompt),
                )
            for (digest,) in self._db.execute("SELECT digest FROM listed ORDER BY digest"):
                whole.update(digest)
            settings = {**settings, "prompts": whole.hexdigest()}
            if resuming and (stored := self._fact("settings")):
                require_same(stored, settings, self._path)
            else:
                self._db.execute("DELETE FROM prompts")
                self._note(settings=settings, run=self.run)
        _held_out(self._one("SELECT count(*) FROM listed"), settings.get("holdout"))

    def split(self, usable: Callable[[Prompt, str], bool], holdout: int | None) -> None:
        """The order of their digests shuffles the prompts, the same way every time."""
        if self.training:
            return
        with self._db:
            rows = self._db.execute("SELECT rowid, place, prompt FROM listed ORDER BY rowid")
            for row, place, prompt in rows:
                if not usable(json.loads(prompt), json.loads(place)):
                    self._db.execute("UPDATE listed SET usable = 0 WHERE rowid = ?", (row,))
            count = self._one("SELECT count(*) FROM listed WHERE usable")
            self._db.execute(
                "INSERT INTO prompts SELECT row_number() OVER (ORDER BY digest) - 1 - ?, prompt "
                "FROM listed WHERE usable",
                (_held_out(count, holdout),),
            )
            self._note(skipped=self._one("SELECT count(*) FROM listed") - count)

    @property
    def training(self) -> int:
        return int(self._one("SELECT coalesce(max(number) + 1, 0) FROM prompts"))

    @property
    def held_out(self) -> int:
        return int(self._one("SELECT coalesce(-min(number), 0) FROM prompts"))

    @property
    def skipped(self) -> int:
        return int(self._fact("skipped") or 0)

    @property
    def answered(self) -> int:
        """The training prompts are answered in order."""
        return int(self._one("SELECT coalesce(max(number) + 1, 0) FROM answers"))

    @property
    def seconds(self) -> float:
        """Spent on the answers."""
        return float(self._fact("seconds") or 0)

    def prompt(self, number: int) -> Prompt:
        prompt: Prompt = json.loads(
            self._one("SELECT prompt FROM prompts WHERE number = ?", number)
        )
        return prompt

    def held_out_prompts(self) -> Iterator[Prompt]:
        return map(self.prompt, range(-self.held_out, 0))

    def targets(self, number: int) -> SoftTargets:
        stored: Any = load(self._one("SELECT lesson FROM answers WHERE number = ?", number))
        return SoftTargets(**stored)

    def add(self, batch: Sequence[SoftTargets], seconds: float) -> None:
        with self._db:
            rows = enumerate((save(vars(targets)) for targets in batch), self.answered)
            self._db.executemany("INSERT INTO answers VALUES (?, ?)", rows)
            self._note(seconds=self.seconds + seconds)

    def _one(self, query: str, *values: object) -> Any:
        row = self._db.execute(query, values).fetchone()
        return row and row[0]

    def _fact(self, name: str) -> Any:
        return json.loads(self._one("SELECT value FROM facts WHERE name = ?", name) or "null")

    def _note(self, **facts: object) -> None:
        rows = [(name, json.dumps(value)) for name, value in facts.items()]
        self._db.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)


def _held_out(count: int, requested: int | None) -> int:
    held = requested or max(min(int(_HELD_OUT_SHARE * count), _MAX_HELD_OUT), 1)
    if held >= count:
        raise InputError(
            f"Too few different, usable prompts: {count:,}, of which {held:,} would be held out "
            f"from training. Add prompts{', or lower --holdout' if held > 1 else ''}."
        )
    return held
