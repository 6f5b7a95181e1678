import pytest
from fakes import FakeCache
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.contracts import rewind, shared_prefix


@pytest.mark.parametrize(
    ("text", "kept"),
    [([1, 2, 3, 4, 5], 3), ([1, 2, 3], 2), ([1, 2], 1), ([1, 9, 3, 4], 1), ([9, 2, 3], 0)],
)
def test_rewinding_keeps_the_shared_prefix_short_of_the_last_token(text, kept):
    cache = FakeCache()
    cache.tokens, cache.nodes = [1, 2, 3], [(4, -1)]
    rewind(cache, text)
    assert (cache.tokens, cache.pending) == (text[:kept], 0)


@given(st.integers(0, 200), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_the_shared_prefix_ends_at_the_first_difference(length, one, other):
    a, b = [7] * length + one, [7] * length + other
    expected = max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])
    assert shared_prefix(a, b) == shared_prefix(tuple(a), b) == expected


class Snapshots(FakeCache):
    """Like recurrent state that is saved every four tokens."""

    def restorable(self, length):
        return length if length == self.length else length // 4 * 4


@pytest.mark.parametrize(("shared", "kept"), [(3, 0), (4, 4), (9, 8), (10, 10)])
def test_rewinding_goes_back_to_a_prefix_that_the_cache_can_restore(shared, kept):
    cache = Snapshots()
    cache.tokens = list(range(10))
    rewind(cache, [*range(shared), 99])
    assert cache.tokens == list(range(kept))
