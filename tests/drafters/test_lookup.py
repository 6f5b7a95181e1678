from fakes import GREEDY, FakeModel, drafting, generate, reciting

from foredraft.core.sampling import Sampler
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.lookup import Lookup, PredictionLookup


def proposals(drafter, text, branch=b""):
    context, node = DraftContext(Sampler(GREEDY, list(text), 256), coupled=True), Node(text[-1])
    found = drafter.candidates(context, node)
    for token in branch:
        found = drafter.candidates(context, node := node.child(token))
    return {chr(token): confidence for token, confidence in found.items()}


def test_lookup_continues_the_longest_match():
    assert set(proposals(Lookup(), b"abcX bcY cZ abc")) == {"X"}
    assert proposals(Lookup(), b"abc") == {}


def test_lookup_offers_each_continuation_of_an_ambiguous_match():
    found = proposals(Lookup(), b"1abX2abY3ab")
    assert set(found) == {"X", "Y"}
    assert sum(found.values()) < 1


def test_lookup_follows_a_branch_whichever_drafter_proposed_it():
    assert set(proposals(Lookup(), b"abcd xyz ab", b"c")) == {"d"}
    assert set(proposals(Lookup(), b"abcd xyz ab", b"xy")) == {"z"}


def test_lookup_is_surer_of_a_longer_match():
    assert proposals(Lookup(), b"abcdefX abcdef")["X"] > proposals(Lookup(), b"abcdefX f")["X"]


def test_lookup_copies_from_the_output_too():
    script = b">" + b"abcdefgh" * 10
    stats = generate(FakeModel(reciting(script)), script[:1], 80, drafting([Lookup], gamma=7)).stats
    assert stats.steps <= 20
    assert stats.drafters["lookup"].accepted == stats.drafted


def test_a_prediction_is_followed_from_its_start_whatever_the_prompt():
    assert set(proposals(PredictionLookup(b"hello", 3), b"hel")) == {"h"}
    assert set(proposals(PredictionLookup(b"hello", 1), b">he", b"ll")) == {"o"}


def test_a_prediction_is_found_again_after_an_edit():
    old, new = b"def area(r): return 3.14 * r ** 2", b">def SIZE(r): return 3.14 * r ** 2"
    drafter = drafting([lambda: PredictionLookup(old, 1)], gamma=8)
    result = generate(FakeModel(reciting(new)), new[:1], len(new) - 1, drafter)
    assert result.text == new[1:].decode()
    assert result.stats.drafters["prediction"].accepted >= len(old) - 12


def test_a_prediction_that_has_run_out_offers_nothing():
    assert proposals(PredictionLookup(b"abc", 1), b">abc") == {}
