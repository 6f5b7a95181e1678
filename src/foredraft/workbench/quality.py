"""How far answers differ from the target's, under lossy verification rules."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace

import numpy as np

from foredraft.core.scores import log_softmax
from foredraft.workbench.bench import Figures, Run, Trial
from foredraft.workbench.configuration import Configuration, TeacherForcing
from foredraft.workbench.prompt_files import Case

METRICS = {"rouge-l": "ROUGE-L", "bleu": "BLEU", "divergence": "divergence"}

# rouge-score's own words are ASCII, so it would score Russian or Chinese at 0. Scripts without
# spaces count by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


@dataclass(frozen=True)
class Quality:
    # The text's negative log-likelihood under the target, in nats a token, less what the target's
    # own decoding would be expected to have from the same prefixes.
    divergence: float
    bleu: float
    rouge_l: float


@dataclass(frozen=True)
class Tradeoff:
    qualities: dict[str, Quality]  # Plain decoding's comes first.
    against: str  # "references" or "plain"
    metric: str
    max_loss: float | None

    def loss(self, name: str) -> float:
        plain, ours = next(iter(self.qualities.values())), self.qualities[name]
        if self.metric == "divergence":
            return abs(ours.divergence)
        return plain.bleu - ours.bleu if self.metric == "bleu" else plain.rouge_l - ours.rouge_l

    def fastest(self, figures: Mapping[str, Figures]) -> str | None:
        """Within the loss. Plain decoding is always allowed."""
        if self.max_loss is None:
            return None
        plain, *others = self.qualities
        allowed = [plain, *(name for name in others if self.loss(name) <= self.max_loss)]
        return max(allowed, key=lambda name: figures[name].tokens_per_second)


def score_quality(
    target: Configuration,
    cases: Sequence[Case],
    trials: Sequence[Trial],
    metric: str,
    max_loss: float | None,
) -> Tradeoff:
    """By the first run of each prompt. References count only if every prompt has one."""
    answered = list(zip(cases, trials, strict=False))
    names = list(trials[0].runs)
    texts = {name: [_text(trial.runs[name]) for _, trial in answered] for name in names}
    references = [case.reference for case, _ in answered if case.reference is not None]
    given = len(references) == len(answered)

    excess: dict[str, list[float]] = {name: [] for name in names}
    for case, trial in answered:
        forcing = target.teacher_forcing(case)
        answers = {tuple(run.token_ids) for run in trial.runs.values()}
        scored = {tokens: _excess_nll(target, forcing, tokens) for tokens in answers}
        for name, run in trial.runs.items():
            excess[name] += scored[tuple(run.token_ids)]
    qualities = {
        name: Quality(
            fmean(excess[name] or [0]),
            *overlap(texts[name], references if given else texts[names[0]]),
        )
        for name in names
    }
    return Tradeoff(qualities, "references" if given else "plain", metric, max_loss)


def overlap(texts: list[str], references: list[str]) -> tuple[float, float]:
    """Corpus BLEU and the mean ROUGE-L F-measure, from 0 to 100."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics.bleu import BLEU

    unspaced = re.search("[\u3400-\u9fff]", "".join(references))
    bleu = BLEU(tokenize="zh" if unspaced else "13a", effective_order=True, force=True)
    words = SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
    rouge = RougeScorer(["rougeL"], tokenizer=words)
    measures = [
        rouge.score(reference, text)["rougeL"].fmeasure
        for text, reference in zip(texts, references, strict=True)
    ]
    return bleu.corpus_score(texts, [references]).score, 100 * fmean(measures)


def _excess_nll(
    target: Configuration, forcing: TeacherForcing, tokens: Sequence[int]
) -> list[float]:
    sampler, found = target.sampler(forcing.prompt), []
    for token, logits in zip(tokens, forcing.logits(tokens), strict=True):
        own, scores = sampler.distribution(logits, ()), log_softmax(sampler.steered(logits, ()))
        if np.isfinite(scores[token]):  # Else another configuration's options allowed it.
            drawn = np.flatnonzero(own)
            found.append(float(own[drawn] @ scores[drawn] - scores[token]))
        sampler.text.append(token)
    return found


def _text(run: Run) -> str:
    return "".join(text for text, _ in run.spans)
