"""One run of `bench`: several configurations on the same prompts."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from foredraft import theory
from foredraft.workbench import bench
from foredraft.workbench.bench import Figures, Trial
from foredraft.workbench.configuration import Configuration, Skipped
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.quality import Tradeoff

_WARM_UP_TOKENS = 16

log = logging.getLogger("foredraft")


@dataclass
class Comparison:
    configs: Mapping[str, Configuration]  # Plain decoding comes first.
    cases: Sequence[Case]
    skipped: Sequence[Skipped]
    trials: list[Trial] = field(default_factory=list)
    tradeoff: Tradeoff | None = None

    def run(self, repeats: int, warm_ups: int) -> None:
        """Finished trials are kept if it is interrupted."""
        held = {key: size for s in self.configs.values() for key, size in s.weights().items()}
        decoders = {}
        for name, config in self.configs.items():
            others = sum(held.values()) - sum(config.weights().values())
            run = bench.timed_decoder(config.llm, raw=config.raw, **config.options)
            decoders[name] = bench.without_other_weights(run, others)

        # The first passes touch fresh memory, and the drafting policy has yet to time them.
        shortest = min(self.cases, key=lambda case: len(str(case.prompt)))
        for config in list(self.configs.values()) * warm_ups:
            tokens = min(config.options["max_tokens"], _WARM_UP_TOKENS)
            config.with_options(max_tokens=tokens).answer(shortest)

        for trial in bench.interleave(decoders, self.cases, repeats):
            self.trials.append(trial)
            log.info("%d of %d: %s", len(self.trials), repeats * len(self.cases), trial.category)

    @property
    def overall(self) -> dict[str, Figures]:
        return bench.summarize(self.trials)[-1][1]

    def predictions(self) -> list[dict[str, float]]:
        """For each set of configurations that differ only in a fixed γ, the speed-ups that the
        formula gives for their pooled α and draft cost, and each one's cost of a target pass."""
        overall = self.overall
        plain = next(iter(overall.values())).step_seconds
        families: dict[str, dict[str, int]] = {}
        for name, config in self.configs.items():
            chain = config.gamma and config.exact and config.beams == 1
            if chain and overall[name].alpha is not None and plain.target:
                key = repr({**config.settings, "gamma": None})
                families.setdefault(key, {})[name] = config.gamma
        found = []
        for family in families.values():
            members, step = [overall[name] for name in family], plain.target + plain.other
            alpha = sum(each.alpha or 0 for each in members) / len(members)
            drafting = sum(sum(each.step_seconds.drafters.values()) for each in members)
            cost = drafting / sum(family.values()) / step
            passes = [(each.step_seconds.target + plain.other) / step for each in members]
            found.append(
                {
                    name: theory.speedup(alpha, gamma, cost, verify_cost)
                    for (name, gamma), verify_cost in zip(family.items(), passes, strict=True)
                }
            )
        return found

    def as_json(self) -> dict[str, Any]:
        summary = {
            "version": 1,
            **bench.as_json(self.trials),
            "configurations": {
                name: {key: "inf" if v == math.inf else v for key, v in each.settings.items()}
                for name, each in self.configs.items()
            },
            "predicted_speedup": {n: s for each in self.predictions() for n, s in each.items()},
            "skipped": [asdict(each) for each in self.skipped],
        }
        if tradeoff := self.tradeoff:
            summary["quality"] = {
                "against": tradeoff.against,
                "metric": tradeoff.metric,
                "max_loss": tradeoff.max_loss,
                "fastest_within_loss": tradeoff.fastest(self.overall),
                "scores": {
                    name: {**asdict(quality), "loss": tradeoff.loss(name)}
                    for name, quality in tradeoff.qualities.items()
                },
            }
        return summary

    def as_rows(self) -> list[dict[str, Any]]:
        """One for each task and configuration, with a number in each cell."""
        rows = [
            {"task": task, "configuration": name, **_flat(figures)}
            for task, each in bench.summarize(self.trials)
            for name, figures in each.items()
        ]
        if self.tradeoff:
            for row in rows[-len(self.configs) :]:
                row |= asdict(self.tradeoff.qualities[row["configuration"]])
        return rows


def _flat(figures: Figures) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in asdict(figures).items():
        if key.endswith("_interval"):
            stem = key.removesuffix("_interval")
            row[f"{stem}_low"], row[f"{stem}_high"] = value or (None, None)
        elif key == "step_seconds":
            value["drafters"] = sum(value["drafters"].values())
            row |= {f"step_seconds_{part}": seconds for part, seconds in value.items()}
        else:
            row[key] = value
    depths = enumerate(row.pop("acceptance_by_depth"), 1)
    return row | {f"acceptance_at_depth_{depth}": rate for depth, rate in depths}
