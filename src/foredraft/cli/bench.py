"""foredraft bench"""

from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.configurations import configurations, load_with_plain
from foredraft.cli.measuring import (
    Force,
    Limit,
    Prompts,
    Report,
    load_cases,
    load_models,
    print_result,
)
from foredraft.cli.options import AsJson, Raw, SharedOptions, with_shared_options
from foredraft.cli.terminal import note
from foredraft.core.errors import InputError, require_one_of

_DEFAULT_SWEEP = "gamma=1,3,7"


@with_shared_options
def bench(
    shared: SharedOptions,
    prompts: Prompts = None,
    limit: Limit = None,
    compare: Annotated[
        list[str] | None,
        typer.Option(help='One more configuration: "--draft lookup --gamma 4". Repeatable.'),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(help="A configuration per value: lenience=1,0.5,0.2. Repeat it for a grid."),
    ] = None,
    max_loss: Annotated[
        float | None, typer.Option(help="Name the fastest configuration that loses at most this.")
    ] = None,
    metric: Annotated[
        str, typer.Option(help="For --max-loss: rouge-l or bleu, in points, or divergence.")
    ] = "rouge-l",
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each prompt.")] = 1,
    warm_up: Annotated[
        int, typer.Option(min=0, max=1000, help="Short untimed runs of each configuration.")
    ] = 1,
    raw: Raw = False,
    as_json: AsJson = False,
    csv: Annotated[Path | None, typer.Option(help="Also write the results here, as CSV.")] = None,
    report: Report = None,
    force: Force = False,
) -> None:
    """Time plain against speculative decoding, for 128 new tokens unless told otherwise."""
    from foredraft.workbench.comparison import Comparison
    from foredraft.workbench.comparison_report import blocks
    from foredraft.workbench.configuration import usable
    from foredraft.workbench.quality import METRICS, score_quality
    from foredraft.workbench.report import files

    require_one_of("metric", metric, METRICS)
    if max_loss is not None and not 0 <= max_loss < float("inf"):
        raise InputError(f"max-loss must be a number of 0 or more, not {max_loss}.")
    files.require_writable([csv, report], force, prompts)
    if report and not (compare or sweep) and shared.verify == "match" and shared.draft != ["none"]:
        note(f"Adding --sweep {_DEFAULT_SWEEP}, for the chart of speed against γ.")
        sweep = [_DEFAULT_SWEEP]
    chosen = configurations(shared, compare or [], [s for s in sweep or [] if s != "none"])
    cases = load_cases(prompts, limit)
    subjects = load_models(lambda: load_with_plain(chosen, raw))
    comparison = Comparison(subjects, *usable(subjects.values(), cases))
    try:
        comparison.run(repeats, warm_up)
        if max_loss is not None or not all(each.exact for each in comparison.overall.values()):
            note("Scoring the answers' quality.")
            trials = comparison.trials
            comparison.tradeoff = score_quality(
                subjects["plain"], comparison.cases, trials, metric, max_loss
            )
    finally:  # Ctrl-C keeps the prompts that are done.
        if comparison.trials:
            summary = comparison.as_json() if as_json else None
            print_result("Foredraft benchmark", blocks(comparison), summary, report)
            if csv:
                files.write(csv, files.as_csv(comparison.as_rows()))
                note(f"Wrote {csv}")
    overall = comparison.overall
    if any(each.exact and each.matched < each.prompts for each in overall.values()):
        note(
            "Some outputs differ. When sampling, rejection and block keep the distribution but not "
            "the seed's tokens. foredraft audit finds the cause of a difference."
        )
