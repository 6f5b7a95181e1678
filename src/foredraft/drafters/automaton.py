"""A suffix automaton over tokens (Blumer et al. 1985)."""

from collections.abc import Iterable
from typing import NamedTuple

_MAX_HOPS = 64  # A long repetition has as many suffix links as tokens.


class SuffixMatch(NamedTuple):
    """The longest end of some text that also occurs in the automaton's."""

    state: int = 0
    length: int = 0


class SuffixAutomaton:
    """Takes a token, and follows one, in constant time on average."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.size = 0
        self._edges: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]
        self._last = 0
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        edges, link, length = self._edges, self._link, self._length
        for token in tokens:
            self.size += 1
            state, self._last = self._last, self._add({}, 0, self.size)
            while state >= 0 and token not in edges[state]:
                edges[state][token] = self._last
                state = link[state]
            if state < 0:
                continue
            old = edges[state][token]
            if length[old] == length[state] + 1:
                link[self._last] = old
                continue
            clone = self._add(dict(edges[old]), link[old], length[state] + 1)
            while state >= 0 and edges[state].get(token) == old:
                edges[state][token] = clone
                state = link[state]
            link[old] = link[self._last] = clone

    def own_end(self) -> SuffixMatch:
        """The longest end of its own text that has occurred before."""
        return self._continuable(SuffixMatch(self._last, self.size))

    def follow(self, match: SuffixMatch, token: int) -> SuffixMatch:
        state, length = match
        for _ in range(_MAX_HOPS):
            if token in self._edges[state]:
                return self._continuable(SuffixMatch(self._edges[state][token], length + 1))
            if state == 0:
                return SuffixMatch()
            state = self._link[state]
            length = self._length[state]
        return self.follow(SuffixMatch(), token)

    def successors(self, match: SuffixMatch) -> Iterable[int]:
        """The tokens that have followed the match, the most recently new one first."""
        return reversed(self._edges[match.state]) if match.length else ()

    def _continuable(self, match: SuffixMatch) -> SuffixMatch:
        if match.state == 0 or self._edges[match.state]:
            return match
        state = self._link[match.state]
        return SuffixMatch(state, self._length[state])

    def _add(self, edges: dict[int, int], link: int, length: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        return len(self._edges) - 1
