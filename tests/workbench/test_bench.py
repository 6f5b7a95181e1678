import pytest

from foredraft.workbench.bench import Run, Trial, as_json, race
from foredraft.workbench.prompt_files import Case


def test_contestants_take_turns_at_going_first():
    calls = []
    contestants = {name: lambda case, name=name: calls.append(name) for name in "ab"}
    trials = list(race(contestants, [Case("x", "task", "")] * 3))
    assert "".join(calls) == "abbaab"
    assert all(list(trial.runs) == ["a", "b"] for trial in trials)


def test_figures_pool_tokens_and_time_and_notice_a_different_output():
    trials = [
        Trial("one", {"plain": Run([1] * 5, 10, 5, 1, 4), "fast": Run([1] * 5, 10, 2, 1, 1)}),
        Trial("two", {"plain": Run([1] * 3, 30, 3, 1, 2), "fast": Run([1, 1, 2], 30, 2, 1, 1)}),
    ]
    summary = as_json(trials)
    assert summary["tasks"]["one"]["fast"]["speedup"] == 4
    assert summary["overall"]["fast"] == pytest.approx(
        {
            "tokens_per_second": 3,
            "speedup": 3,
            "request_speedup": 2,
            "prefill_tokens_per_second": 20,
            "tokens_per_step": 2,
            "prompts": 2,
            "matched": 1,
        }
    )
    assert not summary["outputs_matched"]
    assert as_json(trials[:1])["outputs_matched"]


def test_answers_of_one_token_have_no_decoding_speed():
    runs = {"plain": Run([1], 5, 1, 1, 0), "fast": Run([1], 5, 1, 1, 0)}
    assert as_json([Trial("one", runs)])["overall"]["fast"]["speedup"] is None
