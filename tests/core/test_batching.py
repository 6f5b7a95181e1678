import numpy as np
import pytest
from fakes import FakeModel, hashed

from foredraft.core.batching import PassInput, forward_batch
from foredraft.core.contracts import PassOutput, chain

LOGITS = hashed(8)


class Head(FakeModel):
    """It takes features, and gives them back scaled as its hidden states."""

    layers, feature_width = ("double", "triple"), 1

    def forward_hidden(self, segments, groups=(), layers=(), features=None):
        scales = {"double": 2, "triple": 3}
        return PassOutput(self.forward(segments), {n: scales[n] * features for n in layers})


def test_each_request_gets_its_own_logits_and_hidden_states_from_one_pass():
    model = Head(LOGITS)
    first, second = forward_batch(
        model,
        [
            PassInput([chain(model.open(), [1, 2], 1)], None, ["double"], np.float32([[1], [2]])),
            PassInput([chain(model.open(), [3], 1)], None, ["triple"], np.float32([[5]])),
        ],
    )
    assert model.passes == [3]
    assert np.array_equal([*first.logits, *second.logits], [LOGITS([1, 2]), LOGITS([3])])
    assert {name: each.tolist() for name, each in first.hidden.items()} == {"double": [[2], [4]]}
    assert {name: each.tolist() for name, each in second.hidden.items()} == {"triple": [[15]]}


@pytest.mark.parametrize(
    ("vocabularies", "joined"), [(([1, 5], [0, 5]), [0, 1, 5]), (([1], []), []), (([2],), [2])]
)
def test_a_pass_scores_every_requests_draft_vocabulary(vocabularies, joined):
    seen = []

    class Spy(FakeModel):
        def forward(self, segments, groups=()):
            seen.append(list(groups))
            return super().forward(segments)

    model = Spy(LOGITS)
    forward_batch(model, [PassInput([chain(model.open(), [1], 1)], each) for each in vocabularies])
    assert seen == [joined]


def test_a_failed_pass_leaves_earlier_pending_nodes_and_no_others():
    model = FakeModel(LOGITS, context=2)
    good, bad = model.open(), model.open()
    model.forward([chain(good, [7], 0)])
    with pytest.raises(AssertionError):
        forward_batch(
            model, [PassInput([chain(good, [1], 1)]), PassInput([chain(bad, [1] * 3, 1)])]
        )
    assert (good.nodes, bad.nodes) == ([(7, -1)], [])
