"""The target, on Foredraft's own runtime: it writes answers, and scores the draft's."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foredraft.api.llm import LLM, runner_of
from foredraft.core.contracts import PREFILL_CHUNK, chain
from foredraft.core.draft import Logits
from foredraft.core.errors import InputError
from foredraft.core.scores import top_k
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.training.lesson import KEPT, Lesson, Terms
from foredraft.training.recipe import Recipe
from foredraft.training.store import Prompt

# A greedy target is met only by its likeliest token, but the runners-up still teach something.
_GREEDY_TEMPERATURE = 0.5

log = logging.getLogger("foredraft")


class Teacher:
    def __init__(self, llm: LLM, recipe: Recipe) -> None:
        self._runner, self._raw = runner_of(llm), recipe.raw
        self._model = self._runner.target
        self._options = checked({**recipe.options, "draft": "none"})
        checkpoint = self._runner.checkpoint
        written = checkpoint.generation_config
        default = written.get("temperature", 1.0) if written.get("do_sample") else 0.0
        self.temperature: float = self._options.get("temperature", default)

    def encode(self, prompt: Prompt) -> TokenizedPrompt:
        encoder = self._runner.prompts
        if isinstance(prompt, str):
            return encoder.prompt(prompt, self._raw)
        return encoder.conversation(prompt)

    def takes(self, prompt: Prompt, place: str) -> bool:
        try:
            self.encode(prompt)
        except InputError as error:
            log.warning("Skipping %s: %s", place, error)
            return False
        return True

    def terms(self, prompt: TokenizedPrompt, turn: int) -> Terms:
        most = min(self._options["max_tokens"], self._model.context - len(prompt.tokens))
        ends = self._runner.generation_config.end_tokens(prompt)
        return Terms(most, ends, self._model.vocabulary, self.temperature, self._seed(turn))

    def answer(self, prompts: Sequence[TokenizedPrompt], turn: int) -> list[Lesson]:
        """The distributions are noted as the tokens are drawn, which saves a second pass."""
        notes = [_Notes(self._temperature) for _ in prompts]
        watched = [
            replace(prompt, constraints=[*prompt.constraints, own.take])
            for prompt, own in zip(prompts, notes, strict=True)
        ]
        results = self._runner.generate(watched, {**self._options, "seed": self._seed(turn)})
        return [
            own.lesson(prompt.tokens, result.token_ids)
            for prompt, own, result in zip(prompts, notes, results, strict=True)
        ]

    def score(self, prompt: TokenizedPrompt, answer: list[int]) -> Lesson:
        notes, text = _Notes(self._temperature), [*prompt.tokens, *answer[:-1]]
        cache = self._model.open(prompt.source)
        for first in range(0, len(text), PREFILL_CHUNK):
            end = min(first + PREFILL_CHUNK, len(text))
            due = range(max(first + 1, len(prompt.tokens)), end + 1)  # The lengths to score after.
            logits = self._model.forward([chain(cache, text[first:end], len(due))])
            cache.commit(range(end - first))
            for row, length in enumerate(due):
                notes.take(logits[row], text[:length])
        return notes.lesson(prompt.tokens, answer)

    def _seed(self, turn: int) -> int:
        return int(self._options["seed"] + turn) % 2**64

    @property
    def _temperature(self) -> float:
        return self.temperature or _GREEDY_TEMPERATURE


class _Notes:
    """The target's likeliest tokens, by the text that they would follow."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._after: dict[int, tuple[list[int], list[float]]] = {}

    def take(self, scores: Logits, text: list[int]) -> None:
        """A constraint that changes nothing."""
        [tokens], [probabilities] = top_k(scores[None] / self._temperature, KEPT)
        self._after[hash(tuple(text))] = tokens, probabilities

    def lesson(self, prompt: list[int], answer: list[int]) -> Lesson:
        rows = [self._after[hash((*prompt, *answer[:length]))] for length in range(len(answer))]
        tokens, probabilities = zip(*rows, strict=True)
        return Lesson(
            np.array(answer, np.int32),
            np.array(tokens, np.int32),
            np.array(probabilities, np.float32),
        )
