"""What `bench` shows."""

from collections.abc import Iterator, Mapping, Sequence

from foredraft.core.machine import in_units
from foredraft.workbench.bench import Figures, summarize
from foredraft.workbench.comparison import Comparison
from foredraft.workbench.provenance import provenance
from foredraft.workbench.quality import METRICS, Tradeoff
from foredraft.workbench.report.blocks import (
    Block,
    Chart,
    Point,
    Prose,
    Sample,
    Samples,
    Series,
    Table,
    counted,
    figure,
    ranged,
)
from foredraft.workbench.terms import terms

_DEPTHS, _SAMPLES, _CHARTED_TASKS = 7, 8, 24

Summary = Sequence[tuple[str, Mapping[str, Figures]]]


def blocks(comparison: Comparison) -> Iterator[Block]:
    summary = summarize(comparison.trials)
    overall = summary[-1][1]
    plain = next(iter(comparison.configs.values()))
    runs = counted(len(comparison.trials), "run")
    yield Prose("", [f"{plain.description}; {runs} of each configuration, interleaved."])
    yield _speeds(overall)
    yield _task_chart(summary)
    if len(summary) > 2 or summary[0][0] != "other":
        yield _tasks(summary[:-1])
    yield _costs(overall)
    if any(each.acceptance_by_depth for each in overall.values()):
        yield _depths(overall)
    yield from _gammas(comparison, overall)
    if comparison.tradeoff:
        yield from _quality(comparison.tradeoff, overall)
    if comparison.skipped:
        yield Prose("Skipped", [f"{each.place}: {each.reason}" for each in comparison.skipped])
    yield provenance(comparison.configs)
    yield terms()
    yield _samples(comparison, overall)


def _speeds(overall: Mapping[str, Figures]) -> Table:
    headers = ("configuration", "tokens/s", "speed-up", "tokens a step", "α", "same output")
    rows = [
        (
            name if each.exact else f"{name} (lossy)",
            figure(each.tokens_per_second, ".1f"),
            ranged(each.speedup, each.speedup_interval if index else None, unit="x"),
            figure(each.tokens_per_step),
            figure(each.alpha),
            f"{each.matched} of {each.prompts}",
        )
        for index, (name, each) in enumerate(overall.items())
    ]
    note = "Speeds are after the first token, with 95% intervals over the runs."
    return Table("Speed", headers, rows, note)


def _tasks(tasks: Summary) -> Table:
    """Of each configuration but plain decoding, which they are measured against."""
    headers = ("task", "configuration", "tokens/s", "speed-up", "tokens a step", "α", "same output")
    rows = [
        (
            "" if index else task,
            name,
            figure(each.tokens_per_second, ".1f"),
            figure(each.speedup, unit="x"),
            figure(each.tokens_per_step),
            figure(each.alpha),
            f"{each.matched} of {each.prompts}",
        )
        for task, figures in tasks
        for index, (name, each) in enumerate(list(figures.items())[1:])
    ]
    return Table("By task", headers, rows, labels=2)


def _task_chart(summary: Summary) -> Chart:
    groups = [*summary[:-1][:_CHARTED_TASKS], summary[-1]]
    series = [
        Series(
            name,
            [
                Point(index, figures[name].speedup or 0, figures[name].speedup_interval)
                for index, (_, figures) in enumerate(groups)
            ],
        )
        for name in list(summary[-1][1])[1:]
    ]
    return Chart("Speed-up by task", "speed-up", series, [task for task, _ in groups])


def _costs(overall: Mapping[str, Figures]) -> Table:
    rows = []
    for name, each in overall.items():
        step = each.step_seconds
        parts = (step.target, sum(step.drafters.values()), step.other)
        rows.append(
            (
                name,
                figure(each.first_token_seconds, unit=" s"),
                *(figure(1e3 * seconds, ".1f", " ms") for seconds in parts),
                in_units(each.peak_memory_bytes),
            )
        )
    headers = ("configuration", "first token", "target", "drafters", "rest", "peak memory")
    return Table("Time and memory", headers, rows, "Target, drafters and rest make up a mean step.")


