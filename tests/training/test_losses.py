import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from scipy.stats import entropy

from foredraft.training.losses import divergence
from foredraft.training.recipe import LOSSES

ORACLES = {
    "forward-kl": entropy,
    "reverse-kl": lambda p, q: entropy(q, p),
    "js": lambda p, q: jensenshannon(p, q) ** 2,
    "tv": lambda p, q: np.abs(p - q).sum() / 2,
}


@pytest.mark.parametrize("name", LOSSES)
@given(seed=st.integers(0, 2**32), kept=st.integers(1, 8))
def test_a_loss_is_the_divergence_with_the_other_tokens_as_one(name, seed, kept):
    target, draft = np.random.default_rng(seed).normal(size=(2, 8))
    p, q, order = softmax(target), softmax(draft), np.argsort(-target)
    top, rest = order[:kept], order[kept:]
    loss = divergence(name, *(torch.tensor(x[None]) for x in (draft, top, p[top])))
    expected = ORACLES[name](*(np.append(x[top], x[rest].sum()) for x in (p, q)))
    assert loss.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_tokens_that_the_draft_lacks_or_the_target_rules_out_join_the_others(name):
    logits = torch.tensor([[0.5, -1.0, 2.0, 0.0]], requires_grad=True)
    loss = divergence(name, logits, torch.tensor([[2, 9, 0]]), torch.tensor([[0.7, 0.2, 0.0]]))
    q = logits.softmax(-1)[0, 2].item()
    expected = ORACLES[name](np.array([0.7, 0.3]), np.array([q, 1 - q]))
    assert loss.item() == pytest.approx(expected, abs=1e-4)
    loss.backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("name", LOSSES)
def test_a_forced_token_gives_a_finite_gradient_towards_it(name):
    logits = torch.tensor([[3.0, 0.0, -80.0]], requires_grad=True)
    divergence(name, logits, torch.tensor([[1, 0, 2]]), torch.tensor([[1.0, 0, 0]])).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 1] < 0 < logits.grad[0, 0]
