"""foredraft chat"""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.options import Color, SharedOptions, ShowStats, with_shared_options
from foredraft.cli.terminal import note, print_stats, print_stream, warn_if_lossy
from foredraft.cli.warm_up import WarmUp
from foredraft.core.errors import InputError

if TYPE_CHECKING:
    from foredraft.api.llm import LLM


@with_shared_options
def chat(
    shared: SharedOptions,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    color: Color = False,
    stats: ShowStats = False,
    warm_up: WarmUp = True,
) -> None:
    """Chat with a model. Each turn reuses the KV cache of the earlier ones."""
    from foredraft.api.llm import runner_of
    from foredraft.warm_up.idle import warming_up_when_idle

    options = shared.request_options()
    llm = shared.load()
    initial = [{"role": "system", "content": system}] if system else []
    # Fails now for a model without a chat template. An unread stream runs nothing.
    llm.stream([*initial, {"role": "user", "content": "Hello"}])
    note("Ctrl-C stops an answer, /clear starts a new chat, and /exit or Ctrl-D quits.")
    with warming_up_when_idle(runner_of(llm)) if warm_up and sys.stdin.isatty() else nullcontext():
        _converse(llm, initial, options, color, stats)


def _converse(
    llm: "LLM", initial: list[dict[str, str]], options: dict[str, Any], color: bool, stats: bool
) -> None:
    messages = list(initial)
    for line in _lines():
        if line == "/exit":
            break
        if line == "/clear":
            messages = list(initial)
            llm.reset()
            continue
        conversation = [*messages, {"role": "user", "content": line}]
        printed: list[str] = []
        try:
            result = print_stream(llm.stream(conversation, **options), color, printed)
            print_stats(result.stats, stats)
            warn_if_lossy(result)
        except InputError as error:
            note(f"Error: {error} The conversation is unchanged; /clear empties it.")
            continue
        except KeyboardInterrupt:
            note("Stopped.")
        messages = [*conversation, {"role": "assistant", "content": "".join(printed)}]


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
