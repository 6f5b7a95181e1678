"""Times several ways of answering the same prompts, in turns, so that noise hits all alike."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from typing import Any, Unpack

from foredraft.api.llm import LLM
from foredraft.core.results import Piece, Stats
from foredraft.options.checks import RequestOptions
from foredraft.workbench.intervals import Interval, jackknife, share
from foredraft.workbench.memory import PeakMemory
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.report.blocks import Span

OVERALL = "overall"

Tries = tuple[float, int]  # Those that hit, and all.


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    prompt_tokens: int
    steps: int
    prefill_seconds: float
    decode_seconds: float
    # What another engine may not tell.
    spans: Sequence[Span] = ()
    drafted: int = 0
    pass_seconds: float = 0.0
    drafter_seconds: Mapping[str, float] = field(default_factory=dict)
    peak_memory_bytes: int = 0
    exact: bool = True
    accepted: int = 0
    tries: Tries = (0, 0)
    tries_by_depth: Sequence[Tries] = ()


@dataclass(frozen=True)
class Trial:
    category: str
    runs: dict[str, Run]
    case: int | None = None  # Repeats of a prompt share it.


@dataclass(frozen=True)
class StepSeconds:
    """Of a mean step after the first token."""

    target: float
    drafters: dict[str, float]
    other: float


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
    tokens_per_second_interval: Interval | None
    speedup_interval: Interval | None
    first_token_seconds: float
    first_token_seconds_interval: Interval | None
    alpha: float | None
    alpha_interval: Interval | None
    acceptance_rate: float | None
    acceptance_by_depth: list[float]
    guesses_per_step: float
    step_seconds: StepSeconds
    peak_memory_bytes: int
    exact: bool


Contestant = Callable[[Case], Run]


def contestant(llm: LLM, *, raw: bool = False, **options: Unpack[RequestOptions]) -> Contestant:
    """Every run starts with empty caches, and drafters that remember no text."""

    def run(case: Case) -> Run:
        llm.reset()
        with PeakMemory() as peak:
            pieces = list(llm.stream(case.prompt, raw=raw, **options))
        llm.reset()
        result = pieces[-1].result
        assert result is not None
        stats = result.stats
        return Run(
            result.token_ids,
            stats.prompt_tokens,
            stats.steps,
            stats.prefill_seconds,
            stats.decode_seconds,
            [(piece.text, piece.origin) for piece in pieces],
            stats.drafted,
            stats.pass_seconds,
            {name: each.seconds for name, each in stats.drafters.items()},
            peak.bytes,
            result.exact,
            stats.accepted,
            *_tries(pieces, stats),
        )

    return run


def alone(run: Contestant, others_bytes: int) -> Contestant:
    """Without the memory of the weights that only other contestants read."""

    def lighter(case: Case) -> Run:
        done = run(case)
        return replace(done, peak_memory_bytes=max(done.peak_memory_bytes - others_bytes, 0))

    return lighter


def race(
    contestants: Mapping[str, Contestant], cases: Iterable[Case], repeats: int = 1
) -> Iterator[Trial]:
    """Repeats are whole rounds of the prompts, so that they sample the machine's moods."""
    order, numbered = deque(contestants), list(enumerate(cases))
    for index, case in (each for _ in range(repeats) for each in numbered):
        runs = {name: contestants[name](case) for name in order}
        order.rotate(-1)
        yield Trial(case.category, {name: runs[name] for name in contestants}, index)


def summarize(trials: Sequence[Trial]) -> list[tuple[str, dict[str, Figures]]]:
    """For each task, and last for all together."""
    tasks: dict[str, list[Trial]] = {}
    for trial in trials:
        tasks.setdefault(trial.category, []).append(trial)
    return [
        (task, {name: _figures(name, group) for name in group[0].runs})
        for task, group in [*tasks.items(), (OVERALL, list(trials))]
    ]


def as_json(trials: Sequence[Trial]) -> dict[str, Any]:
    *tasks, (_, overall) = [
        (task, {name: asdict(each) for name, each in figures.items()})
        for task, figures in summarize(trials)
    ]
    matched = all(each["matched"] == each["prompts"] for each in overall.values())
    return {"tasks": dict(tasks), OVERALL: overall, "outputs_matched": matched}


