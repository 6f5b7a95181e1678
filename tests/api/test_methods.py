"""Skipping, overlap and the lossy rules, as a caller reaches them."""

import json
import threading

import pytest

from foredraft import LLM, ForedraftError
from foredraft.api.llm import runner_of
from foredraft.drafters.model import DraftModel
from foredraft.hub.registry import open_checkpoint
from foredraft.loading.skip_sets import write_set
from foredraft.runtimes.native import loader
from foredraft.runtimes.native.model import NativeModel

PROMPT = [1, 2, 3]


@pytest.fixture
def unloadable(monkeypatch):
    monkeypatch.setattr(
        loader.NativeLoader, "load", lambda *_, **__: pytest.fail("Weights were read.")
    )


@pytest.fixture
def skip_file(tmp_path):
    def write(folder, skipped):
        write_set(path := tmp_path / "skips.json", open_checkpoint(str(folder)), skipped)
        return path

    return write


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [("llama", "native"), ("t5", "native"), ("gpt2", "native"), ("llama", "torch")],
)
def test_skipping_drafts_from_the_targets_own_weights(checkpoint, skip_file, kind, runtime):
    llm = LLM(folder := checkpoint(kind), draft="self:skip", runtime=runtime, threads=1)
    options = {"max_tokens": 25, "min_tokens": 25, "temperature": 0.7, "seed": 1}
    plain, usual = (llm.generate(PROMPT, draft=d, **options) for d in ("none", "self:skip"))
    assert usual.token_ids == plain.token_ids
    assert 0 <= usual.stats.accepted < usual.stats.drafted
    whole = llm.generate(PROMPT, draft=f"self:skip={skip_file(folder, [])}", gamma=5, **options)
    assert (whole.token_ids, whole.stats.steps) == (plain.token_ids, 5)


def test_on_a_real_model_the_usual_set_drafts_better_than_as_many_late_layers(skip_file):
    llm = LLM(name := "HuggingFaceTB/SmolLM2-135M-Instruct", draft="self:skip")
    models = runner_of(llm).models
    assert models.drafts["self:skip"].weight_bytes < 0.87 * models.target.weight_bytes
    usual, late = (
        llm.generate("Why is the sky blue?", max_tokens=32, draft=draft).stats.alpha
        for draft in ("self:skip", f"self:skip={skip_file(name, range(48, 60))}")
    )
    assert usual > late


@pytest.mark.parametrize("other", [{"seed": 1}, {"num_hidden_layers": 3}], ids=str)
def test_another_models_skip_file_is_refused_at_once(checkpoint, skip_file, unloadable, other):
    path = skip_file(checkpoint(**other), [1])
    with pytest.raises(ForedraftError, match=r"was made for .* skip-search"):
        LLM(checkpoint(), draft=f"self:skip={path}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": None}, "not a skip set"),
        ({"skip": [4]}, "sublayers from 0 to 3"),
        ({"skip": "1"}, "must list sublayers"),
    ],
)
def test_a_damaged_skip_file_is_refused_at_once(checkpoint, skip_file, unloadable, change, message):
    path = skip_file(checkpoint(), [1])
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ForedraftError, match=message):
        LLM(checkpoint(), draft=f"self:skip={path}")


def test_a_skip_file_of_version_1_opens(checkpoint, tmp_path):
    shape = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 48, "vocab_size": 257}
    record = {"format": "foredraft-skip-set", "version": 1, "model": "tiny", "shape": shape}
    text = json.dumps(record | {"weights": None, "skip": [0, 3]}, indent=2).replace("\n", "\r\n")
    (path := tmp_path / "a=b.json").write_text(text, encoding="utf-8-sig", newline="")
    llm = LLM(checkpoint(), draft=f"self:skip={path}", threads=1)
    assert llm.generate(PROMPT, max_tokens=5, min_tokens=5).stats.drafted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lenience": 0.5}, "Set verify to lenient"),
        ({"verify": "lenient", "lenience": 0}, "above 0 and at most 1"),
        ({"verify": "threshold", "threshold": 1.5}, "from 0 to 1"),
        ({"verify": "threshold", "threshold_of": "mean"}, "top, guess"),
        ({"verify": "bild", "rollback": -1}, "0 or more"),
        ({"verify": "bild", "fallback": float("nan")}, "a probability"),
        ({"verify": "bild", "draft": "lookup"}, "needs a draft model's probabilities"),
        ({"verify": "bild", "draft": ["self:int4", "self:int8"]}, "one draft model"),
        ({"overlap": True, "draft": "lookup"}, "draft names none"),
        ({"overlap": True, "draft": "self:skip"}, "cannot overlap"),
        ({"max_batch": 0}, "from 1 to 1024"),
        ({"prefix_cache_mb": -1}, "megabytes"),
    ],
)
def test_a_choice_without_meaning_is_refused_at_once(target, unloadable, options, message):
    with pytest.raises(ForedraftError, match=message):
        LLM(target, **options)


