"""Errors that name their cause and what to do."""

import traceback
from collections.abc import Collection


class ForedraftError(Exception):
    """Something that the user can fix."""


class InputError(ForedraftError, ValueError):
    """A prompt, option or file that cannot be used."""

    def __init__(self, *message: object, option: str | None = None) -> None:
        super().__init__(*message)
        self.option = option  # The one at fault, if it is known.


class GrammarError(InputError):
    """A schema that llguidance cannot follow, from the start or from some token on."""

    def __init__(self, reason: str, cure: str = "Correct or simplify it.") -> None:
        super().__init__(reason, option="response_format")
        self.reason, self.cure = reason, cure

    def __str__(self) -> str:
        return self.about("The schema of response_format")

    def about(self, subject: str) -> str:
        return f"{subject} cannot be followed: {self.reason}. {self.cure}"


class ModelError(ForedraftError):
    """A model that cannot be fetched, loaded or run."""


class UnsupportedError(ModelError):
    """A model that the native runtime would not compute as transformers does."""


class TorchMissingError(ModelError):
    """The torch runtime is needed, and torch cannot be imported."""


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print a whole number of thousands of digits.
        return "such a large number"
    return text if len(text) <= 80 else text[:77] + "..."


def gist(error: BaseException) -> str:
    """The start of a library's message, on one line."""
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__


def whereabouts(error: BaseException) -> str:
    """For a log: its type and place, without its message, which may quote a prompt."""
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}"


def require_one_of(option: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise InputError(f"{option} cannot be {shown(value)}. Use one of: {', '.join(valid)}.")
