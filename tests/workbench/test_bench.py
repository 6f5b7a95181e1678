import pytest

from foredraft.workbench.bench import Run, Trial, as_json, interleave, summarize, timed_decoder
from foredraft.workbench.comparison import Comparison
from foredraft.workbench.configuration import Configuration
from foredraft.workbench.prompt_files import Case


def test_decoders_take_turns_at_going_first():
    calls = []
    decoders = {name: lambda case, name=name: calls.append(name) for name in "ab"}
    trials = list(interleave(decoders, [Case("x", "task", "")] * 3))
    assert "".join(calls) == "abbaab"
    assert all(list(trial.runs) == ["a", "b"] for trial in trials)


def test_figures_pool_tokens_and_time_and_notice_a_different_output():
    trials = [
        Trial("one", {"plain": Run([1] * 5, 10, 5, 1, 4), "fast": Run([1] * 5, 10, 2, 1, 1)}),
        Trial("two", {"plain": Run([1] * 3, 30, 3, 1, 2), "fast": Run([1, 1, 2], 30, 2, 1, 1)}),
    ]
    summary = as_json(trials)
    assert summary["tasks"]["one"]["fast"]["speedup"] == 4
    expected = {
        "tokens_per_second": 3,
        "speedup": 3,
        "request_speedup": 2,
        "prefill_tokens_per_second": 20,
        "tokens_per_step": 2,
        "prompts": 2,
        "matched": 1,
        "first_token_seconds": 1,
    }
    assert {key: summary["overall"]["fast"][key] for key in expected} == pytest.approx(expected)
    assert not summary["outputs_matched"]
    assert as_json(trials[:1])["outputs_matched"]


def test_answers_of_one_token_have_no_decoding_speed():
    runs = {"plain": Run([1], 5, 1, 1, 0), "fast": Run([1], 5, 1, 1, 0)}
    assert as_json([Trial("one", runs)])["overall"]["fast"]["speedup"] is None


def test_a_prompt_matches_only_if_every_repeat_does():
    answers = iter([[1], [1], [1], [2]])
    decoders = {
        "plain": lambda case: Run([1], 1, 1, 1, 1),
        "fast": lambda case: Run(next(answers), 1, 1, 1, 1),
    }
    trials = list(interleave(decoders, [Case("x", "task", "")] * 2, repeats=2))
    fast = summarize(trials)[-1][1]["fast"]
    assert (len(trials), fast.prompts, fast.matched) == (4, 2, 1)


@pytest.mark.parametrize("extra", [{}, {"beams": 2}])
def test_acceptance_is_the_engines_own(llm, cousin, extra):
    options = {"draft": cousin, "gamma": 3, "max_tokens": 50, **extra}
    trials = list(interleave({"ours": timed_decoder(llm, **options)}, [Case("Hello", "task", "")]))
    figures, stats = summarize(trials)[-1][1]["ours"], llm.generate("Hello", **options).stats
    assert 0 < figures.alpha == pytest.approx(stats.alpha)
    assert figures.acceptance_by_depth == pytest.approx(stats.acceptance_by_depth)
    assert figures.acceptance_rate == pytest.approx(stats.acceptance_rate)


def test_the_prediction_is_the_formula_at_the_measured_costs(llm):
    plain = Run([1] * 5, 1, 5, 1, 4, pass_seconds=4)
    fast = Run([1] * 5, 1, 3, 1, 3.5, tries=(2, 4), pass_seconds=3, drafter_seconds={"d": 0.4})
    configs = {"plain": Configuration(llm, {}), "fast": Configuration(llm, {"gamma": 2})}
    comparison = Comparison(configs, [], [], [Trial("task", {"plain": plain, "fast": fast})])
    assert comparison.predictions() == [{"fast": pytest.approx(1.75 / (2 * 0.1 + 1.5))}]
    assert comparison.overall["fast"].step_seconds.other == pytest.approx(0.05)
