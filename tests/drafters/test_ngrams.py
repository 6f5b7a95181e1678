import pytest
from fakes import GREEDY
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.sampling import Sampler
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.ngrams import Ngrams
from foredraft.drafters.samples import ORDER, WIDTH, Samples


def table(*rows):
    """Of pairs: a text, and the one token that the model expected after it."""
    certain = [1.0] + [0.0] * (WIDTH - 1)
    samples = [
        ([*text[::-1], *[-1] * ORDER][:ORDER], [token, *range(100, 99 + WIDTH)], certain)
        for text, token in rows
    ]
    return Ngrams(Samples.none().extended(samples, 1))


def candidates(ngrams, text, branch=()):
    node = Node(text[-1])
    for token in branch:
        node = node.child(token)
    found = ngrams.candidates(DraftContext(Sampler(GREEDY, text, 128), coupled=True), node)
    return {token: confidence for token, confidence in found.items() if confidence}


def test_a_longer_context_outweighs_a_commoner_short_one():
    ngrams = table(([1, 2, 3, 4], 20), ([7, 4], 21), ([8, 4], 21), ([9, 4], 21))
    long, short = candidates(ngrams, [1, 2, 3, 4]), candidates(ngrams, [5, 4])
    assert long[20] > long[21] > 0
    assert short[21] == pytest.approx(3 * short[20])
    assert candidates(ngrams, [4, 5]) == {}


TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=6)


@given(st.lists(st.tuples(TEXTS, st.integers(20, 24))), TEXTS, st.integers(1, 6))
def test_it_proposes_what_followed_the_last_token_wherever_the_draft_begins(rows, text, cut):
    ngrams = table(*rows)
    found = candidates(ngrams, text)
    assert set(found) == {token for seen, token in rows if seen[-1] == text[-1]}
    assert sum(found.values()) < 1
    assert candidates(ngrams, text[:cut], text[cut:]) == found
