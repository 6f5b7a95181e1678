"""Models, drafters, clocks and dice whose behaviour a test can state exactly."""

import zlib
from collections import defaultdict

import numpy as np

from foredraft.control.policy import DraftPolicy
from foredraft.core.draft import ROOT, Draft, Guess
from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters.chain import ChainDrafter
from foredraft.drafters.context import DraftContext
from foredraft.drafters.model import DrafterSet, DraftModel
from foredraft.drafters.ruled import RuleDrafter
from foredraft.drafters.tree import TreeDrafter
from foredraft.engine.answer import Answer
from foredraft.engine.detokenizer import Detokenizer
from foredraft.engine.loop import Engine
from foredraft.engine.sequence import TokenSequence
from foredraft.engine.stats import StatsCounter
from foredraft.verifiers import RULES

GREEDY = Sampling()
MATCH = RULES["match"]()


class Clock:
    """It moves only when a fake model runs."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def roofline(seconds, knee):
    """The cost of a pass whose first `knee` tokens hide behind one read of the weights."""
    return lambda tokens: seconds * (max(1, tokens / knee) + 0.005 * (tokens - 1))


class FakeCache:
    def __init__(self):
        self.tokens = []
        self.nodes = []  # (token, parent)

    @property
    def length(self):
        return len(self.tokens)

    @property
    def pending(self):
        return len(self.nodes)

    def commit(self, path, keep=()):
        path = list(path)
        assert [self.nodes[node][1] for node in path] == [-1, *path][:-1], "not a branch"
        self.tokens += [self.nodes[node][0] for node in path]
        index = {node: i for i, node in enumerate([[-1, *path][-1], *keep], start=-1)}
        self.nodes = [(self.nodes[node][0], index[self.nodes[node][1]]) for node in keep]

    def truncate(self, length):
        self.nodes = []
        del self.tokens[length:]

    def text_at(self, node):
        branch = []
        while node != -1:
            token, node = self.nodes[node]
            branch.append(token)
        return self.tokens + branch[::-1]


class FakeModel:
    """Its logits are a function of what its cache holds, so a wrong cache gives wrong tokens."""

    shape = "tree"

    def __init__(self, logits, context=10_000, clock=None, cost=None):
        self.logits, self.context, self.clock = logits, context, clock or Clock()
        self.cost = cost or roofline(0.1, 8)
        self.vocabulary = len(logits([0]))
        self.weight_bytes = int(self.cost(1) * 2e10)
        self.passes = []  # The tokens of each.

    def open(self, source=None):
        return FakeCache()

    def forward(self, segments, groups=()):
        rows = []
        for segment in segments:
            cache = segment.cache
            assert all(0 <= token < self.vocabulary for token in segment.tokens)
            cache.nodes += zip(segment.tokens, segment.parents, strict=True)
            for node in range(cache.pending - segment.outputs, cache.pending):
                text = cache.text_at(node)
                assert len(text) <= self.context
                rows.append(self.logits(text))
        self.passes.append(sum(len(segment.tokens) for segment in segments))
        self.clock.now += self.cost(self.passes[-1])
        return np.array(rows, np.float32).reshape(-1, self.vocabulary)


def hashed(vocabulary, seed=0, spread=2.0):
    """Random logits that hang on every token of the text."""
    known = {}

    def logits(text):
        if (key := zlib.crc32(np.array(text).tobytes())) not in known:
            row = np.random.default_rng([seed, key]).normal(0, spread, vocabulary)
            known[key] = row.astype(np.float32)
        return known[key]

    return logits


def reciting(script, vocabulary=257):
    """Logits that are sure of the script's token at each position, and of 0 past its end."""
    table = 20 * np.eye(vocabulary, dtype=np.float32)
    return lambda text: table[script[len(text)] if len(text) < len(script) else 0]


def plain(logits, prompt, count, sampling=GREEDY):
    """Decoding without engine or cache."""
    text = list(prompt)
    for _ in range(count):
        row = logits(text)
        text.append(Sampler(sampling, text, len(row)).draw(row, []))
    return text[len(prompt) :]


