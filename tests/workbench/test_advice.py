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
from foredraft.workbench.advice.forecast import StepCosts, forecast, steps
from foredraft.workbench.advice.recipes import recipes
from foredraft.workbench.advice.screening import Candidate, screen
from foredraft.workbench.advice.survey import Survey, spread
from foredraft.workbench.advice.traces import MAX_GAMMA, DraftTrace
from foredraft.workbench.advice.verdict import Advice
from foredraft.workbench.configuration import Configuration
from foredraft.workbench.prompt_files import Case

CASES = [Case("Hello there", "talk", ""), Case("Count: 1 2 3 1 2 3 1 2", "count", "")]


def surveyed(llm, names, cases=CASES, seconds=60, **options):
    config = Configuration(llm, {"max_tokens": 60, "seed": 0, **options})
    survey = Survey(config, [Candidate(str(name)) for name in names])
    survey.load()
    survey.run(cases, seconds)
    return survey


def predicted_steps(survey, name, gamma):
    return [1 + len(list(steps(s.traces[str(name)], s.max_tokens, gamma))) for s in survey.scored]


def real_steps(survey, name, gamma):
    config = survey.config.with_options(draft=name, gamma=gamma)
    return [config.answer(each.case).stats.steps for each in survey.scored]


@pytest.fixture
def with_costs(monkeypatch):
    """with_costs(c, v): a draft token takes c seconds, and a target pass v(tokens)."""

    def set_costs(draft_token, target_pass):
        monkeypatch.setattr(costs, "_draft_token_seconds", lambda draft: draft_token)
        monkeypatch.setattr(costs, "_pass_seconds", lambda target, count: target_pass(count))

    return set_costs


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "repetition_penalty": 1.2}])
def test_one_answer_predicts_the_engines_steps_at_every_gamma(llm, cousin, options):
    survey = surveyed(llm, [cousin, "lookup", "self:skip"], **options)
    for gamma in (1, 3, 8):
        assert predicted_steps(survey, cousin, gamma) == real_steps(survey, cousin, gamma)
    for name in ("lookup", "self:skip"):
        predicted, real = predicted_steps(survey, name, 3), real_steps(survey, name, 3)
        assert sum(predicted) == pytest.approx(sum(real), rel=0.08)


@pytest.mark.parametrize(("kind", "runtime"), [("t5", "native"), ("gpt2", "torch")])
def test_other_kinds_of_model_are_predicted_too(checkpoint, kind, runtime):
    model = checkpoint(kind, eos_token_id=None)
    survey = surveyed(LLM(model, draft="none", runtime=runtime, threads=1), [model], max_tokens=24)
    assert predicted_steps(survey, model, 4) == real_steps(survey, model, 4)
    assert survey.ratings()[0].overall.band == "excellent"


def test_a_draft_model_drafts_nothing_past_its_context(llm, checkpoint):
    draft = checkpoint(max_position_embeddings=36)
    near, beyond = (each.traces[str(draft)] for each in surveyed(llm, [draft]).scored)
    assert near.drafted[0] > near.drafted[-1] == 0
    assert not any(beyond.drafted)


@pytest.mark.parametrize("alpha", [0.4, 0.6, 0.8])
def test_independent_acceptances_give_the_formula(alpha):
    hits = (np.random.default_rng(0).random(8000) < alpha).tolist()
    accepted = [[*hits[at : at + MAX_GAMMA], False].index(False) for at in range(len(hits))]
    passes = [1 + 0.05 * drafted for drafted in range(MAX_GAMMA + 1)]
    found = forecast(
        [(DraftTrace([MAX_GAMMA] * len(hits), accepted), 10**6)], StepCosts(passes, 0.1, 0)
    )
    formula = [theory.speedup(alpha, gamma, 0.1, cost) for gamma, cost in enumerate(passes)]
    assert found.speedup_by_gamma == pytest.approx(formula, rel=0.03)
    assert abs(found.gamma - theory.best_gamma(alpha, 0.1, passes.__getitem__, MAX_GAMMA)) <= 1
    assert found.alpha_interval[0] < alpha < found.alpha_interval[1]
    assert found.band == {0.4: "poor", 0.6: "good", 0.8: "excellent"}[alpha]


