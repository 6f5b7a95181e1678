import numpy as np
from fakes import chain_of

from foredraft.core.draft import Draft, Guess, Verdict
from foredraft.core.sampling import Sampler, Sampling
from foredraft.verifiers.match import Match


def test_the_branch_that_holds_the_targets_tokens_is_accepted():
    draft = Draft([Guess(1), Guess(2), Guess(3, 0), Guess(4, 1), Guess(3, 1)])
    logits = np.eye(6, dtype=np.float32)[[2, 3, 3, 0, 0, 5]]
    assert Match().verify(draft, logits, Sampler(Sampling(), [0], 6)) == Verdict([1, 4], 5)


def test_accepted_draft_tokens_are_penalised_in_the_same_step():
    logits = np.float32([[0, 3, 2]] * 3)
    sampler = Sampler(Sampling(repetition_penalty=2.0), [0], 3)
    assert Match().verify(chain_of([1, 1]), logits, sampler) == Verdict([0], 2)


def test_a_draft_that_shares_the_noise_agrees_as_often_as_coupling_promises():
    p, q = np.float32([0.4, 0.3, 0.2, 0.1]), np.float32([0.3, 0.3, 0.2, 0.2])
    accepted = 0
    for seed in range(1000):
        sampler = Sampler(Sampling(1.0, seed=seed), [0], 4)
        draft = chain_of([sampler.draw(np.log(q), [])])
        accepted += len(Match().verify(draft, np.log([p, p]), sampler).path)
    distance = np.abs(p - q).sum() / 2
    assert (1 - distance) / (1 + distance) <= accepted / 1000 <= 1 - distance + 0.02