def _depths(overall: Mapping[str, Figures]) -> Table:
    depth = min(max(len(each.acceptance_by_depth) for each in overall.values()), _DEPTHS)
    rows = [
        (
            name,
            figure(each.guesses_per_step, ".1f"),
            figure(each.acceptance_rate, ".0%"),
            *(figure(rate, ".0%") for rate in [*rates, *[None] * depth][:depth]),
        )
        for name, each in overall.items()
        if (rates := each.acceptance_by_depth)
    ]
    headers = ("configuration", "drafted a step", "accepted", *map(str, range(1, depth + 1)))
    note = "At each depth, how often a draft token was accepted, given that those before it were."
    return Table("Acceptance by depth", headers, rows, note)


def _gammas(comparison: Comparison, overall: Mapping[str, Figures]) -> Iterator[Block]:
    series, rows = [], []
    for family in comparison.predictions():
        gammas = {name: comparison.configs[name].gamma for name in family}
        names = sorted(family, key=gammas.__getitem__)
        measured = [
            Point(gammas[name], overall[name].speedup or 0, overall[name].speedup_interval)
            for name in names
        ]
        predicted = [Point(0, 1), *(Point(gammas[name], family[name]) for name in names)]
        series.append(Series(_family_name(names, gammas), measured, predicted))
        rows += [
            (name, figure(overall[name].speedup, unit="x"), figure(family[name], unit="x"))
            for name in names
        ]
    if series:
        note = "Dots are measured. Lines are E / (γc + v), at the measured α and costs."
        yield Chart("Speed against γ", "γ, draft tokens a step", series, note=note, whole=True)
        yield Table("Against the formula", ("configuration", "measured", "predicted"), rows)


def _family_name(names: Sequence[str], gammas: Mapping[str, int]) -> str:
    """Never that of one configuration, such as the command's own, whose γ may be auto."""
    rests = (f"{name} ".replace(f"gamma {gammas[name]} ", "") for name in names)
    rest = " ".join(min(rests, key=len).split()).removeprefix("speculative")
    return f"{rest}, fixed γ" if rest else "fixed γ"


def _quality(tradeoff: Tradeoff, overall: Mapping[str, Figures]) -> Iterator[Block]:
    rows = [
        (
            name,
            figure(overall[name].speedup, unit="x"),
            figure(quality.divergence, ".3f"),
            figure(quality.bleu, ".1f"),
            figure(quality.rouge_l, ".1f"),
        )
        for name, quality in tradeoff.qualities.items()
    ]
    against = "the references" if tradeoff.against == "references" else "the target's own output"
    note = (
        "Divergence is the extra negative log-likelihood under the target, in nats a token. "
        f"BLEU and ROUGE-L are against {against}."
    )
    headers = ("configuration", "speed-up", "divergence", "BLEU", "ROUGE-L")
    yield Table("Quality", headers, rows, note)
    metric = METRICS[tradeoff.metric]
    if best := tradeoff.fastest(overall):
        cost = f"losing {loss:.3g}" if (loss := tradeoff.loss(best)) > 0 else "with no loss"
        found = f"{best}, at {figure(overall[best].speedup, unit='x')}, {cost}"
        yield Prose("", [f"Fastest within a loss of {tradeoff.max_loss:g} in {metric}: {found}."])
    plain, *others = tradeoff.qualities.items()  # Last, so that colours match the other charts.
    for key, axis in {"divergence": "nats a token", "bleu": "BLEU", "rouge_l": "ROUGE-L"}.items():
        series = [
            Series(name, [Point(getattr(quality, key), each.speedup or 0, each.speedup_interval)])
            for name, quality in [*others, plain]
            for each in [overall[name]]
        ]
        yield Chart(f"Speed against {METRICS[key.replace('_', '-')]}", axis, series)


def _samples(comparison: Comparison, overall: Mapping[str, Figures]) -> Samples:
    """Of the fastest configuration, on the first prompt of each task."""
    name = max(list(overall)[1:], key=lambda name: overall[name].tokens_per_second)
    samples: dict[str, Sample] = {}
    for case, trial in zip(comparison.cases, comparison.trials, strict=False):
        samples.setdefault(case.category, Sample(case.category, case.text, trial.runs[name].spans))
    return Samples(f"Samples: {name}", list(samples.values())[:_SAMPLES])
