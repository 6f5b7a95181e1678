"""Guesses by continuing an earlier occurrence of the text's end."""

from collections.abc import Sequence
from itertools import islice

from foredraft.core.draft import Logits
from foredraft.drafters.automaton import Match, SuffixAutomaton
from foredraft.drafters.source import Node, Scene

_WIDTH = 3
_HEAD_START = 8  # A prediction's beginning counts as a match this long.


class Lookup:
    """Searches the prompt, or an encoder's source, and the output so far."""

    name = "lookup"
    trust = 1.0
    lasting = False

    def __init__(self) -> None:
        self._automaton = SuffixAutomaton()
        self._matches: dict[Node, Match] = {}
        self._followed = 0  # Tokens of the text.

    def guess(self, scene: Scene, node: Node) -> dict[int, float]:
        if node.parent is None:
            self._matches = {}
            match = self._match_text(scene)
        else:
            match = self._automaton.follow(self._matches[node.parent], node.token)
        self._matches[node] = match
        tokens = list(islice(self._automaton.successors(match), _WIDTH))
        odds = 0.2 * min(match.length, 64) ** 1.25
        return {token: odds / (1 + odds) / len(tokens) for token in tokens}

    def learn(self, scene: Scene, nodes: list[Node], logits: Logits) -> None:
        """It needs only the text."""

    def _match_text(self, scene: Scene) -> Match:
        if scene.source and not self._followed:
            self._automaton.extend(scene.source.tokens)
        self._automaton.extend(scene.text[self._followed :])
        self._followed = len(scene.text)
        return self._automaton.own_end()


class Prediction(Lookup):
    """Searches a text that the caller expects the answer to resemble."""

    name = "prediction"
    trust = 1.05

    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        super().__init__()
        start = range(-_HEAD_START, 0)
        self._automaton.extend([*start, *tokens])
        self._match, self._followed = Match(), prompt_length
        self._follow(start)

    def _match_text(self, scene: Scene) -> Match:
        self._follow(scene.text[self._followed :])
        self._followed = len(scene.text)
        return self._match

    def guess(self, scene: Scene, node: Node) -> dict[int, float]:
        return {token: c for token, c in super().guess(scene, node).items() if token >= 0}

    def _follow(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._match = self._automaton.follow(self._match, token)
