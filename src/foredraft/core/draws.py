"""The target's samples at all of a draft's nodes, for logits that lie on a device."""

from collections.abc import Mapping
from functools import singledispatch

from foredraft.core.draft import Draft, Logits
from foredraft.core.sampling import Sampler


@singledispatch
def draws_at_once(logits: Logits, draft: Draft, sampler: Sampler) -> Mapping[int, int]:
    """By row, what `sampler.draw` would give. A row that is left out has to be drawn by itself.

    On the host that is all of them, since only those on the accepted path are needed.
    """
    return {}
