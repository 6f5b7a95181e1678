import numpy as np
import pytest
from fakes import hashed, plain

from foredraft import ForedraftError
from foredraft.core.sampling import Sampling
from foredraft.parts import ROOT, Draft, Guess, Stateless, Verdict, decode


def proposing(draft):
    class Fixed:
        def __init__(self, text):
            pass

        def propose(self, budget):
            return draft

        def observe(self, draft, verdict, logits):
            assert len(logits) == len(draft.guesses) + 1

    return Fixed


class Gullible:
    exact, coupled = False, True

    def verify(self, draft, logits, sampler):
        tokens = [guess.token for guess in draft.guesses]
        return Verdict(list(range(len(tokens))), sampler.draw(logits[len(tokens)], tokens))


def test_a_drafter_of_ones_own_is_credited_and_changes_nothing(llm):
    expected = llm.generate([1, 2], max_tokens=12, draft="none").token_ids
    tree = Draft([Guess(token, ROOT) for token in set(expected)])
    result = llm.generate([1, 2], max_tokens=12, draft=proposing(tree))
    assert result.token_ids == expected
    assert result.stats.drafters["Fixed"].accepted == 5


def test_a_rule_of_ones_own_decides(llm):
    chain = proposing(Draft([Guess(7), Guess(8, 0)]))
    result = llm.generate([1, 2], max_tokens=4, draft=chain, verify=Gullible())
    assert (result.token_ids[1:3], result.exact) == ([7, 8], False)


def test_a_model_of_ones_own_drafts_for_a_checkpoint(llm):
    text = [1, 2, *llm.generate([1, 2], max_tokens=21, draft="none").token_ids]
    oracle = Stateless(
        lambda texts: [[9.0 * (t == text[len(x)]) for t in range(257)] for x in texts], 257
    )
    result = llm.generate([1, 2], max_tokens=21, draft=oracle, gamma=4)
    assert (result.token_ids, result.stats.steps) == (text[2:], 5)


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_a_model_of_ones_own_is_decoded_as_it_would_be_plainly(temperature):
    logits = hashed(3)
    model = Stateless(lambda texts: [*map(logits, texts)], 3)
    result = decode(model, [0], max_tokens=60, gamma=2, temperature=temperature, seed=4)
    assert result.token_ids == plain(logits, [0], 60, Sampling(temperature, seed=4))
    assert result.stats.accepted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": proposing([5])}, "must return a Draft"),
        ({"draft": proposing(Draft([5]))}, "Draft of Guesses"),
        ({"draft": proposing(Draft([Guess(1, q=np.ones(3))]))}, "whose q is not"),
        ({"draft": proposing(Draft([Guess(1, q=np.zeros(257))]))}, "whose q is not"),
        ({"draft": proposing(Draft([Guess(999)]))}, "999, which is not a token id"),
        ({"draft": proposing(Draft([Guess(1, 0)]))}, "before its parent"),
        ({"draft": proposing(Draft([Guess(1), Guess(2)])), "verify": "block"}, "takes one chain"),
        ({"draft": [proposing(Draft()), "lookup"]}, "works alone"),
        ({"draft": proposing(Draft()), "beams": 2}, "Set beams to 1"),
        ({"draft": list}, "needs propose and observe"),
    ],
)
def test_a_broken_contract_is_named(llm, options, message):
    with pytest.raises(ForedraftError, match=message):
        llm.generate([1, 2], max_tokens=8, **options)
