import numpy as np
from fakes import GREEDY, FakeModel, drafting, generate

from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.recycle import Recycle


def context_of(text):
    return DraftContext(Sampler(GREEDY, text, 32), coupled=True)


def favouring(*tokens):
    return 8 * np.eye(32, dtype=np.float32)[list(tokens)]


def best(recycle, text):
    found = recycle.candidates(context_of(text), Node(text[-1]))
    return max(found, key=found.get, default=None)


def test_it_learns_from_every_row_of_a_pass():
    recycle, root = Recycle(), Node(1)
    recycle.observe(context_of([1]), [root, root.child(2), root.child(3)], favouring(11, 12, 13))
    assert [best(recycle, [9, token]) for token in (1, 2, 3, 4)] == [11, 12, 13, None]


def test_a_match_of_two_tokens_beats_a_later_one_of_one():
    recycle = Recycle()
    recycle.observe(context_of([1, 5]), [Node(5)], favouring(11))
    recycle.observe(context_of([2, 5]), [Node(5)], favouring(12))
    assert (best(recycle, [1, 5]), best(recycle, [3, 5])) == (11, 12)


def test_it_drafts_the_draws_of_a_target_that_it_has_learnt():
    # Four equally likely successors: without the target's noise, a quarter would be right.
    table = favouring(*range(4)).sum(axis=0)
    model = FakeModel(lambda text: np.roll(table, text[-1] % 3))
    drafter = drafting([Recycle], gamma=1)
    assert generate(model, [0], 200, drafter, sampling=Sampling(1.0, seed=3)).stats.alpha > 0.8
