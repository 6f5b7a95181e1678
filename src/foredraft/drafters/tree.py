"""One tree from several sources, grown best first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from foredraft._native import top_k
from foredraft.control.controller import Controller
from foredraft.control.odds import Offer
from foredraft.core.draft import ROOT, Budget, Draft, Guess, Logits, Verdict
from foredraft.drafters.model import ModelSource, Team
from foredraft.drafters.source import Node, Scene

# A draft model may read the prompt at once if that takes this share of the target's time for it.
# Otherwise it waits until the gains that it has missed would have paid for the reading.
_CATCH_UP_SHARE = 0.04


@dataclass(frozen=True)
class Consultation:
    """A pass that a draft model could make."""

    source: ModelSource
    doubt: float  # The expected tokens that hang on nodes with no likely guess.
    seconds: float
    profit: float  # In tokens.


@dataclass(frozen=True)
class Selection:
    nodes: list[Node]  # Likeliest first, so the root leads and parents precede children.
    value: float  # Expected tokens, less the price of the rows.
    bar: float  # The chance that a newcomer has to beat.


class TreeDrafter:
    """Asks the free sources at every node, and a draft model while its pass should pay.

    A pass scores all the nodes that the model has not seen, whoever guessed them. So cheap guesses
    speed up a costly drafter, and the costly one weeds them for the target.
    """

    def __init__(self, team: Team, scene: Scene, controller: Controller) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._team, self._members = team, team.members()
        self._scene, self._clock = scene, controller.clock
        sampler = scene.sampler
        self._odds = controller.odds("greedy" if sampler.greedy else f"coupled={scene.coupled}")
        self._nodes: list[Node] = []  # Of the current draft, root first.
        self._turns: Counter[ModelSource] = Counter()  # Passes in this step.
        self._born: float | None = self._clock()

    def propose(self, budget: Budget) -> Draft:
        root = self._begin()
        self._nodes = self._grow(root, self._team.models, budget).nodes
        index = {node: i for i, node in enumerate(self._nodes, start=ROOT)}
        return Draft(
            [
                Guess(
                    node.token, index[node.parent], author(node.parent.offers.values(), node.token)
                )
                for node in self._nodes
                if node.parent
            ]
        )

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None:
        nodes, self._nodes = self._nodes or [Node(self._scene.text[-1])], []
        path = [nodes[node + 1] for node in (ROOT, *verdict.path)]
        came = [*(node.token for node in path[1:]), verdict.next_token]
        for node, token in zip(path, came, strict=True):
            offers = [offer for offer in node.offers.values() if offer.log_odds]
            self._odds.learn(offers, token)
            # The free sources must stay calibrated by themselves, to judge when a model is needed.
            free = [o for o in offers if any(o.drafter == s.name for s in self._members.free)]
            if 0 < len(free) < len(offers):
                self._odds.learn(free, token)
        for source in self._members.free:
            started = self._clock()
            source.learn(self._scene, nodes, logits)
            self.seconds[source.name] += self._clock() - started
        if self._members.models:
            last = verdict.path[-1] + 1 if verdict.path else 0
            favoured = came + top_k(logits[last : last + 1], 2)[0][0].tolist()
            for model in self._members.models:
                model.settle(path, favoured)
        if self._born is not None:
            for model in self._members.models:
                model.savings = _CATCH_UP_SHARE * (self._clock() - self._born)
            self._born = None

    def _begin(self) -> Node:
        self._turns.clear()
        return Node(self._scene.text[-1])

    def _grow(self, root: Node, models: Sequence[ModelSource], budget: Budget) -> Selection:
        selection = self._select(root, budget)
        while choice := self._choose(models, selection, budget):
            source = choice.source
            if source.subdraft.models:
                selection = self._grow(root, source.subdraft.models, budget)
            if not (nodes := _open_nodes(source, selection, budget)):
                break
            before, doubt = selection.value, self._doubt(nodes, selection.bar)
            self._score(source, nodes)
            selection = self._select(root, budget)
            self._credit(source, selection.value - before, doubt)
        return selection

    def _select(self, root: Node, budget: Budget) -> Selection:
        """The likeliest nodes under a root, for as long as each is worth its row."""
        floors, least = budget.floors, min(budget.floors)
        nodes: list[Node] = []
        frontier: list[tuple[float, int, Node, int]] = []  # -chance, order, parent, token
        node, value, order = root, 0.0, 0
        root.chance = 1.0
        while True:
            nodes.append(node)
            if node.depth < budget.depth:
                for chance, token in self._ranked(node):
                    if (chance := chance * node.chance) < least:
                        break
                    heapq.heappush(frontier, (-chance, order := order + 1, node, token))
            taken = len(nodes) - 1
            if not frontier or taken == len(floors) or -frontier[0][0] < floors[taken]:
                return Selection(
                    nodes, value, min(node.chance, floors[min(taken, len(floors) - 1)])
                )
            loss, _, parent, token = heapq.heappop(frontier)
            node = parent.child(token)
            node.chance = -loss
            value += node.chance - floors[taken]

    def _ranked(self, node: Node) -> list[tuple[float, int]]:
        if node.ranked is None:
            for source in self._members.free:
                if source.name not in node.offers:
                    started = self._clock()
                    guesses = source.guess(self._scene, node)
                    node.hear(Offer.of(source.name, source.trust, guesses))
                    self.seconds[source.name] += self._clock() - started
            node.ranked = self._pool(node.offers.values())
        return node.ranked

    def _pool(self, offers: Iterable[Offer]) -> list[tuple[float, int]]:
        chances = self._odds.chances([offer for offer in offers if offer.log_odds])
        return sorted(((chance, token) for token, chance in chances.items()), reverse=True)

    def _doubt(self, nodes: Iterable[Node], bar: float) -> float:
        return sum(
            (node.chance - bar / 2) * (1 - (ranked[0][0] if (ranked := self._ranked(node)) else 0))
            for node in nodes
        )

    def _choose(
        self, models: Sequence[ModelSource], selection: Selection, budget: Budget
    ) -> Consultation | None:
        """The pass that earns most for its time, or one that is due another try."""
        options = self._options(models, selection, budget)
        for option in options:
            source, record = option.source, option.source.record
            catch_up = source.catch_up_seconds()
            if option.profit > 0:
                source.savings += option.profit / budget.rate if catch_up else 0
                if source.savings >= catch_up:
                    source.savings -= catch_up
                    record.credit = 0
                    return option
            elif not self._turns[source] and record.credit >= option.seconds + catch_up:
                record.credit = 0
                return option
        return None

    def _options(
        self, models: Sequence[ModelSource], selection: Selection, budget: Budget
    ) -> list[Consultation]:
        options = []
        for source in models:
            if nodes := _open_nodes(source, selection, budget):
                doubt, seconds = self._doubt(nodes, selection.bar), source.pass_seconds(len(nodes))
                gain = doubt * source.record.gain(self._turns[source]).value
                options.append(Consultation(source, doubt, seconds, gain - budget.rate * seconds))
        # A model that is due a try goes first, while there is still doubt for it to resolve.
        return sorted(
            options,
            key=lambda o: (
                o.source.record.credit < o.seconds or o.profit > 0,
                -o.profit / o.seconds,
            ),
        )

    def _score(self, source: ModelSource, nodes: Sequence[Node]) -> None:
        started = self._clock()
        source.score(nodes)
        self.seconds[source.name] += self._clock() - started

    def _credit(self, source: ModelSource, gain: float, doubt: float) -> None:
        source.record.gain(self._turns[source]).add(gain, doubt)
        self._turns[source] += 1


def _open_nodes(source: ModelSource, selection: Selection, budget: Budget) -> list[Node]:
    """The chosen nodes that a model has yet to score, and whose children could still be chosen."""
    return [
        node
        for node in selection.nodes
        if node.chance >= selection.bar and node.depth < budget.depth and source.can_score(node)
    ]


def author(offers: Iterable[Offer], token: int) -> str:
    """The drafter that was surest of a token."""
    return max((o for o in offers if token in o.log_odds), key=lambda o: o.log_odds[token]).drafter
