"""Text goes to stdout, and everything else to stderr."""

import logging
import re
import sys
from collections.abc import Iterable

import typer

from foredraft.core.results import Piece, Result, Stats

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLORS = {"guess": "green", "correction": "red", "bonus": "blue"}


def inert(text: str) -> str:
    """With the characters that would command a terminal spelt out."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def show(pieces: Iterable[Piece], color: bool, printed: list[str]) -> Result:
    """Print a stream. `printed` keeps its text, should Ctrl-C end it early."""
    result = None
    try:
        for piece in pieces:
            printed.append(text := piece.text)
            if sys.stdout.isatty():
                text = inert(text.replace("\r", ""))
            if color and text and piece.origin in _COLORS:
                text = typer.style(text, fg=_COLORS[piece.origin])
            print(text, end="", flush=True)
            result = piece.result
    finally:
        print(flush=True)
    assert result is not None
    if color:
        typer.echo(", ".join(typer.style(name, fg=fg) for name, fg in _COLORS.items()), err=True)
    return result


def point_out_loss(result: Result) -> None:
    if not result.exact:
        note("Not exact: a lossy rule let the draft change this answer.")


def report(stats: Stats, detailed: bool) -> None:
    line = (
        f"{stats.new_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, "
        f"{stats.tokens_per_step:.2f} tokens a step"
    )
    if stats.drafted:
        line += (
            f", {stats.accepted} of {stats.drafted} guesses accepted ({stats.acceptance_rate:.0%})"
        )
    note(f"{line}; first token after {stats.prefill_seconds:.2f} s")
    if detailed:
        for name, each in stats.drafters.items():
            note(f"  {name}: {each.accepted} of {each.drafted} accepted, {each.seconds:.2f} s")
        if stats.acceptance_by_depth:
            depths = " ".join(f"{share:.0%}" for share in stats.acceptance_by_depth)
            note(f"  alpha {stats.alpha:.2f}; by depth: {depths}")
