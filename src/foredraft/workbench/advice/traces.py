"""The target's answers, and what each drafter would have drafted at every position in them."""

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
from foredraft.workbench.configuration import Configuration
from foredraft.workbench.prompt_files import Case

MAX_GAMMA = 10
_BLOCK = 4  # A self-draft uses the target's KV cache up to a step's start, then its own.


@dataclass(frozen=True)
class DraftTrace:
    """For each token of an answer, the chain of draft tokens that starts there."""

    drafted: list[int]  # Its length,
    accepted: list[int]  # and how much of it is accepted.
    prefill_seconds: float = 0.0  # The draft model's, which comes after the first token.


class TargetAnswer:
    """Plain decoding of one prompt. The model-free drafters are traced as it goes."""

    def __init__(self, config: Configuration, case: Case, drafters: Iterable[str]) -> None:
        self.case, self.forcing = case, config.teacher_forcing(case)
        self.prompt, self.cache = self.forcing.prompt, self.forcing.cache
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.sampling_seconds = 0.0
        self._config = config
        self._context = DraftContext(config.sampler(self.prompt), True, self.prompt.source)
        request = config.request(self.prompt)
        settings, self._end_tokens = request.settings, request.end_tokens
        self.max_tokens = settings.max_length - len(self.prompt.tokens)
        before = self.prompt.tokens[-8:] if self.prompt.continued else []
        self._detokenizer = Detokenizer(config.checkpoint.tokenizer.decode, settings.stop, before)
        self.model_free = {
            name: _ModelFreeTracer(name) for name in drafters if name in MODEL_FREE_DRAFTERS
        }
        self.forcing.prefill(self.prompt.tokens)

    @property
    def text(self) -> list[int]:
        return self._context.text

    @property
    def done(self) -> bool:
        ended = bool(self.tokens) and self.tokens[-1] in self._end_tokens
        return ended or self._detokenizer.stopped or len(self.tokens) == self.max_tokens

    def extend(self, logits: Logits) -> None:
        """By the token that follows from one row of logits, [1, vocabulary]."""
        started = time.perf_counter()
        self.cache.commit([0])
        token = self._context.sampler.draw(logits[0], ())
        self.texts.append(self._detokenizer.add(token))
        self.sampling_seconds += time.perf_counter() - started
        for drafter in self.model_free.values():
            drafter.draft(self._context, logits)
        self.tokens.append(token)
        self.text.append(token)

    def groups(self, model: Model, length: int) -> list[int]:
        """The draft vocabulary after this much of the text."""
        source = self.prompt.source.tokens if self.prompt.source else ()
        return DraftVocabulary(model, [*self.text[:length], *source]).groups

    def model_trace(self, name: str) -> tuple[DraftTrace, Cache]:
        """And the draft model's KV cache, which holds the text."""
        started = time.perf_counter()
        forcing = self._config.teacher_forcing(self.case, name)
        forcing.prefill(self.prompt.tokens)
        seconds = time.perf_counter() - started
        start, model = len(self.prompt.tokens), forcing.model
        rows = forcing.logits(self.tokens, 2 * _BLOCK, lambda n: self.groups(model, start + n))
        return self._trace(rows, seconds), forcing.cache

    def self_draft_trace(self, model: Model) -> DraftTrace:
        """Works from the end, truncating the target's KV cache for each block."""
        rows: list[Logits] = []
        for start in reversed(range(len(self.prompt.tokens) - 1, len(self.text) - 1, _BLOCK)):
            self.cache.truncate(start)
            block = self.text[:-1][start : start + _BLOCK]
            segment = chain(self.cache, block, len(block))
            rows[:0] = map(on_host, model.forward([segment], self.groups(model, start + 1)))
        return self._trace(rows, 0.0)

    def _trace(self, rows: Iterable[Logits], seconds: float) -> DraftTrace:
        """An accepted chain equals the answer, so one teacher-forced run gives every chain."""
        sampler, matches = self._config.sampler(self.prompt), []
        vocabulary = self.forcing.model.vocabulary
        for token, logits in zip(self.tokens, rows, strict=False):
            matches.append(int(sampler.tilted(logits[:vocabulary], ()).argmax()) == token)
            sampler.text.append(token)
        beyond = len(self.tokens) - len(matches)  # Past the draft's context.
        accepted = [
            [*matches[at : at + MAX_GAMMA], False].index(False) for at in range(len(self.tokens))
        ]
        return DraftTrace(
            [MAX_GAMMA] * len(matches) + [0] * beyond, accepted, seconds if matches else 0.0
        )


@dataclass
class _ModelFreeTracer:
    name: str
    chains: list[list[int]] = field(default_factory=list)
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self._drafter = MODEL_FREE_DRAFTERS[self.name]()

    def draft(self, context: DraftContext, logits: Logits) -> None:
        started = time.perf_counter()
        node = root = Node(context.text[-1])
        while node.depth < MAX_GAMMA and (candidates := self._drafter.candidates(context, node)):
            node = node.child(max(candidates, key=lambda token: (candidates[token], token)))
        self.chains.append(node.branch())
        self._drafter.observe(context, [root], logits)
        root.dissolve()
        self.seconds += time.perf_counter() - started

    def trace(self, tokens: Sequence[int]) -> DraftTrace:
        accepted = [shared_prefix(c, tokens[at : at + len(c)]) for at, c in enumerate(self.chains)]
        return DraftTrace([len(each) for each in self.chains], accepted)


def decode_batch(model: Model, answers: Sequence[TargetAnswer]) -> None:
    """Plain decoding of all of them, in shared passes."""
    while running := [answer for answer in answers if not answer.done]:
        logits = model.forward([chain(answer.cache, answer.text[-1:], 1) for answer in running])
        for row, answer in enumerate(running):
            answer.extend(logits[row : row + 1])
