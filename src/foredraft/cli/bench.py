"""foredraft bench"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli.options import Json, Raw, Shared, with_shared
from foredraft.cli.terminal import inert, note

if TYPE_CHECKING:
    from foredraft.workbench.bench import Trial


@with_shared
def bench(
    shared: Shared,
    prompts: Annotated[Path, typer.Option(help="Text with a prompt a line, CSV, JSON or JSONL.")],
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Time plain against speculative decoding, for 128 new tokens unless told otherwise."""
    from foredraft.workbench import bench as workbench
    from foredraft.workbench.prompt_files import read_cases

    options = {"max_tokens": 128, "seed": 0, **shared.request()}
    cases = read_cases(prompts)[:limit]
    llm = shared.load()
    workbench.check_cases(llm, cases, raw)
    llm.generate("1, 2, 3,", raw=True, max_tokens=4)  # The first passes touch fresh memory.
    contestants = {
        "plain": workbench.contestant(llm, raw=raw, draft="none", **options),
        "speculative": workbench.contestant(llm, raw=raw, **options),
    }
    trials = []
    try:
        for trial in workbench.race(contestants, cases):
            trials.append(trial)
            note(f"{len(trials)} of {len(cases)}: {trial.category}")
    finally:  # Ctrl-C keeps the prompts that are done.
        if trials and as_json:
            print(json.dumps(workbench.as_json(trials)))
        elif trials:
            _print_table(trials)
    if shared.verify != "match":
        note(f"When sampling, {shared.verify} keeps the distribution but not the seed's tokens.")


def _print_table(trials: "list[Trial]") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from foredraft.workbench.bench import summarize

    headers = ("plain tokens/s", "speculative tokens/s", "speed-up", "tokens a step", "same output")
    table = Table("task", *(Column(header, justify="right") for header in headers), box=box.SIMPLE)
    for task, figures in summarize(trials):
        plain, ours = figures.values()
        table.add_row(
            Text(inert(task)),
            f"{plain.tokens_per_second:.1f}",
            f"{ours.tokens_per_second:.1f}",
            f"{ours.speedup:.2f}x" if ours.speedup else "-",
            f"{ours.tokens_per_step:.2f}",
            f"{ours.matched} of {ours.prompts}",
        )
    Console().print(table)