def _figures(name: str, trials: Sequence[Trial]) -> Figures:
    runs = [trial.runs[name] for trial in trials]
    baseline = [next(iter(trial.runs.values())) for trial in trials]
    prompts = [~index if trial.case is None else trial.case for index, trial in enumerate(trials)]
    pairs = list(zip(runs, baseline, strict=True))
    differing = {p for p, (a, b) in zip(prompts, pairs, strict=True) if a.token_ids != b.token_ids}
    speeds = [(*_decoding(run), *_decoding(plain)) for run, plain in pairs]
    waits = [(run.prefill_seconds, 1) for run in runs]

    by_prompt: dict[int, list[Tries]] = {}
    for prompt, run in zip(prompts, runs, strict=True):
        by_prompt.setdefault(prompt, []).append(run.tries)
    hits, tries = _pooled(run.tries for run in runs)
    depths = zip_longest(*(run.tries_by_depth for run in runs), fillvalue=(0, 0))
    drafted, steps = sum(run.drafted for run in runs), sum(run.steps - 1 for run in runs)

    return Figures(
        tokens_per_second=_speed(runs),
        speedup=_speed(runs) / _speed(baseline) if _speed(baseline) else None,
        request_speedup=_seconds(baseline) / _seconds(runs),
        prefill_tokens_per_second=sum(r.prompt_tokens for r in runs) / sum(w for w, _ in waits),
        tokens_per_step=sum(len(run.token_ids) for run in runs) / sum(run.steps for run in runs),
        prompts=len(set(prompts)),
        matched=len(set(prompts) - differing),
        tokens_per_second_interval=jackknife(speeds, lambda n, t, *_: n / t),
        speedup_interval=jackknife(speeds, lambda n, t, n0, t0: n / t / (n0 / t0)),
        first_token_seconds=sum(wait for wait, _ in waits) / len(runs),
        first_token_seconds_interval=jackknife(waits, lambda seconds, count: seconds / count),
        alpha=hits / tries if tries else None,
        alpha_interval=share([_pooled(each) for each in by_prompt.values()]),
        acceptance_rate=sum(run.accepted for run in runs) / drafted if drafted else None,
        acceptance_by_depth=[right / tried for right, tried in map(_pooled, depths)],
        guesses_per_step=drafted / max(steps, 1),
        step_seconds=_step_seconds(runs, max(steps, 1)),
        peak_memory_bytes=max(run.peak_memory_bytes for run in runs),
        exact=all(run.exact for run in runs),
    )


def _tries(pieces: Iterable[Piece], stats: Stats) -> tuple[Tries, list[Tries]]:
    """The engine gives rates. To pool them, each is weighed by the positions that had a guess."""
    tried, depth = Counter[int](), 0
    for piece in pieces:
        tried[depth] += piece.origin in ("guess", "correction")
        depth = depth + 1 if piece.origin == "guess" else 0
    # A beam's tokens do not show the guesses that failed, so a rate has some weight regardless.
    rates = [(rate, max(tried[at], 1)) for at, rate in enumerate(stats.acceptance_by_depth)]
    total = sum(count for _, count in rates)
    return (stats.alpha * total, total), [(rate * count, count) for rate, count in rates]


def _pooled(tries: Iterable[Tries]) -> Tries:
    hits, counts = zip(*tries, strict=True)
    return sum(hits), sum(counts)


def _step_seconds(runs: Sequence[Run], steps: int) -> StepSeconds:
    names = dict.fromkeys(name for run in runs for name in run.drafter_seconds)
    drafters = {n: sum(run.drafter_seconds.get(n, 0) for run in runs) / steps for n in names}
    target = sum(run.pass_seconds for run in runs) / steps
    whole = sum(run.decode_seconds for run in runs) / steps
    # An overlapped draft works during the target's pass, so the parts can exceed the whole.
    return StepSeconds(target, drafters, max(whole - target - sum(drafters.values()), 0.0))


def _decoding(run: Run) -> tuple[int, float]:
    return len(run.token_ids) - 1, run.decode_seconds


def _speed(runs: Sequence[Run]) -> float:
    seconds = sum(run.decode_seconds for run in runs)
    return sum(len(run.token_ids) - 1 for run in runs) / seconds if seconds else 0.0


def _seconds(runs: Sequence[Run]) -> float:
    return sum(run.prefill_seconds + run.decode_seconds for run in runs)
