"""A draft, which is a tree of draft tokens, and the outcome of verifying it."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Distribution = NDArray[np.float64]

ROOT = -1  # The last token of the text, which every branch continues.


@dataclass(frozen=True)
class Guess:
    """One draft token."""

    token: int
    parent: int = ROOT
    drafter: str = ""
    q: Distribution | None = None  # The distribution that it was sampled from, if it was sampled.

    def drawn_from(self, vocabulary: int) -> Distribution:
        if self.q is not None:
            return self.q
        certain = np.zeros(vocabulary)
        certain[self.token] = 1
        return certain


@dataclass(frozen=True)
class Draft:
    """A tree of draft tokens, parents first. A token's index is its node."""

    guesses: list[Guess] = field(default_factory=list)

    def children(self, node: int) -> list[int]:
        return [child for child, guess in enumerate(self.guesses) if guess.parent == node]

    def child(self, node: int, token: int) -> int | None:
        return next((c for c in self.children(node) if self.guesses[c].token == token), None)

    def branch(self, node: int) -> list[int]:
        """The tokens from the root, exclusive, to the node."""
        tokens = []
        while node != ROOT:
            tokens.append(self.guesses[node].token)
            node = self.guesses[node].parent
        return tokens[::-1]

    def depths(self) -> list[int]:
        depths: list[int] = []
        for guess in self.guesses:
            depths.append(1 if guess.parent == ROOT else depths[guess.parent] + 1)
        return depths

    def within(self, depth: int) -> "Draft":
        """Without the draft tokens that lie deeper."""
        if len(self.guesses) <= depth:
            return self
        kept = [node for node, at in enumerate(self.depths()) if at <= depth]
        index = {node: i for i, node in enumerate([ROOT, *kept], start=ROOT)}
        guesses = [self.guesses[node] for node in kept]
        return Draft([replace(guess, parent=index[guess.parent]) for guess in guesses])


@dataclass(frozen=True)
class Verdict:
    path: list[int]  # The accepted nodes.
    next_token: int  # The target's own: a correction or a bonus.


@dataclass(frozen=True)
class Budget:
    """What the drafting policy allows a draft in this step."""

    depth: int  # The longest branch that the text and the context have room for.
    floors: list[float]  # With n draft tokens, the acceptance probability that another needs.
    rate: float  # Tokens a second. Drafting for t seconds must add more than rate × t tokens.

    def priced_at(self, rate: float) -> "Budget":
        """Time is worth at least the best rate within reach, even while the text goes slower."""
        if rate <= self.rate:
            return self
        return Budget(self.depth, [floor * rate / self.rate for floor in self.floors], rate)
