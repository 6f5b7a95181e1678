import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub as hub
import numpy as np
import pytest
import torch

from foredraft import LLM, ForedraftError, theory
from foredraft.hub.registry import open_checkpoint
from foredraft.workbench.advice import costs, screening
from foredraft.workbench.advice.forecast import Prices, forecast, steps
from foredraft.workbench.advice.recipes import recipes
from foredraft.workbench.advice.screening import Candidate, screen
from foredraft.workbench.advice.survey import Survey, spread
from foredraft.workbench.advice.tracks import MAX_GAMMA, Track
from foredraft.workbench.advice.verdict import Advice
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.subject import Subject

CASES = [Case("Hello there", "talk", ""), Case("Count: 1 2 3 1 2 3 1 2", "count", "")]


def surveyed(llm, names, cases=CASES, seconds=60, **options):
    subject = Subject(llm, {"max_tokens": 60, "seed": 0, **options})
    survey = Survey(subject, [Candidate(str(name)) for name in names])
    survey.load()
    survey.run(cases, seconds)
    return survey


def foreseen_steps(survey, name, gamma):
    return [1 + len(list(steps(s.tracks[str(name)], s.room, gamma))) for s in survey.scored]


def real_steps(survey, name, gamma):
    subject = survey.subject.but(draft=name, gamma=gamma)
    return [subject.answer(each.case).stats.steps for each in survey.scored]


@pytest.fixture
def priced(monkeypatch):
    """priced(c, v): a guess takes c seconds, and a pass of the target v(rows)."""

    def price(guess, rows):
        monkeypatch.setattr(costs, "_guess_seconds", lambda draft: guess)
        monkeypatch.setattr(costs, "_pass_seconds", lambda target, count: rows(count))

    return price


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "repetition_penalty": 1.2}])
def test_one_answer_foretells_the_engines_steps_at_every_gamma(llm, cousin, options):
    survey = surveyed(llm, [cousin, "lookup", "self:skip"], **options)
    for gamma in (1, 3, 8):
        assert foreseen_steps(survey, cousin, gamma) == real_steps(survey, cousin, gamma)
    for name in ("lookup", "self:skip"):
        foreseen, real = foreseen_steps(survey, name, 3), real_steps(survey, name, 3)
        assert sum(foreseen) == pytest.approx(sum(real), rel=0.08)


@pytest.mark.parametrize(("kind", "runtime"), [("t5", "native"), ("gpt2", "torch")])
def test_other_kinds_of_model_are_foretold_too(checkpoint, kind, runtime):
    model = checkpoint(kind, eos_token_id=None)
    survey = surveyed(LLM(model, draft="none", runtime=runtime, threads=1), [model], max_tokens=24)
    assert foreseen_steps(survey, model, 4) == real_steps(survey, model, 4)
    assert survey.ratings()[0].overall.band == "excellent"


def test_a_draft_has_no_guess_past_its_context(llm, checkpoint):
    draft = checkpoint(max_position_embeddings=36)
    near, beyond = (each.tracks[str(draft)] for each in surveyed(llm, [draft]).scored)
    assert near.offered[0] > near.offered[-1] == 0
    assert not any(beyond.offered)


@pytest.mark.parametrize("alpha", [0.4, 0.6, 0.8])
def test_independent_guesses_give_the_formula(alpha):
    hits = (np.random.default_rng(0).random(8000) < alpha).tolist()
    right = [[*hits[at : at + MAX_GAMMA], False].index(False) for at in range(len(hits))]
    passes = [1 + 0.05 * guesses for guesses in range(MAX_GAMMA + 1)]
    found = forecast([(Track([MAX_GAMMA] * len(hits), right), 10**6)], Prices(passes, 0.1, 0))
    formula = [theory.speedup(alpha, gamma, 0.1, cost) for gamma, cost in enumerate(passes)]
    assert found.speedup_by_gamma == pytest.approx(formula, rel=0.03)
    assert abs(found.gamma - theory.best_gamma(alpha, 0.1, passes.__getitem__, MAX_GAMMA)) <= 1
    assert found.alpha_interval[0] < alpha < found.alpha_interval[1]
    assert found.band == {0.4: "poor", 0.6: "good", 0.8: "excellent"}[alpha]


def test_a_draft_pays_for_reading_the_prompt():
    perfect = Track([MAX_GAMMA] * 12, [MAX_GAMMA] * 12, reading_seconds=4.5)
    assert forecast([(perfect, 99)], Prices([1] * (MAX_GAMMA + 1), 0, 0)).speedup == 11 / 5.5


def test_candidates_are_ranked_and_gamma_stops_where_rows_get_dear(llm, target, cousin, priced):
    priced(0.1, lambda rows: 1 if rows <= 4 else 9)
    survey = surveyed(llm, [cousin, target])
    advice = Advice("m", survey.candidates, survey=survey).as_json()
    assert [each["draft"] for each in advice["candidates"]] == [str(target), cousin]
    best = advice["candidates"][0]
    assert (advice["best"], best["gamma"], list(best["tasks"])) == (
        str(target),
        3,
        ["talk", "count"],
    )
    assert best["cost_ratio"] == pytest.approx(0.1, rel=0.05)


def test_it_says_when_nothing_will_help(llm, cousin, priced):
    priced(0.5, lambda rows: rows)
    survey = surveyed(llm, [cousin, "lookup"])
    advice = Advice("m", survey.candidates, survey=survey).as_json()
    assert (advice["best"], advice["settings"]) == (None, {})
    assert advice["verdict"].startswith("Nothing will help")
    assert "A guess is dear" in " ".join(advice["candidates"][1]["reasons"])


