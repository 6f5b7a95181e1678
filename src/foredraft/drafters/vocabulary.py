"""The tokens that a draft model always scores, beside those that its own shortlist finds.

They are the neighbours of the tokens that the text holds, or that the target has ranked highly.
"""

from collections.abc import Iterable

from foredraft.core.contracts import TOKEN_GROUP, Model, has_shortlist


class DraftVocabulary:
    def __init__(self, model: Model, tokens: Iterable[int] = ()) -> None:
        self._size = model.vocabulary
        # For `Model.forward`. Empty means all, which a model without a shortlist must score.
        self.groups: list[int] = [0] if has_shortlist(model) else []
        self._known = set(self.groups)
        self.add(tokens)

    def add(self, tokens: Iterable[int]) -> None:
        groups = {token // TOKEN_GROUP for token in tokens if token < self._size}
        if self.groups and not groups <= self._known:
            self._known |= groups
            self.groups = sorted(self._known)
