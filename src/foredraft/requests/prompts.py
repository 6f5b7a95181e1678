"""From what a caller passes to token ids that fit the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from foredraft.core.constraints import Constraint
from foredraft.core.contracts import EncoderInput, Model
from foredraft.core.errors import InputError, shown
from foredraft.hub.chat import ChatFormat
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.tokenizer import Message, Tokenizer, Tools

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]  # What the answer follows. For an encoder-decoder, only its start tokens.
    continued: bool = False  # The answer continues this text, and does not start a turn of its own.
    source: EncoderInput | None = None
    constraints: Sequence[Constraint] = ()
    # What ends a chat's turn, beside what the model's config names.
    end_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    likely_tokens: Sequence[int] = ()  # For the draft vocabulary: not in the prompt, but expected.

    @property
    def size(self) -> int:
        """The tokens that the caller sent."""
        return len(self.source.tokens) if self.source and self.source.tokens else len(self.tokens)


class PromptTokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        model: Model,
        checkpoint: Checkpoint,
        parse_special_tokens: bool = False,
    ) -> None:
        self._tokenizer, self._model, self._checkpoint = tokenizer, model, checkpoint
        self._chat, self._parse_special_tokens = ChatFormat(tokenizer), parse_special_tokens
        self._causal = checkpoint.kind == "text"
        self._limit = model.context if self._causal else checkpoint.source_limit

    def prompt(self, prompt: Prompt, raw: bool) -> TokenizedPrompt:
        self._checkpoint.require_kind(speech=False)
        if isinstance(prompt, list | tuple):
            if any(isinstance(first, Mapping) for first in prompt[:1]):
                raise InputError("These are messages, not a prompt. Pass them to chat or stream.")
            if any(isinstance(first, str | list | tuple) for first in prompt[:1]):
                raise InputError("One prompt is needed here, not a list. Pass a list to generate.")
            return self._encoded(prompt, continued=True)
        if not isinstance(prompt, str):
            raise InputError(f"A prompt is a string or a list of token ids, not {shown(prompt)}.")
        if self._tokenizer.has_chat_template and not raw:
            return self.conversation([{"role": "user", "content": prompt}])
        if not (prompt if self._causal else prompt.strip()):
            raise _empty()
        tokens = self._tokenizer.encode(prompt, self._limit, add_special_tokens=True)
        return self._encoded(tokens, continued=True)

    def conversation(self, messages: Sequence[Message], tools: Tools = None) -> TokenizedPrompt:
        self._checkpoint.require_kind(speech=False)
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
        tokens = self._chat.encode(messages, tools, self._limit, self._parse_special_tokens)
        encoded, end = self._encoded(tokens, continued=False), self._chat.turn_end
        if isinstance(end, int) and end < self._model.vocabulary:
            return replace(encoded, end_tokens=frozenset([end]))
        return replace(encoded, stop=(end,)) if isinstance(end, str) else encoded

    def prediction(self, text: str) -> list[int]:
        context = self._model.context
        tokens = self._tokenizer.encode(text, context, add_special_tokens=False)
        if tokens is None or len(tokens) > context:
            raise InputError(
                f"The prediction is longer than this model's context of {context:,} tokens. "
                "Shorten it.",
                option="prediction",
            )
        return [token for token in tokens if token < self._model.vocabulary]

    def _encoded(self, tokens: Sequence[Any] | None, continued: bool) -> TokenizedPrompt:
        if self._causal:
            return TokenizedPrompt(self._fitted(tokens), continued)
        return TokenizedPrompt(
            self._checkpoint.start_tokens, source=EncoderInput(self._fitted(tokens))
        )

    def _fitted(self, tokens: Sequence[Any] | None) -> list[int]:
        limit, vocabulary = self._limit, self._model.vocabulary
        if tokens is None or len(tokens) + self._causal > limit:
            count = f"more than {limit:,}" if tokens is None else f"{len(tokens):,}"
            raise InputError(
                f"The prompt has {count} tokens, but this model's context holds {limit:,}, the "
                "answer included. Shorten it or pick a model with a longer context."
                if self._causal
                else f"The text has {count} tokens, but this model's encoder takes {limit:,}. "
                "Shorten it, or send it in parts."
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
