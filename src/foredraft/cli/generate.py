"""foredraft generate"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.options import Color, Json, Raw, Shared, ShowStats, with_shared
from foredraft.cli.terminal import point_out_loss, report, show
from foredraft.core.errors import InputError
from foredraft.core.text_input import read_text


@with_shared
def generate(
    shared: Shared,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from a file.")] = None,
    prediction: Annotated[
        str | None, typer.Option(help="A text that the answer will resemble, to guess from.")
    ] = None,
    prediction_file: Annotated[Path | None, typer.Option(help="The same, from a file.")] = None,
    raw: Raw = False,
    as_json: Json = False,
    color: Color = False,
    stats: ShowStats = False,
) -> None:
    """Answer one prompt."""
    options = shared.request()
    options["prediction"] = _given("prediction", prediction, prediction_file)
    if (text := _given("prompt", prompt, prompt_file)) is None:
        text = "" if sys.stdin.isatty() else _without_last_newline(read_text(None))
    if not (text if raw else text.strip()):
        raise InputError(
            "The prompt is empty. Give it as an argument, with --prompt-file or on standard input."
        )
    llm = shared.load()
    if as_json:
        result = llm.generate(text, raw=raw, **options)
        print(json.dumps(result.to_dict()))
    else:
        result = show(llm.stream(text, raw=raw, **options), color, [])
    report(result.stats, stats)
    point_out_loss(result)


def _given(name: str, text: str | None, path: Path | None) -> str | None:
    if text is not None and path is not None:
        raise InputError(f"There is both a {name} and a --{name}-file. Give only one.")
    return text if path is None else _without_last_newline(read_text(path))


def _without_last_newline(text: str) -> str:
    """Editors and echo add one that the user did not mean."""
    return text.removesuffix("\n")
