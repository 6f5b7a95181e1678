"""The target's answers, and what each drafter would have guessed at every token of them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from foredraft.core.contracts import Cache, Model, chain, shared_prefix
from foredraft.core.draft import Logits
from foredraft.core.scores import on_host
from foredraft.drafters import MODEL_FREE_DRAFTERS
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.vocabulary import DraftVocabulary
from foredraft.engine.detokenizer import Detokenizer
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.subject import Subject

MAX_GAMMA = 10
_BLOCK = 4  # A self-draft reads the target's cache up to a step's start, and its own after it.


@dataclass(frozen=True)
class Track:
    """For each token of an answer, a chain of guesses that starts there."""

    offered: list[int]  # Its length,
    right: list[int]  # and how much of it is accepted.
    reading_seconds: float = 0.0  # For the prompt, which a draft reads after the first token.


class Answer:
    """Plain decoding of one prompt. The drafters that need no model guess along."""

    def __init__(self, subject: Subject, case: Case, drafters: Iterable[str]) -> None:
        self.case, self.reader = case, subject.reader(case)
        self.prompt, self.cache = self.reader.prompt, self.reader.cache
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.drawing_seconds = 0.0
        self._subject = subject
        self._context = DraftContext(subject.sampler(self.prompt), True, self.prompt.source)
        request = subject.request(self.prompt)
        settings, self._end_tokens = request.settings, request.end_tokens
        self.room = settings.max_length - len(self.prompt.tokens)
        before = self.prompt.tokens[-8:] if self.prompt.continued else []
        self._detokenizer = Detokenizer(subject.checkpoint.tokenizer.decode, settings.stop, before)
        self.free = {name: _Free(name) for name in drafters if name in MODEL_FREE_DRAFTERS}
        self.reader.read(self.prompt.tokens)

    @property
    def text(self) -> list[int]:
        return self._context.text

    @property
    def done(self) -> bool:
        ended = bool(self.tokens) and self.tokens[-1] in self._end_tokens
        return ended or self._detokenizer.stopped or len(self.tokens) == self.room

    def extend(self, logits: Logits) -> None:
        """By the token that follows from one row of logits, [1, vocabulary]."""
        started = time.perf_counter()
        self.cache.commit([0])
        token = self._context.sampler.draw(logits[0], ())
        self.texts.append(self._detokenizer.add(token))
        self.drawing_seconds += time.perf_counter() - started
        for drafter in self.free.values():
            drafter.guess(self._context, logits)
        self.tokens.append(token)
        self.text.append(token)

    def groups(self, model: Model, length: int) -> list[int]:
        """What a draft's trimmed head scores after this much of the text."""
        source = self.prompt.source.tokens if self.prompt.source else ()
        return DraftVocabulary(model.vocabulary, [*self.text[:length], *source]).groups

    def model_track(self, name: str) -> tuple[Track, Cache]:
        """And the draft's cache, which holds the text."""
        started = time.perf_counter()
        reader = self._subject.reader(self.case, name)
        reader.read(self.prompt.tokens)
        seconds = time.perf_counter() - started
        start, model = len(self.prompt.tokens), reader.model
        rows = reader.logits(self.tokens, 2 * _BLOCK, lambda n: self.groups(model, start + n))
        return self._track(rows, seconds), reader.cache

    def borrowed_track(self, model: Model) -> Track:
        """Works from the end, cutting the target's cache shorter for each block."""
        rows: list[Logits] = []
        for start in reversed(range(len(self.prompt.tokens) - 1, len(self.text) - 1, _BLOCK)):
            self.cache.truncate(start)
            block = self.text[:-1][start : start + _BLOCK]
            segment = chain(self.cache, block, len(block))
            rows[:0] = map(on_host, model.forward([segment], self.groups(model, start + 1)))
        return self._track(rows, 0.0)

    def _track(self, rows: Iterable[Logits], seconds: float) -> Track:
        """A chain is the answer for as long as it is right, so one reading gives them all."""
        sampler, hits = self._subject.sampler(self.prompt), []
        vocabulary = self.reader.model.vocabulary
        for token, logits in zip(self.tokens, rows, strict=False):
            hits.append(int(sampler.tilted(logits[:vocabulary], ()).argmax()) == token)
            sampler.text.append(token)
        beyond = len(self.tokens) - len(hits)  # Past the draft's context.
        right = [[*hits[at : at + MAX_GAMMA], False].index(False) for at in range(len(self.tokens))]
        return Track([MAX_GAMMA] * len(hits) + [0] * beyond, right, seconds if hits else 0.0)


@dataclass
class _Free:
    name: str
    chains: list[list[int]] = field(default_factory=list)
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self._source = MODEL_FREE_DRAFTERS[self.name]()

    def guess(self, context: DraftContext, logits: Logits) -> None:
        started = time.perf_counter()
        node = root = Node(context.text[-1])
        while node.depth < MAX_GAMMA and (guesses := self._source.candidates(context, node)):
            node = node.child(max(guesses, key=lambda token: (guesses[token], token)))
        self.chains.append(node.branch())
        self._source.observe(context, [root], logits)
        root.dissolve()
        self.seconds += time.perf_counter() - started

    def track(self, tokens: Sequence[int]) -> Track:
        right = [shared_prefix(c, tokens[at : at + len(c)]) for at, c in enumerate(self.chains)]
        return Track([len(each) for each in self.chains], right)


def write(model: Model, answers: Sequence[Answer]) -> None:
    """They share the target's passes."""
    while going := [answer for answer in answers if not answer.done]:
        logits = model.forward([chain(answer.cache, answer.text[-1:], 1) for answer in going])
        for row, answer in enumerate(going):
            answer.extend(logits[row : row + 1])
