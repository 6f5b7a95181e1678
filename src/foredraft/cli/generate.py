"""foredraft generate"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.options import AsJson, Color, Raw, SharedOptions, ShowStats, with_shared_options
from foredraft.cli.terminal import note, print_stats, print_stream, warn_if_lossy
from foredraft.core.errors import InputError
from foredraft.core.text_input import read_text, stdin_is_fed


@with_shared_options
def generate(
    shared: SharedOptions,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from a file.")] = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Add standard input to the prompt, after a blank line.")
    ] = False,
    prediction: Annotated[
        str | None, typer.Option(help="Predicted output: text to take draft tokens from.")
    ] = None,
    prediction_file: Annotated[Path | None, typer.Option(help="The same, from a file.")] = None,
    raw: Raw = False,
    as_json: AsJson = False,
    color: Color = False,
    stats: ShowStats = False,
) -> None:
    """Answer one prompt."""
    options = shared.request_options()
    options["prediction"] = _given("prediction", prediction, prediction_file)
    from_stdin = any(map(_is_stdin, (prompt_file, prediction_file)))
    text = _given("prompt", prompt, prompt_file)
    if stdin or (text is None and not (sys.stdin and sys.stdin.isatty())):
        text = "\n\n".join(filter(None, (text, _without_last_newline(read_text(None)))))
    elif not from_stdin and stdin_is_fed():  # It may be a shell loop's list, so it stays unread.
        note("Warning: standard input is not used. Give --stdin to add it to the prompt.")
    text = text or ""
    if not (text if raw else text.strip()):
        raise InputError(
            "The prompt is empty. Give it as an argument, with --prompt-file or on standard input."
        )
    llm = shared.load()
    if as_json:
        result = llm.generate(text, raw=raw, **options)
        print(json.dumps(result.to_dict()))
    else:
        result = print_stream(llm.stream(text, raw=raw, **options), color, [])
    print_stats(result.stats, stats)
    warn_if_lossy(result)


def _given(name: str, text: str | None, path: Path | None) -> str | None:
    if text is not None and path is not None:
        raise InputError(f"There is both a {name} and a --{name}-file. Give only one.")
    return text if path is None else _without_last_newline(read_text(path))


def _is_stdin(path: Path | None) -> bool:
    with suppress(OSError):
        return path is not None and path.samefile("/dev/stdin")
    return False


def _without_last_newline(text: str) -> str:
    """Editors and echo add one that the user did not mean."""
    return text.removesuffix("\n")
