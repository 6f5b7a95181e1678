"""From what a caller passes to token ids that fit the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from foredraft.core.contracts import Model
from foredraft.core.errors import InputError, shown
from foredraft.hub.tokenizer import Message, Tokenizer

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    continued: bool  # The answer continues this text, and does not start a turn of its own.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, model: Model) -> None:
        self._tokenizer, self._model = tokenizer, model

    def prompt(self, prompt: Prompt, raw: bool) -> Encoded:
        if isinstance(prompt, list | tuple):
            if any(isinstance(first, Mapping) for first in prompt[:1]):
                raise InputError("These are messages, not a prompt. Pass them to chat or stream.")
            if any(isinstance(first, str | list | tuple) for first in prompt[:1]):
                raise InputError("One prompt is needed here, not a list. Pass a list to generate.")
            return Encoded(self._fitted(prompt), continued=True)
        if not isinstance(prompt, str):
            raise InputError(f"A prompt is a string or a list of token ids, not {shown(prompt)}.")
        if self._tokenizer.has_chat_template and not raw:
            return self.conversation([{"role": "user", "content": prompt}])
        if not prompt:
            raise _empty()
        tokens = self._tokenizer.encode(prompt, self._model.context, add_special_tokens=True)
        return Encoded(self._fitted(tokens), continued=True)

    def conversation(self, messages: Sequence[Message]) -> Encoded:
        if not isinstance(messages, list | tuple):
            raise InputError(f"A conversation is a list of messages, not {shown(messages)}.")
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError(
                    f'A message needs a "role" and a "content", both strings: {shown(message)}.'
                )
        if not any(message["content"].strip() for message in messages):
            raise _empty()
        text = self._tokenizer.render(messages)
        tokens = self._tokenizer.encode(text, self._model.context, add_special_tokens=False)
        return Encoded(self._fitted(tokens), continued=False)

    def prediction(self, text: str) -> list[int]:
        context = self._model.context
        tokens = self._tokenizer.encode(text, context, add_special_tokens=False)
        if tokens is None or len(tokens) > context:
            raise InputError(
                f"The prediction is longer than this model's context of {context:,} tokens. "
                "Shorten it."
            )
        return [token for token in tokens if token < self._model.vocabulary]

    def _fitted(self, tokens: Sequence[Any] | None) -> list[int]:
        context, vocabulary = self._model.context, self._model.vocabulary
        if tokens is None or len(tokens) >= context:
            count = f"more than {context:,}" if tokens is None else f"{len(tokens):,}"
            raise InputError(
                f"The prompt has {count} tokens, but this model's context holds {context:,}, the "
                "answer included. Shorten it or pick a model with a longer context."
            )
        if not tokens:
            raise _empty()
        for token in tokens:
            if (
                isinstance(token, bool)
                or not isinstance(token, Integral)
                or not 0 <= int(token) < vocabulary
            ):
                raise InputError(
                    f"{shown(token)} is not a token id of this model. Its ids are whole numbers "
                    f"from 0 to {vocabulary - 1:,}."
                )
        return [int(token) for token in tokens]


def _empty() -> InputError:
    return InputError("The prompt is empty. Give the model some text to answer or continue.")
