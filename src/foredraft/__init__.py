"""Exact speculative decoding: the model you chose, the same answer, sooner."""

from typing import TYPE_CHECKING

from foredraft.core.errors import ForedraftError
from foredraft.core.results import Piece, Result, Stats

if TYPE_CHECKING:
    from foredraft.api.llm import LLM

__all__ = ["LLM", "ForedraftError", "Piece", "Result", "Stats"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `foredraft --help` is instant.
    if name == "LLM":
        from foredraft.api.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
