"""The tokens that a draft model scores, so that its pass reads only part of the output layer.

Tokenizers number their tokens roughly by frequency. A draft model scores the first ids, and the
neighbours of tokens that the text holds or the target ranks highly (FR-Spec, Zhao et al. 2025).
"""

from collections.abc import Iterable

from foredraft.core.contracts import TOKEN_GROUP

_FREQUENT_TOKENS = 24576


class DraftVocabulary:
    def __init__(self, size: int, tokens: Iterable[int] = ()) -> None:
        """`size` is that of the draft model's whole vocabulary."""
        self._size = size
        self.groups: list[int] = []  # For `Model.forward`. Empty means all.
        if size > _FREQUENT_TOKENS:
            self.groups = list(range(_FREQUENT_TOKENS // TOKEN_GROUP))
        self._known = set(self.groups)
        self.add(tokens)

    def add(self, tokens: Iterable[int]) -> None:
        groups = {token // TOKEN_GROUP for token in tokens if token < self._size}
        if self.groups and not groups <= self._known:
            self._known |= groups
            self.groups = sorted(self._known)