def test_no_prompt_starts_once_the_time_is_up(llm):
    assert len(surveyed(llm, ["lookup"], seconds=0).scored) == 1


def test_the_first_prompts_speak_for_every_task():
    cases = [Case(str(n), task, "") for n, task in enumerate("aaabbc")]
    assert "".join(case.category for case in spread(cases)) == "abcaba"


def test_metadata_tells_size_family_context_and_kind(checkpoint, target):
    drafts = [
        checkpoint("gpt2", n_layer=1, n_positions=64),
        checkpoint(num_hidden_layers=4),
        checkpoint("t5"),
    ]
    small, large, other = screen(open_checkpoint(str(target)), "stored", list(map(str, drafts)))
    assert (small.refusal, small.same_family, small.tokenizer_agreement) == (None, False, 1)
    assert "times smaller" in small.reasons[1]
    assert "after 64 tokens" in small.reasons[2]
    assert "times the target's parameters" in large.refusal
    assert "cannot draft" in other.refusal


def test_a_pair_that_does_not_fit_is_refused_from_the_hubs_headers(target, tmp_path, monkeypatch):
    bare = shutil.copytree(
        target, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    sizes = {"org/large": 7 * 10**9, "org/small": 10**9}

    def headers(name):
        tensors = {"all": SimpleNamespace(dtype="BF16", shape=[sizes[name]])}
        return SimpleNamespace(files_metadata={"one": SimpleNamespace(tensors=tensors)})

    monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: str(bare))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *a, **k: pytest.fail("Weights were fetched"))
    monkeypatch.setattr(hub, "get_safetensors_metadata", headers)
    monkeypatch.setattr(screening, "free_memory", lambda: int(14.5e9))
    (stored,) = screen(open_checkpoint("org/large"), "stored", ["org/small"])
    (quantized,) = screen(open_checkpoint("org/large"), "int8", ["org/small"])
    assert "needs 15.04 GB of memory" in stored.refusal
    assert (quantized.refusal, quantized.size_ratio) == (None, 7)


def test_a_misspelt_draft_is_a_mistake(target):
    with pytest.raises(ForedraftError, match="is not a folder"):
        screen(open_checkpoint(str(target)), "stored", ["./nowhere"])


def rating(draft, same_vocabulary=None):
    candidate = Candidate(draft, same_vocabulary=same_vocabulary)
    return SimpleNamespace(candidate=candidate, helps=True, overall=SimpleNamespace(gamma=2))


def test_names_reach_each_command_as_they_are():
    model, draft = "./my $(model)", './it\'s "small"; ls'
    settings = recipes(model, True, [], [rating(draft, True)])
    assert shlex.split(settings["foredraft"])[2:] == [
        "--model",
        model,
        "--draft",
        draft,
        "--gamma",
        "2",
    ]
    *start, config = shlex.split(settings["vllm"])
    assert start == ["vllm", "serve", model, "--speculative-config"]
    assert json.loads(config) == {
        "method": "draft_model",
        "model": draft,
        "num_speculative_tokens": 2,
    }
    assert f"{draft[2:]}.gguf" in shlex.split(settings["llama.cpp"])


def test_other_engines_get_the_best_candidate_that_they_have():
    ratings = [rating("self:int4"), rating("other/tokenizer", False), rating("lookup")]
    settings = recipes("m", True, [], ratings)
    assert "self:int4" in settings["foredraft"]
    assert "ngram" in settings["vllm"]
    assert "ngram-simple" in settings["llama.cpp"]
    assert list(recipes("m", False, [], ratings)) == ["foredraft", "transformers"]


@pytest.mark.parametrize("lookup", [False, True])
def test_the_transformers_settings_run_and_check_gamma_guesses(target, lookup):
    code = recipes(str(target), True, [], [rating("lookup" if lookup else str(target), True)])
    *setup, call = code["transformers"].splitlines()
    scope = {"inputs": {"input_ids": torch.tensor([[1, 2, 3, 4, 1, 2]]), "max_new_tokens": 6}}
    exec("\n".join(setup), scope)
    rows = []
    scope["model"].register_forward_hook(lambda _, __, output: rows.append(output.logits.shape[1]))
    exec(call, scope)
    assert rows[0] == 3


@pytest.mark.parametrize(("repeats", "thin"), [(1, True), (12, False)])
def test_a_gain_that_the_prompts_do_not_bear_out_is_not_recommended(llm, priced, repeats, thin):
    priced(0.01, lambda rows: 0.8 + 0.2 * rows)
    survey = surveyed(llm, ["self:int8"], CASES[:1])
    right = [[9] * 60, [9] * 60, [0, 1] * 30]
    survey.scored = repeats * [
        replace(survey.scored[0], tracks={"self:int8": Track([9] * 60, each)}) for each in right
    ]
    advice = Advice("m", survey.candidates, survey=survey)
    found = advice.as_json()
    (rated,) = found["candidates"]
    assert (rated["speedup"] > 1.1, rated["speedup_interval"][0] < 1) == (True, thin)
    assert ("too thin" in found["verdict"], found["best"] is None) == (thin, thin)
    for word in ("excellent", "--gamma"):
        assert (word in json.dumps(found), word in repr(list(advice.blocks()))) == (not thin,) * 2
