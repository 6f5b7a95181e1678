"""foredraft skip-search"""

import os
import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.options import Raw, SharedOptions, with_shared_options
from foredraft.cli.terminal import note
from foredraft.core.errors import InputError


@with_shared_options
def skip_search(
    shared: SharedOptions,
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    prompts: Annotated[Path | None, typer.Option(help="Default: a built-in set.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Time each set on this many prompts.")] = 4,
    minutes: Annotated[float, typer.Option(help="The time to search for.")] = 10,
    raw: Raw = False,
) -> None:
    """Find the sublayers that --draft self:skip=FILE should skip."""
    from rich.console import Console
    from rich.progress import Progress

    from foredraft.api.llm import runner_of
    from foredraft.loading.skip_sets import usual_set, write_set
    from foredraft.workbench.prompt_files import builtin_cases, read_cases
    from foredraft.workbench.skip_search import SkipSearch

    if not 0 < minutes <= 1e5:
        raise InputError(f"--minutes must be above 0 and at most 100,000, not {minutes}.")
    if os.path.lexists(out):
        raise InputError(f"{out} exists. Remove it, or pick another path.")
    if not (os.path.isdir(out.parent) and os.access(out.parent, os.W_OK | os.X_OK)):
        raise InputError(f"{out} cannot be written. Pick a folder that exists and is writable.")
    options = {"max_tokens": 24, "seed": 0, **shared.request_options()}
    cases = read_cases(prompts) if prompts else builtin_cases()
    llm = replace(shared, draft=["self:skip"], subdraft=None).load()
    usable = []
    for case in cases:
        try:
            llm.stream(case.prompt, raw=raw, **options)  # It runs only when it is read.
            usable.append(case)
        except InputError as error:
            note(f"Skipping {case.place}: {error}")
    if not usable:
        raise InputError("Every prompt was skipped. Give other --prompts.")

    search = SkipSearch(llm, usable[:: max(len(usable) // limit, 1)][:limit], raw, options)
    checkpoint, console = runner_of(llm).checkpoint, Console(stderr=True)
    write_set(out, checkpoint, usual_set(search.sublayers))
    started, best, tried = time.monotonic(), None, 0
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Searching", total=60 * minutes)
            end = started + 60 * minutes
            for timing in search.timings(end - min(search.warm_up(end), 15 * minutes)):
                tried += 1
                if best is None or timing.tokens_per_second > best.tokens_per_second:
                    best = timing
                    write_set(out, checkpoint, best.skipped)
                title = f"{tried} sets, the best at {best.tokens_per_second:.1f} tokens/s"
                bar.update(task, completed=time.monotonic() - started, description=title)
        if best:
            speedup = search.speedup(best.skipped)
            note(
                f"The best of {tried} sets skips {len(best.skipped)} of {len(search.sublayers)} "
                f"sublayers: {best.tokens_per_step:.2f} tokens per step, {speedup:.2f} times the "
                "speed of plain decoding."
            )
            if speedup < 1.05:
                note("Skipping layers gains under 5% here. Use --draft auto.")
    finally:  # Ctrl-C keeps the best so far.
        if best is None:
            note("No set was measured in time, so the file holds the default set.")
        print(f"--draft {shlex.quote(f'self:skip={out}')}")
