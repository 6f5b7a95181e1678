"""foredraft chat"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from foredraft.cli.options import Color, Shared, ShowStats, with_shared
from foredraft.cli.terminal import note, point_out_loss, report, show
from foredraft.core.errors import InputError


@with_shared
def chat(
    shared: Shared,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    color: Color = False,
    stats: ShowStats = False,
) -> None:
    """Talk with a model. Each turn reuses what was computed for those before."""
    options = shared.request()
    llm = shared.load()
    opening = [{"role": "system", "content": system}] if system else []
    # A model that cannot chat says so before the user has typed. Nothing runs until it is read.
    llm.stream([*opening, {"role": "user", "content": "Hello"}])
    note("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
    messages = list(opening)
    for line in _lines():
        if line == "/exit":
            break
        if line == "/clear":
            messages = list(opening)
            llm.reset()
            continue
        asked = [*messages, {"role": "user", "content": line}]
        printed: list[str] = []
        try:
            result = show(llm.stream(asked, **options), color, printed)
            report(result.stats, stats)
            point_out_loss(result)
        except InputError as error:
            note(f"Error: {error} The conversation is as it was; /clear empties it.")
            continue
        except KeyboardInterrupt:
            note("Stopped.")
        messages = [*asked, {"role": "assistant", "content": "".join(printed)}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() line editing.
    while True:
        try:
            if line := input("> " if interactive else "").strip():
                yield line
        except UnicodeDecodeError as error:
            raise InputError("Standard input is not UTF-8 text. Send it as UTF-8.") from error
        except EOFError:
            return
