"""Has a model answer the built-in prompts, and records what it expected along the way."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files

from foredraft.core.draft import Budget, Draft, Logits, Verdict
from foredraft.core.errors import InputError
from foredraft.core.results import Piece
from foredraft.core.scores import top_k
from foredraft.drafters.samples import ORDER, WIDTH, Sample
from foredraft.engine.scheduler import RequestHandle
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.runner import BatchOptions, Runner

_BATCH = 12  # Answers at once. Their KV caches are all the memory that this takes.
_PREFIX_BYTES = 64_000_000  # Enough to keep a chat template's own system prompt.
_OPTIONS = {
    "max_tokens": 160,
    "temperature": 0.8,
    "top_k": 20,
    "top_p": 1.0,
    "min_p": 0.0,
    "beams": 1,
    "gamma": "auto",
    "verify": "match",
}


@cache
def _prompts() -> list[str]:
    return files(__package__).joinpath("prompts.txt").read_text("utf-8").splitlines()


class _Recorder:
    """A drafter that proposes nothing."""

    def __init__(self, rows: list[Sample], text: list[int]) -> None:
        self._rows, self._text = rows, text

    def propose(self, budget: Budget) -> Draft:
        return Draft()

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None:
        context = [*self._text[: -ORDER - 1 : -1], *[-1] * ORDER][:ORDER]
        [tokens], [probabilities] = top_k(logits, WIDTH)
        self._rows.append((context, tokens, probabilities))


class Answers:
    def __init__(self, runner: Runner, first: int) -> None:
        """It starts at the prompt numbered `first`, and shares only the weights with `runner`."""
        self.rows: list[Sample] = []
        self.prompts = first  # The number of the next.
        self._runner = runner.twin(BatchOptions(_BATCH, prefix_bytes=_PREFIX_BYTES))
        self._handles: list[RequestHandle] = []
        self._error: Exception | None = None

    def step(self) -> bool:
        """One pass of the model. False if no prompt fits its context or its chat template."""
        self._handles = [handle for handle in self._handles if not handle.ended]
        for _ in _prompts():
            if len(self._handles) == _BATCH:
                break
            with suppress(InputError):
                self._handles.append(self._submit(self.prompts))
            self.prompts += 1
        with self._runner.scheduler.between_steps():
            self._runner.scheduler.step()
        if self._error:
            raise self._error
        return bool(self._handles)

    def close(self) -> None:
        for handle in self._handles:
            handle.cancel()
        self._runner.reset()

    def _submit(self, number: int) -> RequestHandle:
        runner = self._runner
        options = {"draft": partial(_Recorder, self.rows), "seed": number, **_OPTIONS}
        return runner.submit(runner.request(self._prompt(number), checked(options)), self._listen)

    def _prompt(self, number: int) -> TokenizedPrompt:
        """A model that can answer with or without thinking does each for half of the prompts."""
        rounds, index = divmod(number, len(_prompts()))
        text, tokenizer = _prompts()[index], self._runner.checkpoint.tokenizer
        prompt = self._runner.prompts.prompt(text, raw=False)
        if not tokenizer.has_chat_template:
            return prompt
        thinking = (rounds + index) % 2 == 1
        text = tokenizer.render([{"role": "user", "content": text}], enable_thinking=thinking)
        tokens = tokenizer.encode(text, len(text), add_special_tokens=False)
        return replace(prompt, tokens=tokens or prompt.tokens)

    def _listen(self, event: list[Piece] | Exception) -> None:
        if isinstance(event, Exception):
            self._error = event
