import pytest
from fakes import FakeCache

from foredraft.core.contracts import rewind


@pytest.mark.parametrize(
    ("text", "kept"),
    [([1, 2, 3, 4, 5], 3), ([1, 2, 3], 2), ([1, 2], 1), ([1, 9, 3, 4], 1), ([9, 2, 3], 0)],
)
def test_rewinding_keeps_the_shared_prefix_short_of_the_last_token(text, kept):
    cache = FakeCache()
    cache.tokens, cache.nodes = [1, 2, 3], [(4, -1)]
    rewind(cache, text)
    assert (cache.tokens, cache.pending) == (text[:kept], 0)
