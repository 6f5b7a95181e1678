import numpy as np
import pytest

from foredraft import LLM
from foredraft.core.draft import Verdict
from foredraft.verifiers.match import Match
from foredraft.workbench.audit import Audit
from foredraft.workbench.configuration import Configuration
from foredraft.workbench.prompt_files import Case

CASES = [Case("Hello there", "talk", "line 1"), Case("Count: 1 2 3", "count", "line 2")]


def audit(llm, samples=600, **options):
    length = 40 if options.get("temperature") else 20
    found = Audit(Configuration(llm, {"max_tokens": length, "seed": 0, "gamma": 3, **options}))
    found.run(CASES, samples)
    return found


class NoResidual:
    """A classic mistake: after a rejection it samples from p, and not from what p has over q."""

    exact, coupled = True, False

    def verify(self, draft, logits, sampler):
        tokens = []
        for drafted in draft.guesses:
            p = sampler.distribution(logits[len(tokens)], tokens)
            if not sampler.dice.chance(min(1, p[drafted.token] / drafted.q[drafted.token])):
                break
            tokens.append(drafted.token)
        p = sampler.distribution(logits[len(tokens)], tokens)
        return Verdict(list(range(len(tokens))), sampler.dice.pick(p))


class RunnerUp:
    """Emits the second best token at these lengths of the answer, and notes the margins."""

    exact = coupled = True

    def __init__(self, *positions):
        self.positions, self.margins, self.start = positions, [], None

    def verify(self, draft, logits, sampler):
        self.start = self.start or len(sampler.text)
        if len(sampler.text) - self.start not in self.positions:
            return Match().verify(draft.within(0), logits, sampler)
        second, best = np.argsort(logits[0])[-2:]
        self.margins.append(logits[0][best] - logits[0][second])
        return Verdict([], int(second))


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 20}, {"beams": 3}])
def test_the_default_rule_gives_the_same_tokens(llm, cousin, options):
    found = audit(llm, draft=cousin, **options)
    assert (found.passed, found.differences, found.distribution) == (True, [], None)
    assert 0 < found.accepted < found.drafted


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_papers_rules_keep_the_distribution(llm, cousin, rule):
    found = audit(llm, draft=cousin, verify=rule, temperature=1, top_p=0.9)
    assert found.passed
    assert found.distribution.samples == 600
    assert found.distribution.p_value > 0.01


@pytest.mark.parametrize(
    "rule", [{"verify": "lenient"}, {"verify": "bild", "fallback": 0, "rollback": 5}]
)
def test_a_lossy_rule_is_caught(llm, cousin, rule):
    found = audit(llm, draft=cousin, **rule)
    assert not found.passed
    assert found.first_difference.margin > 0


def test_a_lossy_rule_is_caught_in_its_samples_too(llm, cousin):
    assert audit(llm, draft=cousin, verify="lenient", temperature=1).distribution.biased


def test_a_subtly_biased_rule_passes_when_greedy_and_is_caught_by_the_test(llm, cousin):
    found = audit(llm, 2000, draft=cousin, verify=NoResidual(), temperature=1)
    assert (found.differences, found.impossible) == ([], None)
    assert not found.passed
    drafts = next(each for each in found.distribution.counts if cousin in each.tokens)
    assert 0 < drafts.observed - drafts.expected < 0.15 * 2000


def test_a_token_that_the_filters_rule_out_is_a_difference(llm, cousin):
    class Unfiltered(NoResidual):
        def verify(self, draft, logits, sampler):
            p = sampler.distribution if sampler.greedy else sampler.confidences
            return Verdict([], sampler.dice.pick(p(logits[0], [])))

    found = audit(llm, 100, draft=cousin, verify=Unfiltered(), temperature=1, top_k=30)
    assert not found.passed
    assert found.first_difference.margin is None


def test_the_first_difference_has_its_place_and_its_margin(llm):
    found = audit(llm, draft="lookup", verify=(rule := RunnerUp(7)))
    first = found.first_difference
    assert (first.place, first.position, first.tie) == ("line 1", 7, False)
    assert first.plain.id == llm.generate("Hello there", max_tokens=8).token_ids[7]
    assert first.margin == pytest.approx(rule.margins[0])


def test_a_tie_passes_but_hides_no_later_difference(llm, monkeypatch):
    def judged(rule):
        found = Audit(Configuration(llm, {"max_tokens": 20, "draft": "lookup", "verify": rule}))
        found.run(CASES[:1], 100)
        return found

    judged(rule := RunnerUp(*range(3, 12)))
    first, *later = rule.margins
    assert max(later) > 1.01 * first
    monkeypatch.setattr(Configuration, "tolerance", lambda self, logits: 1.01 * first)
    tied, wrong = judged(RunnerUp(3)), judged(RunnerUp(*range(3, 12)))
    assert (tied.passed, tied.first_difference.tie) == (True, True)
    assert not wrong.passed
    assert wrong.first_difference.position > 3


def test_torch_may_round_by_its_type_and_the_native_runtime_not_at_all(llm, target):
    logits = np.array([20, -np.inf, 3], np.float32)
    half = LLM(target, draft="lookup", runtime="torch", dtype="bfloat16", threads=1)
    assert Configuration(llm, {}).tolerance(logits) == 0
    assert 0.25 <= Configuration(half, {}).tolerance(logits) < 0.5  # Its steps there are 0.125.
    assert audit(half).passed


def test_an_encoder_decoder_is_audited(checkpoint):
    llm = LLM(checkpoint("t5"), draft=checkpoint("t5", seed=1), threads=1)
    assert audit(llm, 200, verify="rejection", temperature=1).passed
    assert not audit(llm, verify="lenient", lenience=1e-9).passed