def chain_of(tokens, drafter="script"):
    return Draft([Guess(token, ROOT + i, drafter) for i, token in enumerate(tokens)])


class Scripted:
    """A drafter that proposes `script(text)`, whatever the budget."""

    readers = ()

    def __init__(self, script, text):
        self.seconds, self._script, self._text = {}, script, text

    def prepare(self):
        return True

    def propose(self, budget):
        yield from ()
        return self._script(self._text)

    def observe(self, draft, verdict, logits):
        assert len(logits) == len(draft.guesses) + 1


def scripted(script):
    return lambda context, policy: Scripted(script, context.text)


def knowing(text, gamma, right=None, vocabulary=257):
    """Chains of `gamma` tokens of the text, of which only the one at index `right` is wrong."""

    def script(so_far):
        tokens = [*text[len(so_far) :], *[0] * gamma][:gamma]
        return chain_of((token + (i == right)) % vocabulary for i, token in enumerate(tokens))

    return scripted(script)


def drafting(*levels, gamma="auto", vocabulary=None, length_rule=None):
    """The real drafter. A level lists model-free drafters, and (name, model) pairs."""

    def make(context, policy):
        drafters = DrafterSet()
        for level in reversed(levels):
            models = [
                DraftModel(
                    name=name,
                    model=model,
                    cache=model.open(),
                    estimates=policy.estimates(name, model.cost(1) / 0.1),
                    context=context,
                    policy=policy,
                    vocabulary=vocabulary or model.vocabulary,
                    subdraft=drafters,
                )
                for name, model in (each for each in level if isinstance(each, tuple))
            ]
            drafters = DrafterSet([make() for make in level if callable(make)], models)
        if length_rule:
            return RuleDrafter(drafters, context, policy, length_rule())
        if gamma == "auto" and context.coupled:
            return TreeDrafter(drafters, context, policy)
        return ChainDrafter(drafters, context, policy, None if gamma == "auto" else gamma)

    return make


def decode_bytes(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def engine_for(model):
    return Engine(model, DraftPolicy(clock=model.clock))


def start(
    engine,
    prompt,
    count,
    drafter=None,
    *,
    sampling=GREEDY,
    rule=MATCH,
    stops=(),
    ends=(),
    decode=decode_bytes,
):
    model, policy = engine.model, engine.policy
    sampler = Sampler(sampling, list(prompt), model.vocabulary)
    counter = StatsCounter(len(prompt), 0, policy.clock())
    max_length = min(len(prompt) + count, model.context)
    return TokenSequence(
        sampler,
        model.open(),
        drafter and drafter(DraftContext(sampler, rule.coupled), policy),
        rule,
        Answer(sampler.text, Detokenizer(decode, stops), counter, ends, max_length),
    )


def finish(engine, request):
    while request.answer.result is None:
        engine.step([request])
    return request.answer.result


def generate(model, *arguments, **options):
    engine = engine_for(model)
    return finish(engine, start(engine, *arguments, **options))


class _ReplayedDice:
    """Takes the given turns and then always the first, noting the turns not taken."""

    def __init__(self, turns, untried):
        self.probability = 1.0
        self._turns, self._taken, self._untried = turns, [], untried

    def chance(self, probability):
        return bool(self.pick(np.array([1 - probability, probability])))

    def pick(self, weights):
        assert weights.min() >= 0
        if len(self._taken) < len(self._turns):
            turn = self._turns[len(self._taken)]
        else:
            turn, *others = np.flatnonzero(weights).tolist()
            self._untried += [[*self._taken, other] for other in others]
        self._taken.append(turn)
        self.probability *= weights[turn] / weights.sum()
        return turn


def exact_distribution(experiment):
    """The probability of each outcome of `experiment(dice)`, over every way the dice can fall."""
    outcomes, untried = defaultdict(float), [[]]
    while untried:
        dice = _ReplayedDice(untried.pop(), untried)
        outcome = experiment(dice)
        outcomes[outcome] += dice.probability
    return dict(outcomes)