def test_a_draft_models_prefill_is_counted():
    perfect = DraftTrace([MAX_GAMMA] * 12, [MAX_GAMMA] * 12, prefill_seconds=4.5)
    assert forecast([(perfect, 99)], StepCosts([1] * (MAX_GAMMA + 1), 0, 0)).speedup == 11 / 5.5


def test_candidates_are_ranked_and_gamma_stops_where_verifying_gets_costly(
    llm, target, cousin, with_costs
):
    with_costs(0.1, lambda tokens: 1 if tokens <= 4 else 9)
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


def test_it_says_when_nothing_will_help(llm, cousin, with_costs):
    with_costs(0.5, lambda tokens: tokens)
    survey = surveyed(llm, [cousin, "lookup"])
    advice = Advice("m", survey.candidates, survey=survey).as_json()
    assert (advice["best"], advice["settings"]) == (None, {})
    assert advice["verdict"].startswith("Nothing will help")
    assert "A draft token is costly" in " ".join(advice["candidates"][1]["reasons"])


def test_no_prompt_starts_once_the_time_is_up(llm):
    assert len(surveyed(llm, ["lookup"], seconds=0).scored) == 1


def test_the_first_prompts_cover_every_task():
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

    def headers(name, revision):
        tensors = {"all": SimpleNamespace(dtype="BF16", shape=[sizes[name]])}
        return SimpleNamespace(files_metadata={"one": SimpleNamespace(tensors=tensors)})

    def download(name, file, **options):
        return str(bare / file) if file == "config.json" else pytest.fail("Weights were fetched")

    monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: str(bare))
    monkeypatch.setattr(hub, "hf_hub_download", download)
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


def test_llama_cpp_gets_a_gguf_by_its_own_name_and_is_the_only_other_engine():
    settings = recipes("owner/repo:Q4_K_M", True, [], [rating("models/small.gguf", True)])
    assert list(settings) == ["foredraft", "llama.cpp"]
    assert settings["llama.cpp"].startswith("llama-server -hf owner/repo:Q4_K_M --spec-type")
    assert " -md models/small.gguf " in settings["llama.cpp"]


def test_other_engines_get_the_best_candidate_that_they_have():
    ratings = [rating("self:int4"), rating("other/tokenizer", False), rating("lookup")]
    settings = recipes("m", True, [], ratings)
    assert "self:int4" in settings["foredraft"]
    assert "ngram" in settings["vllm"]
    assert "ngram-simple" in settings["llama.cpp"]
    assert list(recipes("m", False, [], ratings)) == ["foredraft", "transformers"]


@pytest.mark.parametrize("lookup", [False, True])
def test_the_transformers_settings_run_and_verify_gamma_draft_tokens(target, lookup):
    code = recipes(str(target), True, [], [rating("lookup" if lookup else str(target), True)])
    *setup, call = code["transformers"].splitlines()
    scope = {"inputs": {"input_ids": torch.tensor([[1, 2, 3, 4, 1, 2]]), "max_new_tokens": 6}}
    exec("\n".join(setup), scope)
    tokens = []
    scope["model"].register_forward_hook(
        lambda _, __, output: tokens.append(output.logits.shape[1])
    )
    exec(call, scope)
    assert tokens[0] == 3


@pytest.mark.parametrize(("repeats", "thin"), [(1, True), (12, False)])
def test_a_gain_that_the_prompts_do_not_confirm_is_not_recommended(llm, with_costs, repeats, thin):
    with_costs(0.01, lambda tokens: 0.8 + 0.2 * tokens)
    survey = surveyed(llm, ["self:int8"], CASES[:1])
    accepted = [[9] * 60, [9] * 60, [0, 1] * 30]
    survey.scored = repeats * [
        replace(survey.scored[0], traces={"self:int8": DraftTrace([9] * 60, each)})
        for each in accepted
    ]
    advice = Advice("m", survey.candidates, survey=survey)
    found = advice.as_json()
    (rated,) = found["candidates"]
    assert (rated["speedup"] > 1.1, rated["speedup_interval"][0] < 1) == (True, thin)
    assert ("too thin" in found["verdict"], found["best"] is None) == (thin, thin)
    for word in ("excellent", "--gamma"):
        assert (word in json.dumps(found), word in repr(list(advice.blocks()))) == (not thin,) * 2
