"""The control tokens of a Whisper checkpoint, and the languages that it supports."""

from collections.abc import Mapping
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from foredraft.core.draft import Logits
from foredraft.core.errors import InputError, ModelError, shown
from foredraft.speech.timestamps import Timestamps

_ENGLISH_ONLY_END = 50_256  # Those models keep the tokenizer of GPT-2.


def language_code(language: object) -> str:
    """From a code or an English name."""
    name = language.strip().lower() if isinstance(language, str) else ""
    code = str(TO_LANGUAGE_CODE.get(name, name))
    if code not in LANGUAGES:
        raise InputError(
            f"Whisper has no language {shown(language)}. Omit it to have it detected, or "
            f"give an English name or one of: {', '.join(sorted(LANGUAGES))}."
        )
    return code


class WhisperTokens:
    """Older checkpoints list no languages or tasks, so the tokenizer's names fill the gaps."""

    def __init__(
        self,
        model: str,
        generation_config: Mapping[str, Any],
        vocabulary: Mapping[str, int],
        start: int,
    ) -> None:
        self._model, self.start = model, start
        no_timestamps = generation_config.get(
            "no_timestamps_token_id", vocabulary.get("<|notimestamps|>")
        )
        end = vocabulary.get("<|endoftext|>", generation_config.get("eos_token_id"))
        if not isinstance(no_timestamps, int) or not isinstance(end, int):
            raise ModelError(
                f"{model} lacks Whisper's <|notimestamps|> or <|endoftext|> token. Put the "
                "tokenizer and generation_config.json of the Whisper that it was made from "
                "beside its weights."
            )
        self.timestamps = Timestamps(
            end, no_timestamps, generation_config.get("max_initial_timestamp_index")
        )
        self.no_speech = vocabulary.get("<|nospeech|>", vocabulary.get("<|nocaptions|>"))

        # English-only tokenizers hold the language tokens too, but their models never saw them.
        multilingual = generation_config.get("is_multilingual", end != _ENGLISH_ONLY_END)
        names = (generation_config.get("lang_to_id") or vocabulary) if multilingual else {}
        self._languages = {
            code: names[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in names
        }
        self._tasks = generation_config.get("task_to_id") or {
            task: vocabulary.get(f"<|{task}|>") for task in ("transcribe", "translate")
        }
        # A model tuned for one language or task may name it, in either of two ways.
        forced = {token for _, token in generation_config.get("forced_decoder_ids") or ()}
        self._default_language = next(
            (code for code, id in self._languages.items() if id in forced), None
        )
        if isinstance(named := generation_config.get("language"), str):
            self._default_language = language_code(named.strip("<|>"))
        self._translates_by_default = generation_config.get("task") == "translate"

    def resolve_language(self, language: str | None, translate: bool) -> str | None:
        """The language to use, or None to detect it."""
        if not self._languages:
            if translate or language not in (None, "en"):
                raise InputError(
                    f"{self._model} is English-only. Remove language and translate, or "
                    "pick a multilingual model, such as openai/whisper-small."
                )
            return "en"
        language = language or self._default_language
        if language and language not in self._languages:
            raise InputError(
                f"{self._model} does not support {LANGUAGES[language].title()}. Pick another "
                f"model, or one of: {', '.join(sorted(self._languages))}."
            )
        if translate and self._tasks.get("translate") is None:
            raise InputError(f"{self._model} has no token for translating. Pick another model.")
        return language

    def detect_language(self, logits: Logits) -> str:
        """From the scores after the start token."""
        return max(self._languages, key=lambda code: logits[self._languages[code]])

    def prompt(self, language: str, translate: bool, timed: bool) -> list[int]:
        tokens: list[int | None] = [self.start]
        if self._languages:
            task = "translate" if translate or self._translates_by_default else "transcribe"
            tokens += [self._languages[language], self._tasks.get(task)]
        tokens += [] if timed else [self.timestamps.no_timestamps]
        return [token for token in tokens if token is not None]
