"""Holds an answer to a JSON schema or a Lark grammar, through llguidance."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from foredraft.core.contracts import shared_prefix
from foredraft.core.draft import Logits
from foredraft.core.errors import InputError, gist
from foredraft.core.scores import beside


def compact_json(schema: Mapping[str, Any]) -> str:
    """The grammar of a schema's JSON without white space, which would only cost tokens."""
    compact: Any = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}
    try:
        return LLMatcher.grammar_from_json_schema(dict(schema), overrides=compact)
    except (TypeError, ValueError) as error:
        raise _unusable(error) from error


class Grammar:
    """A constraint on the text from `start` on. Its parser moves to whichever branch is asked."""

    def __init__(self, trie: LLTokenizer, grammar: str, start: int) -> None:
        self.end_tokens = frozenset(trie.eos_tokens)
        self._matcher = LLMatcher(trie, grammar, log_level=0)
        self._start = start
        self._parsed: list[int] = []
        self._matcher.compute_bitmask()  # Some grammars prove too large only now.
        self._check()

    def __call__(self, scores: Logits, text: list[int]) -> None:
        if not self._follow(text):
            return  # A forced first token, or a wrong guess that the target will never reach.
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = beside(scores, np.unpackbits(mask, count=len(scores), bitorder="little") == 1)
        scores[~allowed] = -math.inf
        if float(scores.max()) == -math.inf:  # It outranks the constraints before it.
            scores[allowed] = 0

    def forced(self, text: list[int]) -> int | None:
        """The next token, if the grammar leaves no choice."""
        if not self._follow(text):
            return None
        if self._matcher.is_stopped():
            return min(self.end_tokens)
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def _follow(self, text: list[int]) -> bool:
        if len(text) < self._start:
            return False
        tokens, parsed = text[self._start :], self._parsed
        shared = len(parsed) if tokens[: len(parsed)] == parsed else shared_prefix(parsed, tokens)
        if shared < len(parsed):
            self._matcher.rollback(len(parsed) - shared)
            del parsed[shared:]
        fresh = tokens[shared:]
        if fresh and self.end_tokens.isdisjoint(fresh):
            parsed += fresh[: self._matcher.try_consume_tokens(fresh)]
        self._check()
        return len(parsed) == len(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(ValueError(self._matcher.get_error()))


def _unusable(error: Exception) -> InputError:
    return InputError(
        f"The schema of response_format cannot be followed: {gist(error)}. Mend or simplify it.",
        option="response_format",
    )
