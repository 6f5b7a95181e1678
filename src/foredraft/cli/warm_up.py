"""foredraft warm-up"""

from typing import Annotated

import typer

from foredraft.cli.options import SharedOptions, with_shared_options
from foredraft.cli.terminal import note

WarmUp = Annotated[bool, typer.Option(help="Build the model's n-gram table while idle.")]


@with_shared_options
def warm_up(shared: SharedOptions) -> None:
    """Build the model's n-gram table now, which makes drafts better from then on."""
    from foredraft.api.llm import runner_of

    llm = shared.load(kind="any")
    llm.warm_up()
    drafter = runner_of(llm).table.drafter
    note(
        f"The n-gram table has {len(drafter.samples):,} tokens of this model's answers."
        if drafter
        else "This model has no use for an n-gram table."
    )
