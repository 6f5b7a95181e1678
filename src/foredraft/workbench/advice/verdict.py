"""What `advise` concludes, as JSON and as a report."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from foredraft.core.machine import in_units
from foredraft.workbench.advice.forecast import WORTHWHILE, steps
from foredraft.workbench.advice.recipes import recipes, speculation
from foredraft.workbench.advice.screening import Candidate
from foredraft.workbench.advice.survey import Rating, ScoredAnswer, Survey
from foredraft.workbench.configuration import Skipped
from foredraft.workbench.provenance import provenance
from foredraft.workbench.report.blocks import (
    Block,
    Chart,
    Point,
    Prose,
    Sample,
    Samples,
    Series,
    Snippets,
    Span,
    Table,
    counted,
    figure,
    ranged,
)
from foredraft.workbench.terms import terms

_ENGINES = {
    "foredraft": "Foredraft",
    "transformers": "transformers",
    "vllm": "vLLM",
    "llama.cpp": "llama.cpp",
}
_COSTLY_DRAFT, _COSTLY_VERIFY, _UNEVEN = 0.25, 1.5, 1.3
_SAMPLES, _CHARTED_TASKS = 8, 24


@dataclass
class Advice:
    model: str
    candidates: Sequence[Candidate]
    flags: Sequence[str] = ()
    survey: Survey | None = None  # Unless nothing was measured.
    skipped: Sequence[Skipped] = ()

    def __post_init__(self) -> None:
        self.ratings = self.survey.ratings() if self.survey else []
        self.best = next((rating for rating in self.ratings if rating.helps), None)
        causal = not self.survey or self.survey.config.checkpoint.kind == "text"
        self.settings = recipes(self.model, causal, self.flags, self.ratings)

    @property
    def verdict(self) -> str:
        if best := self.best:
            speedup = f"{best.overall.speedup:.2f}x"
            return f"Use {shlex.join(speculation(best))}, for about {speedup} plain decoding."
        unsure = next((rating for rating in self.ratings if rating.overall.uncertain), None)
        if unsure and unsure.overall.speedup >= WORTHWHILE:
            return _too_thin(unsure)
        if self.ratings:
            cure = "Use plain decoding, or train a better draft model with foredraft distill."
            return (
                f"Nothing will help on these prompts: no candidate reaches {WORTHWHILE}x plain "
                f"decoding here. {_too_thin(unsure) if unsure else cure}"
            )
        if all(each.refusal for each in self.candidates):
            return "Nothing will help: no candidate can draft for this model."
        return "Nothing was measured. Run it without --metadata-only to predict the speed-ups."

    def as_json(self) -> dict[str, Any]:
        rated = [{**rating.as_json(), "reasons": self._reasons(rating)} for rating in self.ratings]
        names = {rating.candidate.draft for rating in self.ratings}
        step_costs = self.survey.step_costs() if self.survey and self.ratings else None
        return {
            "version": 1,
            "model": self.model,
            "verdict": self.verdict,
            "best": self.best and self.best.candidate.draft,
            "candidates": [*rated, *(asdict(c) for c in self.candidates if c.draft not in names)],
            "settings": self.settings,
            "plain_tokens_per_second": step_costs and 1 / step_costs.plain,
            "verify_cost": step_costs
            and [each / step_costs.passes[0] for each in step_costs.passes],
            "skipped": [asdict(each) for each in self.skipped],
        }

    def blocks(self) -> Iterator[Block]:
        yield _metadata(self.candidates)
        if (survey := self.survey) and self.ratings:
            yield from _tasks(self.ratings)
            yield _ranking(survey, self.ratings)
            yield _gammas(self.ratings)
        reasons = {rating.candidate.draft: self._reasons(rating) for rating in self.ratings}
        for each in self.candidates:
            reasons.setdefault(each.draft, [each.refusal] if each.refusal else each.reasons)
        if lines := [f"{name}: {' '.join(why)}" for name, why in reasons.items() if why]:
            yield Prose("Reasons", lines)
        if self.skipped:
            yield Prose("Skipped", [f"{each.place}: {each.reason}" for each in self.skipped])
        yield Prose("Advice", [self.verdict, *self._caveats()], first_on_page=True)
        if self.settings:
            yield Snippets("Settings", {_ENGINES[key]: code for key, code in self.settings.items()})
        if survey and self.ratings:
            yield provenance({"": survey.config}, survey.names)
            yield terms("E", "v")
            yield _samples(survey.scored, self.ratings[0])

    def _caveats(self) -> Iterator[str]:
        if self.ratings:
            yield (
                "These figures are for one drafter and a fixed γ. Foredraft's default merges "
                "drafters and adapts as it goes, and is often faster: foredraft bench measures it."
            )
        others = [name for key, name in _ENGINES.items() if key not in self.settings]
        if self.settings and others:
            yield f"No candidate that helps is supported by {', '.join(others)}."
        if len(self.settings) > 1:
            yield "Other engines have other costs, so treat their γ as a start."
        if "llama.cpp" in self.settings:
            yield "llama.cpp needs the models as GGUF files."

    def _reasons(self, rating: Rating) -> list[str]:
        assert self.survey is not None
        overall, passes = rating.overall, self.survey.step_costs().passes
        if overall.alpha is None:
            return ["It never drafted a token.", *rating.candidate.reasons]
        judged = (
            "but the prompts are too few to judge it"
            if overall.uncertain
            else f"which is {overall.band}"
        )
        reasons = [f"Its acceptance rate is {overall.alpha:.0%}, {judged}."]
        if overall.coverage < 0.9:
            reasons.append(f"It has a draft token at {overall.coverage:.0%} of the positions.")
        if rating.cost_ratio >= _COSTLY_DRAFT:
            reasons.append(f"A draft token is costly, at {rating.cost_ratio:.0%} of a plain step.")
        if (ratio := passes[checked := max(overall.gamma, 2)] / passes[0]) >= _COSTLY_VERIFY:
            reasons.append(f"Verifying {checked} draft tokens takes {ratio:.1f} plain passes.")
        speedups = [(each.speedup, task) for task, each in rating.tasks.items()]
        (low, worst), (high, top) = min(speedups), max(speedups)
        if high >= max(_UNEVEN * low, WORTHWHILE):
            reasons.append(f"It does best on {top} ({high:.1f}x), worst on {worst} ({low:.1f}x).")
        return [*reasons, *rating.candidate.reasons]


def _too_thin(rating: Rating) -> str:
    found = rating.overall
    speedup = ranged(found.speedup, found.speedup_interval, unit="x")
    return (
        f"The evidence is too thin: on {counted(found.prompts, 'prompt')}, "
        f"{rating.candidate.draft} is predicted at {speedup} plain decoding, so it may help or "
        "slow you down. Give more prompts, and raise --limit and --minutes to match."
    )


def _metadata(candidates: Sequence[Candidate]) -> Table:
    rows = [
        (
            each.draft,
            "no" if each.refusal else "yes",
            figure(each.tokenizer_agreement, ".0%"),
            {None: "-", True: "same", False: "other"}[each.same_family],
            figure(each.size_ratio, ".1f", "x"),
            figure(each.context, ","),
            in_units(each.memory_bytes) if each.memory_bytes else "-",
        )
        for each in candidates
    ]
    headers = ("draft", "usable", "same tokens", "family", "smaller by", "context", "adds memory")
    return Table("Candidates", headers, rows)


def _ranking(survey: Survey, ratings: Sequence[Rating]) -> Table:
    rows = [
        (
            f"{rank}. {rating.candidate.draft}",
            ranged(each.alpha, each.alpha_interval),
            each.grade,
            figure(rating.cost_ratio, ".3f"),
            str(each.gamma),
            figure(each.tokens_per_step),
            ranged(each.speedup, each.speedup_interval, unit="x"),
        )
        for rank, rating in enumerate(ratings, 1)
        for each in [rating.overall]
    ]
    tokens = counted(sum(len(each.texts) for each in survey.scored), "token")
    note = (
        f"{survey.config.description}: {counted(len(survey.scored), 'prompt')}, {tokens}, and "
        f"{1 / survey.step_costs().plain:.1f} tokens/s with plain decoding. "
        "Intervals are 95%, over the prompts."
    )
    headers = ("draft", "α", "band", "cost ratio", "best γ", "tokens a step", "predicted speed-up")
    return Table("Ranking", headers, rows, note)


def _tasks(ratings: Sequence[Rating]) -> Iterator[Block]:
    tasks = list(ratings[0].tasks)
    rows = [
        (
            "" if index else task,
            rating.candidate.draft,
            ranged(each.alpha, each.alpha_interval),
            each.grade,
            str(each.gamma),
            figure(each.speedup, unit="x"),
        )
        for task in tasks
        for index, rating in enumerate(ratings)
        for each in [rating.tasks[task]]
    ]
    if tasks != ["other"]:
        yield Table("By task", ("task", "draft", "α", "band", "best γ", "speed-up"), rows, labels=2)
    tasks = tasks[:_CHARTED_TASKS]
    series = [
        Series(
            rating.candidate.draft,
            predicted=[
                Point(index, each.speedup)
                for index, each in enumerate(
                    [*map(rating.tasks.__getitem__, tasks), rating.overall]
                )
            ],
        )
        for rating in ratings
    ]
    yield Chart("Speed-up by task", "predicted speed-up", series, [*tasks, "overall"])


def _gammas(ratings: Sequence[Rating]) -> Chart:
    series = [
        Series(
            rating.candidate.draft,
            predicted=[Point(*each) for each in enumerate(rating.overall.speedup_by_gamma)],
        )
        for rating in ratings
    ]
    note = (
        "Predicted from each drafter's acceptances and rejections, and the measured cost of passes."
    )
    return Chart("Speed against γ", "γ, draft tokens a step", series, note=note, whole=True)


def _samples(scored: Sequence[ScoredAnswer], rating: Rating) -> Samples:
    samples: dict[str, Sample] = {}
    for each in scored:
        task = each.case.category
        samples.setdefault(task, Sample(task, each.case.text, _spans(each, rating)))
    title = f"{rating.candidate.draft}, at γ = {rating.overall.gamma}"
    return Samples(f"Samples: {title}", [*samples.values()][:_SAMPLES])


def _spans(answer: ScoredAnswer, rating: Rating) -> list[Span]:
    origins = ["plain"]
    trace = answer.traces[rating.candidate.draft]
    for drafted, accepted in steps(trace, answer.max_tokens, rating.overall.gamma):
        last = "correction" if accepted < drafted else "bonus" if drafted else "plain"
        origins += ["guess"] * accepted + [last]
    return list(zip(answer.texts, origins, strict=False))
