"""Whoever drafts, the answer is that of plain decoding."""

import functools

import pytest

from foredraft import LLM, ForedraftError

PROMPT = "one two three, one two three, one"
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 11},
]
METHODS = {
    "auto": (["auto"], []),
    "lookup": (["lookup"], []),
    "recycle": (["recycle"], []),
    "model": (["twin"], []),
    "several": (["other", "twin", "lookup", "recycle"], []),
    "self:int4": (["self:int4"], []),
    "self:int8": (["self:int8"], []),
    "both selves": (["self:int4", "self:int8"], []),
    "free subdraft": (["twin"], ["auto"]),
    "self under a model": (["twin"], ["self:int4"]),
    "nested": (["self:int8"], ["self:int4", "twin", "lookup", "other"]),
}


@pytest.fixture(scope="module")
def load(checkpoint):
    @functools.cache
    def load(kind, weights):
        return LLM(checkpoint(kind, chat=True, eos_token_id=None), weights=weights, threads=1)

    return load


def tokens(llm, **options):
    return llm.generate(PROMPT, **{"max_tokens": 32, **options}).token_ids


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(
    ("kind", "weights"), [("llama", "stored"), ("llama", "int4"), ("gpt2", "int8")]
)
def test_any_drafter_gives_the_same_tokens(load, checkpoint, kind, weights, method):
    llm = load(kind, weights)
    folders = {
        "twin": checkpoint(kind, chat=True, eos_token_id=None),
        "other": checkpoint("gpt2", seed=1),
    }
    draft, subdraft = ([folders.get(name, name) for name in names] for names in method)
    for sampling in SAMPLINGS:
        expected = tokens(llm, draft="none", **sampling)
        for gamma in ("auto", 1, 5):
            assert tokens(llm, draft=draft, subdraft=subdraft, gamma=gamma, **sampling) == expected
    for gamma in ("auto", 3):
        said = tokens(llm, draft=draft, subdraft=subdraft, gamma=gamma, verify="rejection")
        assert said == tokens(llm, draft="none")


def test_the_longest_drafts_of_a_full_batch_give_the_same_tokens(llm):
    options = {"draft": "self:int8", "gamma": 256, "max_tokens": 40}
    results = llm.generate([PROMPT] * 8, **options)
    assert [result.token_ids for result in results] == [tokens(llm, draft=[], max_tokens=40)] * 8


@pytest.mark.parametrize("verify", ["match", "rejection"])
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "seeded"])
def test_a_close_draft_is_mostly_accepted(llm, target, sampling, verify):
    for draft in (str(target), "self:int8"):
        options = {"draft": draft, "gamma": 3, "verify": verify, **sampling}
        stats = llm.generate(PROMPT, max_tokens=60, **options).stats
        assert stats.alpha > 0.7
        assert stats.drafters[draft].accepted == stats.accepted


def test_rejection_at_a_fixed_gamma_repeats_for_a_seed(llm):
    options = {"draft": "self:int4", "gamma": 3, "verify": "rejection", "temperature": 1}
    assert tokens(llm, seed=1, **options) == tokens(llm, seed=1, **options)
    assert tokens(llm, seed=1, **options) != tokens(llm, seed=2, **options)


@pytest.mark.parametrize("options", [{"draft": "none"}, {"draft": "self:int8", "gamma": 0}])
def test_plain_decoding_can_be_asked_for_one_request(target, options):
    llm = LLM(target, draft="self:int8", subdraft="lookup", gamma=3, threads=1)
    stats = llm.generate(PROMPT, max_tokens=20, **options).stats
    assert (stats.drafted, stats.steps, stats.drafters) == (0, 20, {})
    assert llm.generate(PROMPT, max_tokens=20).stats.drafted > 0


@pytest.mark.parametrize("gamma", ["auto", 4])
def test_a_prediction_never_changes_the_answer(llm, gamma):
    plain = llm.generate(PROMPT, max_tokens=32, draft="none")
    for prediction in (plain.text, "nothing like it", ""):
        assert tokens(llm, prediction=prediction, gamma=gamma) == plain.token_ids


def test_a_true_prediction_is_accepted(llm):
    answers = (llm.generate(PROMPT, max_tokens=4, temperature=1, seed=s) for s in range(500))
    seed, text = next((s, a.text) for s, a in enumerate(answers) if a.text.isascii())
    options = {"temperature": 1, "seed": seed, "draft": "lookup", "gamma": 2}
    stats = llm.generate(PROMPT, max_tokens=4, prediction=text, **options).stats
    assert stats.drafters["prediction"].accepted == 2


@pytest.mark.parametrize(("ours", "theirs"), [(320, 257), (257, 320)])
def test_embedding_tables_may_be_padded_differently(checkpoint, ours, theirs):
    draft = checkpoint("llama", vocab_size=theirs)
    llm = LLM(checkpoint("llama", vocab_size=ours), draft=["recycle", draft], gamma=3, threads=1)
    for sampling in SAMPLINGS:
        expected = tokens(llm, draft="none", **sampling)
        assert (max(expected) > 256) == (ours > 257)
        assert tokens(llm, **sampling) == tokens(llm, gamma="auto", **sampling) == expected
        assert max(tokens(llm, verify="rejection", **sampling)) < ours


@pytest.mark.parametrize("context", [8, 64])
def test_a_draft_with_a_shorter_context_bows_out(llm, checkpoint, context):
    draft = checkpoint("gpt2", n_positions=context)
    for gamma in ("auto", 4):
        assert tokens(llm, draft=draft, gamma=gamma) == tokens(llm, draft="none")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "lookup", "subdraft": "recycle"}, "draft names none"),
        ({"draft": "none", "subdraft": "self:int4"}, "draft names none"),
        ({"draft": "self:int4", "subdraft": "self:int4"}, "its own subdraft"),
        ({"draft": ["none", "lookup"]}, "both none and a drafter"),
    ],
)
def test_a_set_of_drafters_that_makes_no_sense_is_refused_before_any_loading(
    llm, tmp_path, options, message
):
    with pytest.raises(ForedraftError, match=message):
        tokens(llm, **options)
    with pytest.raises(ForedraftError, match=message):
        LLM(tmp_path / "missing", **options)
