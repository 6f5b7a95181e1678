"""What bench, advise and audit share."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from foredraft.cli.lazy_torch import with_torch_if_needed
from foredraft.cli.options import Shared
from foredraft.cli.terminal import note

if TYPE_CHECKING:
    from foredraft.workbench.prompt_files import Case
    from foredraft.workbench.report.blocks import Block

_BUILT_IN = 6

T = TypeVar("T")

Prompts = Annotated[
    Path | None,
    typer.Option(help="Text with a prompt a line, CSV, JSON or JSONL. Default: a built-in set."),
]
Limit = Annotated[
    int | None,
    typer.Option(min=1, help=f"Use only the first prompts. Default: all, or {_BUILT_IN} built-in."),
]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report with charts here.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an output file that exists.")]


def cases_of(prompts: Path | None, limit: int | None) -> "list[Case]":
    from foredraft.workbench.prompt_files import builtin_cases, read_cases

    return read_cases(prompts)[:limit] if prompts else builtin_cases()[: limit or _BUILT_IN]


def options_of(shared: Shared) -> dict[str, Any]:
    """Every option of a request, checked. Runs repeat, and end."""
    from foredraft.options.checks import checked
    from foredraft.options.method import RULE_OF, Method

    gamma = shared.gamma
    method = {name: getattr(shared, name) for name in ("draft", "subdraft", "verify", *RULE_OF)}
    method["gamma"] = int(gamma) if gamma.isdecimal() and len(gamma) < 9 else gamma
    options = checked(method) | shared.request()
    Method().updated(options)
    return {"max_tokens": 128, "seed": 0, "draft": ("auto",), **options}


def loading(load: Callable[[], T]) -> T:
    """Loads every model of a command. Then torch stops hiding, since SciPy trips over that."""
    loaded = with_torch_if_needed(load)
    if sys.modules.get("torch", "absent") is None:
        del sys.modules["torch"]
    return loaded


def publish(
    title: str, blocks: "Iterable[Block]", summary: dict[str, Any] | None, report: Path | None
) -> None:
    """The result is printed first, so a disk that has filled up loses only the file."""
    from foredraft.workbench.report import files, terminal

    blocks = list(blocks)
    if summary is None:
        terminal.show(blocks)
    else:
        print(json.dumps(summary), flush=True)
    if report:
        from foredraft.workbench.report.page import html

        files.write(report, html(title, blocks))
        note(f"Wrote {report}")
