"""foredraft audit"""

from typing import Annotated

import typer

from foredraft.cli.configurations import load
from foredraft.cli.measuring import (
    Limit,
    Prompts,
    benchmark_options,
    load_cases,
    load_models,
    print_result,
)
from foredraft.cli.options import AsJson, Raw, SharedOptions, with_shared_options
from foredraft.cli.terminal import note
from foredraft.core.errors import InputError


@with_shared_options
def audit(
    shared: SharedOptions,
    prompts: Prompts = None,
    limit: Limit = None,
    samples: Annotated[
        int, typer.Option(min=100, max=100_000, help="Tokens for a test of the distribution.")
    ] = 2000,
    raw: Raw = False,
    as_json: AsJson = False,
) -> None:
    """Check that speculation gives plain decoding's answers. Exits with 1 if it does not."""
    options = benchmark_options(shared)
    if options["draft"] == ("none",) or options["gamma"] == 0:
        raise InputError("These options turn speculation off, so there is nothing to audit.")
    cases = load_cases(prompts, limit)
    subject = load_models(lambda: load({"audited": shared}, raw))["audited"]

    from foredraft.workbench.audit import Audit
    from foredraft.workbench.audit_report import blocks
    from foredraft.workbench.configuration import usable

    cases, skipped = usable([subject], cases)
    found = Audit(subject, skipped)
    try:
        found.run(cases, samples)
    finally:  # Ctrl-C keeps the prompts that are done.
        if found.prompts:
            print_result("", blocks(found), found.as_json() if as_json else None, None)
    if as_json and not found.drafted:
        note("No token was drafted, so speculation was not tested.")
    if not found.passed:
        raise typer.Exit(1)
