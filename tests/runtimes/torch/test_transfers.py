"""Verifying a draft waits for the device once, and gives the tokens that the host would."""

import numpy as np
import pytest
import torch
from runtimes.torch.modules import device_for
from torch.overrides import TorchFunctionMode

from foredraft.core.draft import ROOT, Draft, Guess
from foredraft.core.errors import ModelError
from foredraft.core.sampling import Sampler, Sampling
from foredraft.runtimes.torch import scores  # noqa: F401  It registers the device's operations.
from foredraft.verifiers import RULES

VOCABULARY, DEPTH = 200, 6
SAMPLINGS = {
    "greedy": {},
    "sampled": {"temperature": 0.8},
    "top-k": {"temperature": 1.3, "top_k": 4},
    "top-p": {"temperature": 1.3, "top_p": 0.3},
    "min-p": {"temperature": 1.3, "min_p": 0.4},
    "filters": {"temperature": 2.0, "top_k": 9, "top_p": 0.7, "min_p": 0.2},
}
READS = {"cpu", "tolist", "item", "__int__", "__float__", "__bool__", "__index__", "nonzero"}


class Transfers(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in READS
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def device(request):
    return device_for(request.param)


def sampler(seed=0, **settings):
    return Sampler(Sampling(seed=seed, **settings), [1, 2, 3], VOCABULARY)


def accepted_chain(seed=0, **settings):
    """Logits with ties, and the draft that the target would sample from them."""
    shape, own, tokens = (DEPTH + 1, VOCABULARY), sampler(seed, **settings), []
    logits = np.random.default_rng(seed).normal(size=shape).round(1).astype(np.float32)
    for row in logits[:-1]:
        tokens.append(own.draw(row, tokens))
    return Draft([Guess(token, node) for node, token in enumerate(tokens, ROOT)]), logits


@pytest.mark.parametrize("settings", SAMPLINGS.values(), ids=SAMPLINGS)
def test_match_accepts_a_whole_branch_with_one_transfer(device, settings):
    for seed in range(10):
        draft, logits = accepted_chain(seed, **settings)
        # A rejected first node, so that the other nodes' depths are not their numbers.
        moved = [Guess(g.token, ROOT if g.parent == ROOT else g.parent + 1) for g in draft.guesses]
        draft = Draft([Guess((moved[0].token + 1) % VOCABULARY), *moved])
        logits = np.concatenate([logits[:1], logits])
        rows = torch.tensor(logits, device=device)
        with Transfers() as transfers:
            verdict = RULES["match"]().verify(draft, rows, sampler(seed, **settings))
        assert verdict == RULES["match"]().verify(draft, logits, sampler(seed, **settings))
        assert (len(verdict.path), transfers.count) == (DEPTH, 1)


@pytest.mark.parametrize("settings", [SAMPLINGS["greedy"], SAMPLINGS["filters"]])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_rule_makes_one_transfer(device, rule, settings):
    draft, logits = accepted_chain(**settings)
    rows = torch.tensor(logits, device=device)
    with Transfers() as transfers:
        verdict = rule().verify(draft, rows, sampler(**settings))
    assert verdict == rule().verify(draft, logits, sampler(**settings))
    assert transfers.count == 1


def test_scores_that_are_not_finite_are_refused_only_on_the_accepted_path(device):
    draft, logits = accepted_chain()
    logits[2] = np.nan
    rows, first = torch.tensor(logits, device=device), draft.guesses[0].token
    with pytest.raises(ModelError, match="not finite"):
        RULES["match"]().verify(draft, rows, sampler())
    wrong = Draft([Guess((first + 1) % VOCABULARY), *draft.guesses[1:]])
    assert RULES["match"]().verify(wrong, rows, sampler()).next_token == first
