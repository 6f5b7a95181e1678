"""Each lossy rule against its definition, written out without engine or cache."""

import numpy as np
import pytest
from fakes import hashed, plain

from foredraft.core.sampling import Sampling
from foredraft.parts import Stateless, decode
from foredraft.verifiers.bild import BigLittle
from foredraft.verifiers.lenient import Lenient
from foredraft.verifiers.threshold import Threshold

PROMPT, COUNT = [1, 2, 3], 80
BIG, NOISE = hashed(6, spread=3), hashed(6, seed=1, spread=2)


def little(text):
    return BIG(text) + NOISE(text)


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()


def run(rule, **options):
    target, draft = (Stateless(lambda texts, f=f: [*map(f, texts)], 6) for f in (BIG, little))
    return decode(target, PROMPT, max_tokens=COUNT, draft=draft, verify=rule, **options)


def by_definition(step):
    """The first token and the last are the target's. `step` gives what follows a text."""
    text = [*PROMPT, *plain(BIG, PROMPT, 1)]
    while (left := len(PROMPT) + COUNT - len(text)) > 0:
        text += step(text, left - 1)
    return text[len(PROMPT) :]


def verified(text, block, accepts):
    count = next(
        (n for n in range(len(block)) if not accepts(text + block[:n], block[n])), len(block)
    )
    return block[:count] + plain(BIG, text + block[:count], 1)


@pytest.mark.parametrize("lenience", [0.05, 0.5])
def test_greedy_lenience_accepts_draft_tokens_near_the_best(lenience):
    def accepts(text, token):
        return (p := softmax(BIG(text)))[token] >= lenience * p.max()

    expected = by_definition(
        lambda text, room: verified(text, plain(little, text, min(5, room)), accepts)
    )
    result = run(Lenient(lenience))
    assert result.token_ids == expected != plain(BIG, PROMPT, COUNT)
    assert not result.exact


@pytest.mark.parametrize(("of", "threshold"), [("top", 0.8), ("guess", 0.6)])
def test_a_block_is_accepted_whole_or_the_target_decodes_its_positions(of, threshold):
    outcomes = set()

    def step(text, room):
        block = plain(little, text, min(4, room))
        rows = [softmax(BIG(text + block[:n])) for n in range(len(block))]
        values = [
            p.max() if of == "top" else p[token] for p, token in zip(rows, block, strict=True)
        ]
        outcomes.add(passes := not block or np.mean(values) >= threshold)
        return block + plain(BIG, text + block, 1) if passes else plain(BIG, text, len(block))

    result = run(Threshold(threshold, of), gamma=4)
    assert result.token_ids == by_definition(step) != plain(BIG, PROMPT, COUNT)
    assert outcomes == {True, False}
    assert not result.exact


@pytest.mark.parametrize(("fallback", "rollback"), [(0.6, 2), (0.6, 5), (0, 50)])
def test_bild_drafts_until_the_fallback_and_the_target_rolls_back(fallback, rollback):
    def step(text, room):
        block = []
        while len(block) < min(10, room) and softmax(little(text + block)).max() >= fallback:
            block += plain(little, text + block, 1)
        return verified(
            text, block, lambda text, token: -np.log(softmax(BIG(text))[token]) <= rollback
        )

    result = run(BigLittle(fallback, rollback))
    assert result.token_ids == by_definition(step) != plain(BIG, PROMPT, COUNT)
    assert not result.exact
    if not fallback:
        assert result.stats.steps == 1 + int(np.ceil((COUNT - 1) / 11))


@pytest.mark.parametrize(
    "rule", [Lenient(1), Threshold(1), BigLittle(fallback=1.01), BigLittle(rollback=0)], ids=str
)
def test_the_strictest_settings_give_the_targets_own_text(rule):
    assert run(rule).token_ids == plain(BIG, PROMPT, COUNT)
    if rule.coupled:
        sampled = plain(BIG, PROMPT, COUNT, Sampling(1.0, seed=3))
        assert run(rule, temperature=1.0, seed=3).token_ids == sampled


def test_a_tie_does_not_pass_at_full_strictness():
    target = Stateless(lambda texts: [[0, 1, 1]] * len(texts), 3)
    draft = Stateless(lambda texts: [[0, 0, 9]] * len(texts), 3)
    assert decode(target, [0], max_tokens=6, draft=draft, verify=Lenient(1)).token_ids == [1] * 6


@pytest.mark.parametrize("rule", [Lenient(1e-9), Threshold(0), BigLittle(0, np.inf)], ids=str)
def test_no_rule_accepts_a_forbidden_token(rule):
    target = Stateless(lambda texts: [[0, 1, -np.inf]] * len(texts), 3)
    draft = Stateless(lambda texts: [[0, 0, 9]] * len(texts), 3)
    assert decode(target, [0], max_tokens=9, draft=draft, verify=rule).token_ids == [1] * 9
