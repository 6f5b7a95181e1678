"""Exact speculative decoding: the model you chose, the same answer, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING

from foredraft.core.errors import ForedraftError
from foredraft.core.results import Piece, Result, Stats
from foredraft.core.speculate import speculate
from foredraft.core.transcription import TimedText, Transcription

if TYPE_CHECKING:
    from foredraft.api.llm import LLM
    from foredraft.integrations.transformers import accelerate

__all__ = [
    "LLM",
    "ForedraftError",
    "Piece",
    "Result",
    "Stats",
    "TimedText",
    "Transcription",
    "accelerate",
    "speculate",
]

# Imported on first use, so that `foredraft --help` is instant.
_LAZY = {"LLM": "api.llm", "accelerate": "integrations.transformers"}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
