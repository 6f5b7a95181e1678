from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from foredraft.api.llm import runner_of
from foredraft.workbench.bench import interleave, timed_decoder
from foredraft.workbench.configuration import Configuration
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.quality import Quality, Tradeoff, overlap, score_quality

CASES = [Case("Hello there", "talk", ""), Case("Count: 1 2 3", "count", "")]


def trials(llm, cousin, **options):
    lossy = {"draft": cousin, "gamma": 4, "verify": "lenient", **options}
    decoders = {
        "plain": timed_decoder(llm, **options),
        "exact": timed_decoder(llm, lenience=1, **lossy),
        "loose": timed_decoder(llm, lenience=0.01, **lossy),
    }
    return list(interleave(decoders, CASES))


def test_scores_are_the_libraries_own():
    text, reference = "The cat sat on a mat, today.", "the cat is on the mat"
    expected = RougeScorer(["rougeL"]).score(reference, text)["rougeL"].fmeasure
    assert overlap([text], [reference])[1] == pytest.approx(100 * expected)
    # Of 1- to 4-grams, 4/5, 3/4, 2/3 and 1/2 are right.
    assert overlap(["a b c d x"], ["a b c d e"])[0] == pytest.approx(100 * 0.2**0.25)


@pytest.mark.parametrize(
    ("text", "near"), [("Привет, мир", "Привет, дом"), ("你好世界", "你好朋友")]
)
def test_other_scripts_are_scored_too(text, near):
    assert overlap([text], [text]) == pytest.approx((100, 100))
    assert overlap([near], [text])[1] == pytest.approx(50)


def test_greedy_divergence_is_the_mean_gap_to_the_targets_best_token(llm, cousin):
    done = trials(llm, cousin, max_tokens=12)
    found = score_quality(target := Configuration(llm, {}), CASES, done, "bleu", None)
    gaps = []
    for case, trial in zip(CASES, done, strict=True):
        prompt, answer = target.encode(case), trial.runs["loose"].token_ids
        for at, token in enumerate(answer):
            logits = runner_of(llm).logits_after(
                replace(prompt, tokens=prompt.tokens + answer[:at])
            )
            gaps.append(logits.max() - logits[token])
    assert found.qualities["loose"].divergence == pytest.approx(np.mean(gaps), abs=1e-5)
    assert found.qualities["exact"] == found.qualities["plain"]
    assert found.qualities["plain"].divergence == 0 < found.qualities["loose"].divergence
    assert found.loss("exact") == 0 < found.loss("loose")


def test_sampled_divergence_is_near_zero_for_an_exact_rule(llm, cousin):
    options = {"max_tokens": 200, "temperature": 0.7, "top_k": 8, "seed": 0}
    found = score_quality(
        Configuration(llm, options), CASES, trials(llm, cousin, **options), "bleu", None
    )
    assert abs(found.qualities["exact"].divergence) < 0.06


def test_references_count_only_if_every_prompt_has_one(llm, cousin):
    done, target = trials(llm, cousin, max_tokens=30), Configuration(llm, {})
    loose = ["".join(text for text, _ in trial.runs["loose"].spans) for trial in done]
    cases = [replace(case, reference=text) for case, text in zip(CASES, loose, strict=True)]
    found = score_quality(target, cases, done, "rouge-l", None)
    assert (found.against, found.qualities["loose"].rouge_l) == ("references", 100)
    assert score_quality(target, [cases[0], CASES[1]], done, "rouge-l", None).against == "plain"


@pytest.mark.parametrize(
    ("metric", "loss", "fastest"),
    [("rouge-l", 0, "plain"), ("rouge-l", 1, "a"), ("bleu", 1, "b"), ("divergence", 0.1, "a")],
)
def test_the_fastest_setting_within_the_loss_is_named(metric, loss, fastest):
    qualities = {"plain": Quality(0, 30, 40), "a": Quality(0.1, 25, 39), "b": Quality(0.3, 29, 35)}
    speeds = {name: SimpleNamespace(tokens_per_second=n) for n, name in enumerate(qualities)}
    assert Tradeoff(qualities, "plain", metric, loss).fastest(speeds) == fastest
