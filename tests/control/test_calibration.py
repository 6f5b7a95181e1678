import numpy as np
import pytest

from foredraft.control.calibration import Calibrator, Candidates


def offer(token, confidence, drafter="draft", trust=1.0):
    return Candidates.of(drafter, trust, {token: confidence})


@pytest.mark.parametrize(
    "truth",
    [{0.3: 0.3, 0.9: 0.9}, {0.5: 0.1, 0.95: 0.4}, {0.1: 0.6, 0.4: 0.9}, {0.2: 0.02, 0.99: 0.02}],
    ids=["honest", "boastful", "modest", "useless"],
)
def test_chances_converge_on_how_often_each_confidence_is_right(truth):
    odds, random, seen = (
        Calibrator(),
        np.random.default_rng(0),
        {confidence: [] for confidence in truth},
    )
    for _ in range(1500):
        for confidence, chance in truth.items():
            seen[confidence].append(odds.chances([offer(1, confidence)])[1])
            odds.learn([offer(1, confidence)], 1 if random.random() < chance else 2)
    assert {c: np.mean(chances[750:]) for c, chances in seen.items()} == pytest.approx(
        truth, abs=0.05
    )


def test_the_drafter_that_is_right_wins_a_disagreement():
    odds, offers = Calibrator(), [offer(1, 0.9, "trusted", 1.3), offer(2, 0.5, "right")]
    assert odds.chances(offers)[1] > odds.chances(offers)[2]
    for _ in range(100):
        odds.learn(offers, 2)
    assert odds.chances(offers)[2] > 0.8


def test_a_second_opinion_raises_a_chance():
    alone = [offer(1, 0.5, "first", 1.3)]
    assert (
        Calibrator().chances([*alone, offer(1, 0.5, "second")])[1] > Calibrator().chances(alone)[1]
    )


def test_one_drafters_failures_do_not_taint_another():
    odds = Calibrator()
    for _ in range(100):
        odds.learn([offer(1, 0.9, "poor")], 2)
    assert odds.chances([offer(1, 0.9)]) == Calibrator().chances([offer(1, 0.9)])


def test_certain_drafters_still_share_one_whole():
    chances = Calibrator().chances([offer(token, 1.0, str(token)) for token in range(5)])
    assert 0.9 < sum(chances.values()) <= 1
    assert Calibrator().chances([]) == {}