def test_a_lossy_answer_says_so_and_does_not_hang_on_the_clock(target, llm):
    lossy = LLM(target, verify="bild", fallback=0, rollback=50, threads=1)
    first, again = (lossy.generate(PROMPT, max_tokens=60) for _ in range(2))
    exact = llm.generate(PROMPT, max_tokens=60)
    assert first.token_ids == again.token_ids != exact.token_ids
    assert (first.exact, exact.exact) == (False, True)
    for options in ({"verify": "match"}, {"draft": "none"}):
        result = lossy.generate(PROMPT, max_tokens=60, **options)
        assert (result.token_ids, result.exact) == (exact.token_ids, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"beams": 2}, "cannot overlap"), ({"verify": "bild", "prediction": "a"}, "lossy rule")],
)
def test_a_request_without_meaning_is_refused(target, options, message):
    with pytest.raises(ForedraftError, match=message):
        LLM(target, overlap=True).stream(PROMPT, **options)


@pytest.fixture
def patient(monkeypatch):
    """The target's pass lasts until the draft has worked all the way ahead."""
    draft_ahead = DraftModel.draft_ahead
    monkeypatch.setattr(
        DraftModel,
        "draft_ahead",
        lambda self, node, done: draft_ahead(self, node, threading.Event()),
    )


@pytest.mark.parametrize("gamma", [3, "auto"])
@pytest.mark.parametrize("draft", ["self:int8", "self:int4"])
def test_overlap_gives_the_same_tokens(target, llm, patient, draft, gamma):
    overlapped = LLM(target, draft=[draft, "lookup"], overlap=True, gamma=gamma, threads=2)
    for options in ({}, {"temperature": 0.8, "seed": 2}):
        expected = llm.generate(PROMPT, max_tokens=70, **options).token_ids
        assert overlapped.generate(PROMPT, max_tokens=70, **options).token_ids == expected


def test_overlap_works_with_a_draft_that_checks_only_chains(checkpoint, patient):
    folder = checkpoint("bart")
    llm = LLM(folder, draft=folder, draft_runtime="torch", overlap=True, gamma=2, threads=2)
    options = {"max_tokens": 40, "min_tokens": 40, "temperature": 0.3, "seed": 0}
    assert llm.generate(PROMPT, verify="rejection", **options).stats.alpha > 0.9


def test_overlap_moves_a_good_drafts_passes_to_its_own_thread(target, patient, monkeypatch):
    llm, forward, threads = (
        LLM(target, draft="self:int8", overlap=True, gamma=3),
        NativeModel.forward,
        [],
    )

    def spy(model, segments, groups=()):
        if model is not runner_of(llm).target:
            threads.append(threading.current_thread())
        return forward(model, segments, groups)

    monkeypatch.setattr(NativeModel, "forward", spy)
    stats = llm.generate(PROMPT, max_tokens=80).stats
    assert threads.count(threading.current_thread()) < stats.drafted / 2


@pytest.mark.parametrize("fault", ["draft", "target", "interrupt", "abandoned"])
def test_overlap_leaves_no_thread_behind(target, llm, monkeypatch, fault):
    overlapped = LLM(target, draft="self:int8", overlap=True, gamma=3)
    stream, before = overlapped.stream(PROMPT, max_tokens=50), set(threading.enumerate())
    next(stream)
    error = KeyboardInterrupt if fault == "interrupt" else RuntimeError

    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        if fault == "abandoned":
            next(stream)
            stream.close()
        else:
            model = runner_of(overlapped).target
            patch.setattr(
                *((DraftModel, "draft_ahead") if fault == "draft" else (model, "forward")), fail
            )
            with pytest.raises(error):
                list(stream)
    assert set(threading.enumerate()) <= before
    expected = llm.generate(PROMPT, max_tokens=20).token_ids
    assert overlapped.generate(PROMPT, max_tokens=20).token_ids == expected
