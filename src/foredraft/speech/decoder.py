"""Asks a Whisper what one window of audio says."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from foredraft.core.contracts import EncoderInput
from foredraft.core.draft import Logits
from foredraft.core.results import Result
from foredraft.core.scores import log_softmax
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.runner import Runner
from foredraft.speech.loudness import Loudness
from foredraft.speech.recording import Samples
from foredraft.speech.timestamps import Phrase
from foredraft.speech.whisper_tokens import WhisperTokens
from foredraft.speech.window_stats import WindowStats

# A window has no speech if the model finds that likely and is unsure of the words that it wrote,
# or if it finds that possible and the sound is steady. whisper-tiny gives hiss as little as 0.4.
_LIKELY, _POSSIBLE = 0.6, 0.1
_UNSURE = -1.0  # A mean log-probability.
_TOKENS_JUDGED = 24


@dataclass(frozen=True)
class WindowText:
    phrases: list[Phrase]
    result: Result
    ended: bool  # With the end token, and not at a limit or a stop string.


class WhisperDecoder:
    def __init__(self, runner: Runner, language: str | None, translate: bool) -> None:
        checkpoint = runner.checkpoint
        self._runner, self._translate = runner, translate
        self._dialect = WhisperTokens(
            checkpoint.name,
            checkpoint.generation_config,
            checkpoint.tokenizer.vocabulary,
            checkpoint.start_tokens[0],
        )
        self.language = self._dialect.settle(language, translate)
        self.stats = WindowStats()
        self.exact = True

    def hear(
        self,
        samples: Samples,
        loudness: Loudness,
        options: Mapping[str, Any],
        timed: bool,
        lead: Sequence[int] = (),
    ) -> WindowText | None:
        """None if nobody speaks. `lead` is the first words, and is part of the first phrase."""
        dialect, timestamps, source = (
            self._dialect,
            self._dialect.timestamps,
            EncoderInput((), samples),
        )
        opening = self._scores([dialect.start], source)
        doubt = 0.0
        if dialect.no_speech is not None and not lead:
            doubt = math.exp(log_softmax(opening)[dialect.no_speech])
        if doubt > _POSSIBLE and loudness.steady:
            return None

        language = self.language or dialect.likeliest_language(opening)
        prompt = dialect.prompt(language, self._translate, timed)
        begun = [timestamps.zero, *lead] if lead else []
        rules = (timestamps.rule(len(prompt)),) if timed else ()
        encoded = TokenizedPrompt(
            [*prompt, *begun], source=source, constraints=rules, likely_tokens=timestamps.tokens
        )
        pieces = list(self._runner.stream(self._runner.request(encoded, options)))
        result = pieces[-1].result
        assert result is not None
        self.stats.add(result.stats, pieces)
        self.exact &= result.exact
        if doubt > _LIKELY and self._confidence(prompt, result.token_ids, source) < _UNSURE:
            return None

        self.language = language
        ended = result.token_ids[-1] == timestamps.end_token
        tokens = [*begun, *result.token_ids[: -1 if ended else None]]
        if timed:
            return WindowText(timestamps.phrases(tokens), result, ended)
        return WindowText([timestamps.phrase(0, None, tokens)], result, ended)

    def _confidence(self, prompt: list[int], tokens: list[int], source: EncoderInput) -> float:
        """The mean log-probability of the first words."""
        chances = [
            float(log_softmax(self._scores([*prompt, *tokens[:at]], source))[token])
            for at, token in enumerate(tokens[:_TOKENS_JUDGED])
            if token < self._dialect.timestamps.end_token
        ]
        return fmean(chances) if chances else -math.inf

    def _scores(self, tokens: list[int], source: EncoderInput) -> Logits:
        started = time.perf_counter()
        scores = self._runner.logits_after(TokenizedPrompt(tokens, source=source))
        self.stats.encoder_seconds += time.perf_counter() - started
        return scores
