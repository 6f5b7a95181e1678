"""Fills a model's n-gram table, a pass at a time. It goes on where an earlier run stopped."""

from collections.abc import Generator
from contextlib import closing

from foredraft.core.progress import progress_bar
from foredraft.runner import Runner
from foredraft.warm_up.answers import Answers

TABLE_TOKENS = 32_768
_SAVED_EVERY = 2048  # Tokens.


def missing_tokens(runner: Runner) -> int:
    """Only a model that continues a text, and can verify a draft, has a table."""
    if runner.checkpoint.kind != "text" or runner.target.shape == "plain":
        return 0
    return max(TABLE_TOKENS - len(runner.table.latest()), 0)


def building(runner: Runner) -> Generator[int, None, None]:
    """Yields the tokens that each pass adds. However it ends, what it has so far is saved."""
    if not (missing := missing_tokens(runner)):
        return
    known, saved, counted = runner.table.latest(), 0, 0
    with closing(Answers(runner, known.prompts)) as answers:
        try:
            while counted < missing and answers.step():
                added, counted = len(answers.rows) - counted, len(answers.rows)
                if counted >= saved + _SAVED_EVERY:
                    runner.table.replace(known.extended(answers.rows, answers.prompts))
                    saved = counted
                yield added
        finally:
            runner.table.replace(known.extended(answers.rows, answers.prompts))


def build_table(runner: Runner, progress: bool) -> None:
    title = f"Warming up {runner.checkpoint.name}"
    with (
        progress_bar(title, missing_tokens(runner), progress) as advance,
        closing(building(runner)) as passes,
    ):
        while True:
            with runner.scheduler.between_steps():  # Other threads' requests take turns.
                if (tokens := next(passes, None)) is None:
                    return
            advance(tokens)
