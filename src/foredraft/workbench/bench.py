"""Times several decoders on the same prompts, interleaved so that noise affects all alike."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Unpack

from foredraft.api.llm import LLM
from foredraft.engine.stats import Totals, Tries
from foredraft.options.checks import RequestOptions
from foredraft.workbench.intervals import Interval, jackknife, share
from foredraft.workbench.memory import PeakMemory
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.report.blocks import Span

OVERALL = "overall"


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    prompt_tokens: int
    steps: int
    prefill_seconds: float
    decode_seconds: float
    # What another engine may not report.
    spans: Sequence[Span] = ()
    drafted: int = 0
    pass_seconds: float = 0.0
    drafter_seconds: Mapping[str, float] = field(default_factory=dict)
    peak_memory_bytes: int = 0
    exact: bool = True
    accepted: int = 0
    tries: Tries = (0, 0)
    tries_by_depth: Sequence[Tries] = ()

    @property
    def totals(self) -> Totals:
        return Totals(
            requests=1,
            prompt_tokens=self.prompt_tokens,
            new_tokens=len(self.token_ids),
            steps=self.steps,
            drafted=self.drafted,
            accepted=self.accepted,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            tries=self.tries,
            tries_by_depth=self.tries_by_depth,
        )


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
    """Of one decoder on some prompts. Speed-ups and matches are against the first decoder."""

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


TimedDecoder = Callable[[Case], Run]


def timed_decoder(
    llm: LLM, *, raw: bool = False, **options: Unpack[RequestOptions]
) -> TimedDecoder:
    """Every run starts with an empty prefix cache, and drafters that remember no text."""

    def run(case: Case) -> Run:
        llm.reset()
        with PeakMemory() as peak:
            pieces = list(llm.stream(case.prompt, raw=raw, **options))
        llm.reset()
        result = pieces[-1].result
        assert result is not None
        stats, totals = result.stats, Totals.of(result.stats, pieces)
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
            totals.tries,
            totals.tries_by_depth,
        )

    return run


def without_other_weights(run: TimedDecoder, others_bytes: int) -> TimedDecoder:
    """Leaves out of the peak memory the weights that only other decoders use."""

    def adjusted(case: Case) -> Run:
        done = run(case)
        return replace(done, peak_memory_bytes=max(done.peak_memory_bytes - others_bytes, 0))

    return adjusted


def interleave(
    decoders: Mapping[str, TimedDecoder], cases: Iterable[Case], repeats: int = 1
) -> Iterator[Trial]:
    """Repeats are whole rounds of the prompts, so that they sample the machine's drift."""
    order, numbered = deque(decoders), list(enumerate(cases))
    for index, case in (each for _ in range(repeats) for each in numbered):
        runs = {name: decoders[name](case) for name in order}
        order.rotate(-1)
        yield Trial(case.category, {name: runs[name] for name in decoders}, index)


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

    by_prompt = dict.fromkeys(prompts, Totals())
    for prompt, run in zip(prompts, runs, strict=True):
        by_prompt[prompt] += run.totals
    ours, plain = (sum((run.totals for run in each), Totals()) for each in (runs, baseline))
    decode_steps = max(ours.steps - ours.requests, 1)

    return Figures(
        tokens_per_second=ours.tokens_per_second,
        speedup=ours.speedup(plain),
        request_speedup=_seconds(plain) / _seconds(ours),
        prefill_tokens_per_second=ours.prompt_tokens / ours.prefill_seconds,
        tokens_per_step=ours.tokens_per_step,
        prompts=len(by_prompt),
        matched=len(by_prompt) - len(differing),
        tokens_per_second_interval=jackknife(speeds, lambda n, t, *_: n / t),
        speedup_interval=jackknife(speeds, lambda n, t, n0, t0: n / t / (n0 / t0)),
        first_token_seconds=ours.prefill_seconds / ours.requests,
        first_token_seconds_interval=jackknife(waits, lambda seconds, count: seconds / count),
        alpha=ours.alpha,
        alpha_interval=share([each.tries for each in by_prompt.values()]),
        acceptance_rate=ours.acceptance_rate,
        acceptance_by_depth=ours.acceptance_by_depth,
        guesses_per_step=ours.drafted / decode_steps,
        step_seconds=_step_seconds(runs, decode_steps),
        peak_memory_bytes=max(run.peak_memory_bytes for run in runs),
        exact=all(run.exact for run in runs),
    )


def _step_seconds(runs: Sequence[Run], steps: int) -> StepSeconds:
    names = dict.fromkeys(name for run in runs for name in run.drafter_seconds)
    drafters = {n: sum(run.drafter_seconds.get(n, 0) for run in runs) / steps for n in names}
    target = sum(run.pass_seconds for run in runs) / steps
    whole = sum(run.decode_seconds for run in runs) / steps
    # An overlapped draft works during the target's pass, so the parts can exceed the whole.
    return StepSeconds(target, drafters, max(whole - target - sum(drafters.values()), 0.0))


def _decoding(run: Run) -> tuple[int, float]:
    return len(run.token_ids) - 1, run.decode_seconds


def _seconds(totals: Totals) -> float:
    return totals.prefill_seconds + totals.decode_seconds
