"""What a source of guesses sees and gives."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from foredraft.control.calibration import Candidates
from foredraft.core.contracts import EncoderInput
from foredraft.core.draft import Logits
from foredraft.core.sampling import Sampler


class Node:
    """A guess that may yet become part of this step's draft. The root is the text's last token."""

    __slots__ = ("chance", "children", "depth", "offers", "parent", "ranked", "token")

    def __init__(self, token: int, parent: "Node | None" = None) -> None:
        self.token = token
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.chance = 1.0  # That the whole branch up to here is accepted.
        self.offers: dict[str, Candidates] = {}  # For the next token, by drafter.
        self.ranked: list[tuple[float, int]] | None = None  # The offers pooled, likeliest first.
        self.children: dict[int, Node] = {}

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self)
        return self.children[token]

    def branch(self) -> list[int]:
        tokens, node = [], self
        while node.parent:
            tokens.append(node.token)
            node = node.parent
        return tokens[::-1]

    def dissolve(self) -> None:
        """Unlink the tree under this node, so that freeing it needs no garbage collection."""
        nodes = [self]
        for node in nodes:
            nodes += node.children.values()
            node.children = {}

    def hear(self, offer: Candidates) -> None:
        self.offers[offer.drafter] = offer
        self.ranked = None


@dataclass(frozen=True)
class DraftContext:
    """The request that a source guesses for."""

    sampler: Sampler
    coupled: bool  # Whether the rule accepts by the target's own draw, so that its noise helps.
    source: EncoderInput | None = None  # What an encoder-decoder has read.
    end_tokens: Collection[int] = ()

    @property
    def text(self) -> list[int]:
        return self.sampler.text

    def ends_at(self, node: Node) -> bool:
        return node.parent is not None and node.token in self.end_tokens

    @property
    def regime(self) -> str:
        """Guesses fare differently when the target is greedy, and under each way of sampling."""
        return "greedy" if self.sampler.greedy else "coupled" if self.coupled else "independent"

    @property
    def noisy(self) -> bool:
        return self.coupled and not self.sampler.greedy


class ModelFreeDrafter(Protocol):
    """Guesses in microseconds, so it is asked at every node."""

    name: str
    trust: float
    lasting: bool  # Whether it can go on into the next turn of a conversation.

    def candidates(self, context: DraftContext, node: Node) -> dict[int, float]:
        """Next tokens and its confidence in each. Parents are asked before their children."""

    def observe(self, context: DraftContext, nodes: list[Node], logits: Logits) -> None:
        """See the target's logits for the nodes of a pass, root first."""
