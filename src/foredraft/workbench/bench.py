"""Times several ways of answering the same prompts, in turns, so that noise hits all alike."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Unpack

from foredraft.api.llm import LLM
from foredraft.api.options import RequestOptions
from foredraft.core.errors import InputError
from foredraft.workbench.prompt_files import Case

OVERALL = "overall"


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    prompt_tokens: int
    steps: int
    prefill_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class Trial:
    category: str
    runs: dict[str, Run]


@dataclass(frozen=True)
class Figures:
    """Of one contestant on some prompts. Speed-ups and matches are against the first contestant."""

    tokens_per_second: float  # After the first token.
    speedup: float | None
    request_speedup: float  # Prefill included.
    prefill_tokens_per_second: float
    tokens_per_step: float
    prompts: int
    matched: int


Contestant = Callable[[Case], Run]


def check_cases(llm: LLM, cases: Iterable[Case], raw: bool) -> None:
    """Find a prompt that the model cannot take before any time is spent."""
    for case in cases:
        try:
            llm.stream(case.prompt, raw=raw, draft="none")  # It runs only when it is read.
        except InputError as error:
            raise InputError(f"{case.place}: {error}") from error


def contestant(llm: LLM, *, raw: bool = False, **options: Unpack[RequestOptions]) -> Contestant:
    """Every run starts with empty caches, and drafters that remember no text."""

    def run(case: Case) -> Run:
        llm.reset()
        *_, last = llm.stream(case.prompt, raw=raw, **options)
        result = last.result
        assert result is not None
        s = result.stats
        return Run(result.token_ids, s.prompt_tokens, s.steps, s.prefill_seconds, s.decode_seconds)

    return run


def race(contestants: Mapping[str, Contestant], cases: Iterable[Case]) -> Iterable[Trial]:
    order = deque(contestants)
    for case in cases:
        runs = {name: contestants[name](case) for name in order}
        order.rotate(-1)
        yield Trial(case.category, {name: runs[name] for name in contestants})


def summarize(trials: Sequence[Trial]) -> list[tuple[str, dict[str, Figures]]]:
    """For each task, and last for all together."""
    tasks = dict.fromkeys(trial.category for trial in trials)
    groups = [(task, [trial for trial in trials if trial.category == task]) for task in tasks]
    return [(task, _figures(group)) for task, group in [*groups, (OVERALL, list(trials))]]


def as_json(trials: Sequence[Trial]) -> dict[str, Any]:
    *tasks, (_, overall) = [
        (task, {name: asdict(each) for name, each in figures.items()})
        for task, figures in summarize(trials)
    ]
    matched = all(each["matched"] == each["prompts"] for each in overall.values())
    return {"tasks": dict(tasks), OVERALL: overall, "outputs_matched": matched}


def _figures(trials: Sequence[Trial]) -> dict[str, Figures]:
    columns = {name: [trial.runs[name] for trial in trials] for name in trials[0].runs}
    baseline = next(iter(columns.values()))
    return {
        name: Figures(
            _speed(runs),
            _speed(runs) / _speed(baseline) if _speed(baseline) else None,
            _seconds(baseline) / _seconds(runs),
            sum(run.prompt_tokens for run in runs) / sum(run.prefill_seconds for run in runs),
            sum(len(run.token_ids) for run in runs) / sum(run.steps for run in runs),
            len(runs),
            sum(a.token_ids == b.token_ids for a, b in zip(runs, baseline, strict=True)),
        )
        for name, runs in columns.items()
    }


def _speed(runs: Sequence[Run]) -> float:
    seconds = sum(run.decode_seconds for run in runs)
    return sum(len(run.token_ids) - 1 for run in runs) / seconds if seconds else 0.0


def _seconds(runs: Sequence[Run]) -> float:
    return sum(run.prefill_seconds + run.decode_seconds for run in runs)
