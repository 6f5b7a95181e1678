"""One tree from several sources, grown best first."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event

from foredraft.control.calibration import Candidates
from foredraft.control.policy import DraftPolicy
from foredraft.core.draft import ROOT, Budget, Draft, Guess, Logits, Verdict
from foredraft.core.scores import top_k
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.lookup import PredictionLookup
from foredraft.drafters.model import DrafterSet, DraftModel

# A draft model may read the prompt at once if that takes this share of the target's time for it.
# Otherwise it waits until the gains it has missed, and twice as many to come, would pay for it.
_CATCH_UP_SHARE, _FORESIGHT = 0.04, 3
_LEAST_SKILL = 0.2  # Under this it has to pass an audition first.
_PREDICTED = 8  # Tokens of a prediction that the text is following are tried at any price.


@dataclass(frozen=True)
class Selection:
    nodes: list[Node]  # Likeliest first, so the root leads and parents precede children.
    bar: float  # The chance that a newcomer has to beat.


@dataclass(frozen=True)
class Consultation:
    """A pass that a draft model could make."""

    model: DraftModel
    nodes: list[Node]
    seconds: float
    profit: float  # Expected tokens, less those that the time would have made otherwise.


class TreeDrafter:
    """Asks the free sources at every node, and a draft model while its pass should pay.

    A pass scores all the nodes that the model has not seen, whoever guessed them. So cheap guesses
    speed up a costly drafter, and the costly one weeds them for the target: a hierarchy of any
    depth is one tree, on which the cheapest model works first.
    """

    def __init__(self, drafters: DrafterSet, context: DraftContext, policy: DraftPolicy) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._drafters, self._members = drafters, drafters.members()
        self._context, self._clock, self._cost = context, policy.clock, policy.cost
        self._odds = policy.odds(context.regime)
        self._nodes: list[Node] = []  # Of the current draft, root first.
        self._recent = 0.0  # The longest accepted branch of late.
        self._prediction = next((s for s in drafters.free if isinstance(s, PredictionLookup)), None)
        self._born: float | None = self._clock()
        policy.expect_new_text()

    def prepare(self) -> bool:
        """Does a slice of a draft model's long prefill. True if it is ready to propose."""
        for model in self._members.models:
            if model.prefilling:
                with self._timing(model.name):
                    if not model.advance_prefill():
                        return False
        return True

    def propose(self, budget: Budget) -> Draft:
        # However sure the drafters are, they must earn their way to long branches.
        budget = replace(budget, depth=min(budget.depth, int(2 + 3 * self._recent)))
        for model in self._members.models:
            budget = budget.priced_at(model.record.chain_rate(model.skill.value))
        self._nodes = self._grow(node := self._root(), self._members.models, budget).nodes
        while node.depth < budget.depth and (token := self._predicted(node)) is not None:
            if (node := node.child(token)) not in self._nodes:
                self._nodes.append(node)
        index = {node: i for i, node in enumerate(self._nodes, start=ROOT)}
        return Draft(
            [
                Guess(node.token, index[parent], author(parent.offers.values(), node.token))
                for node in self._nodes
                if (parent := node.parent)
            ]
        )

    def work_ahead(self, done: Event) -> None:
        """While the target verifies, the first draft model goes on from the likeliest branch."""
        if (
            self._nodes
            and self._drafters.models
            and not self._drafters.models[0].catch_up_seconds()
        ):
            leaf = self._nodes[0]
            for node in self._nodes:
                if node.parent is leaf:
                    leaf = node
            self._drafters.models[0].work_ahead(leaf, done)

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None:
        nodes, self._nodes = self._nodes or [Node(self._context.text[-1])], []
        path = [nodes[node + 1] for node in (ROOT, *verdict.path)]
        came = [*(node.token for node in path[1:]), verdict.next_token]
        self._recent = max(len(verdict.path), 0.8 * self._recent)
        for node, token in zip(path, came, strict=True):
            self._learn(node, token)
        for source in self._members.free:
            with self._timing(source.name):
                source.observe(self._context, nodes, logits)
        if self._members.models:
            last = verdict.path[-1] + 1 if verdict.path else 0
            favoured = came + top_k(logits[last : last + 1], 2)[0][0]
            for model in self._members.models:
                model.settle(path, verdict.next_token, favoured)
                if self._born is not None:
                    model.savings = _CATCH_UP_SHARE * self._prompt_seconds(self._born)
        self._born = None
        nodes[0].dissolve()

    def _prompt_seconds(self, born: float) -> float:
        """The target's time for the prompt, without that for other requests meanwhile."""
        elapsed = self._clock() - born
        if self._context.source or not self._cost.passes:
            return elapsed
        return min(elapsed, 1.5 * self._cost.seconds(len(self._context.text)))

    def _root(self) -> Node:
        while not self.prepare():  # For a caller that has the engine to itself.
            pass
        root = Node(self._context.text[-1])
        for model in self._members.models:
            model.resume(root)
        return root

    def _predicted(self, node: Node) -> int | None:
        if self._prediction is None or node.depth >= _PREDICTED or self._context.ends_at(node):
            return None
        self._ranked(node)
        return self._prediction.expects(node)

    def _learn(self, node: Node, token: int) -> None:
        offers = [offer for offer in node.offers.values() if offer.log_odds]
        if models := [model for model in self._members.models if model.name in node.offers]:
            free = [offer for offer in offers if all(offer.drafter != m.name for m in models)]
            if not (ranked := self._pool(free)) or ranked[0][1] != token:
                for model in models:
                    model.skill.add(self._pick(model, node) == token, 1)
            if len(free) < len(offers):
                # They must stay calibrated by themselves, to judge when a model is needed.
                self._odds.learn(free, token)
        self._odds.learn(offers, token)

    def _pick(self, model: DraftModel, node: Node) -> int | None:
        """The one token that a model staked on."""
        return node.offers[model.name].best

    def _grow(self, root: Node, models: Sequence[DraftModel], budget: Budget) -> Selection:
        selection = self._select(root, budget)
        while choice := self._choose(self._options(models, selection, budget), budget):
            with self._timing(choice.model.name):
                choice.model.score(choice.nodes)
            selection = self._select(root, budget)
        return selection

    def _select(self, root: Node, budget: Budget) -> Selection:
        """The likeliest nodes under a root, for as long as each is worth its row."""
        floors, least = budget.floors, min(budget.floors)
        nodes: list[Node] = []
        frontier: list[tuple[float, int, Node, int]] = []  # -chance, order, parent, token
        node, order = root, 0
        root.chance = 1.0
        while True:
            nodes.append(node)
            if node.depth < budget.depth and not self._context.ends_at(node):
                for chance, token in self._ranked(node):
                    if (chance := chance * node.chance) < least:
                        break
                    heapq.heappush(frontier, (-chance, order := order + 1, node, token))
            taken = len(nodes) - 1
            if taken == len(floors):
                return Selection(nodes, node.chance)
            if not frontier or -frontier[0][0] < floors[taken]:
                return Selection(nodes, min(node.chance, floors[taken]))
            loss, _, parent, token = heapq.heappop(frontier)
            node = parent.child(token)
            node.chance = -loss

    def _ranked(self, node: Node) -> list[tuple[float, int]]:
        if node.ranked is None:
            for source in self._members.free:
                if source.name not in node.offers:
                    with self._timing(source.name):
                        guesses = source.candidates(self._context, node)
                        node.hear(Candidates.of(source.name, source.trust, guesses))
            node.ranked = self._pool(node.offers.values())
        return node.ranked

    def _pool(self, offers: Iterable[Candidates]) -> list[tuple[float, int]]:
        chances = self._odds.chances([offer for offer in offers if offer.log_odds])
        return sorted(((chance, token) for token, chance in chances.items()), reverse=True)

    def _options(
        self, models: Sequence[DraftModel], selection: Selection, budget: Budget
    ) -> list[Consultation]:
        """Those that earn most for their time come first."""
        options = []
        for model in models:
            if model.prefilling:
                continue
            if nodes := [
                n for n in selection.nodes if n.depth < budget.depth and model.can_score(n)
            ]:
                gain = sum(self._lift(model, node, selection.bar) for node in nodes)
                if model.skill.value < _LEAST_SKILL and model.catch_up_seconds():
                    gain = 0
                seconds = model.pass_seconds(len(nodes))
                options.append(Consultation(model, nodes, seconds, gain - budget.rate * seconds))
        return sorted(options, key=lambda option: -option.profit / option.seconds)

    def _lift(self, model: DraftModel, node: Node, bar: float) -> float:
        """The tokens that a model's opinion on a node should add, less the rows that they take."""
        if (skill := model.skill.value) == 0 or node.chance <= bar:
            return 0.0
        heard = [other.skill.value for other in self._members.models if other.name in node.offers]
        known = max(heard, default=0)
        rescue = max(skill - known, 0) / max(1 - known, 0.01)
        doubt = 1 - ranked[0][0] if (ranked := self._ranked(node)) else 1
        # The confidence of its first guess varies around its skill, and counts only above the bar.
        # Its other guesses count where the bar is low, and free guesses may follow any of them.
        room = 1 - bar / node.chance
        worth: float = room ** (1 / skill) + (1 - skill) * room**8
        return node.chance * doubt * rescue * worth * (1.2 if self._members.free else 1)

    def _choose(self, options: list[Consultation], budget: Budget) -> Consultation | None:
        """A model that is due another try, or else the best that pays."""
        for option in options:
            model = option.model
            if not model.catch_up_seconds():
                if model.record.credit >= option.seconds and option.nodes[0].parent is None:
                    model.record.credit = 0
                    return option
            elif option.profit <= 0 and model.record.credit >= model.audition_seconds():
                model.record.credit = 0
                with self._timing(model.name):
                    model.audition()
        for option in options:
            if option.profit > 0:
                model, catch_up = option.model, option.model.catch_up_seconds()
                if catch_up:  # Waiting forgoes the profit, and adds a token to the reading.
                    model.savings += _FORESIGHT * option.profit / budget.rate
                    model.savings += (
                        catch_up / max(model.lag(), 1) if self._context.source is None else 0
                    )
                    if self._context.source and self._context.source.samples is not None:
                        # Speech gives the free drafters nothing to copy, and its text grows with
                        # the encoder's work. So waiting would teach nothing.
                        model.savings = catch_up
                if model.savings >= catch_up:
                    model.savings -= catch_up
                    model.record.credit = 0
                    model.schedule_prefill()
                    if not model.prefilling:
                        return option
        return None

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        started = self._clock()
        yield
        self.seconds[name] += self._clock() - started


def author(offers: Iterable[Candidates], token: int) -> str:
    """The drafter that was surest of a token."""
    return max((o for o in offers if token in o.log_odds), key=lambda o: o.log_odds[token]).drafter
