"""Decodes the same prompts plainly and with each draft, in turns."""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.api.llm import LLM
from foredraft.core.results import Piece
from foredraft.training.recipe import Progress, Recipe
from foredraft.training.store import Prompt


@dataclass
class _Totals:
    prompts: int = 0
    tokens: int = 0
    steps: int = 0
    accepted: int = 0
    corrected: int = 0
    seconds: float = 0.0

    def add(self, pieces: Sequence[Piece]) -> None:
        result = pieces[-1].result
        assert result is not None
        self.prompts += 1
        self.tokens += result.stats.new_tokens
        self.steps += result.stats.steps
        self.seconds += result.stats.decode_seconds
        self.accepted += sum(piece.origin == "guess" for piece in pieces)
        self.corrected += sum(piece.origin == "correction" for piece in pieces)

    @property
    def speed(self) -> float:
        """After the first token."""
        return (self.tokens - self.prompts) / self.seconds if self.seconds else 0.0

    def figures(self, plain: "_Totals") -> dict[str, float | None]:
        tried = self.accepted + self.corrected
        return {
            "alpha": self.accepted / tried if tried else None,
            "tokens_per_step": self.tokens / self.steps,
            "tokens_per_second": self.speed,
            "speedup": self.speed / plain.speed if plain.speed else None,
        }


def compare(
    llm: LLM,
    drafts: Mapping[str, str],
    prompts: Iterable[Prompt],
    count: int,
    recipe: Recipe,
    progress: Progress,
) -> dict[str, Any]:
    """For as many prompts as the time allows, and one at least."""
    drafts = {"plain": "none", **drafts}
    options = {"raw": recipe.raw, "gamma": recipe.gamma, **recipe.options}
    totals, order = {name: _Totals() for name in drafts}, deque(drafts)
    plain, started = totals["plain"], time.perf_counter()
    for draft in drafts.values():  # Loads it, and touches its memory.
        llm.generate([0], draft=draft, gamma=recipe.gamma, max_tokens=4)
    for prompt in prompts:
        for name in order:
            llm.reset()
            totals[name].add(list(llm.stream(prompt, draft=drafts[name], **options)))
        order.rotate()
        spent = (time.perf_counter() - started) / recipe.measuring_seconds
        done = min(max(spent, plain.prompts / count), 1)
        progress("Measuring", done, f"{plain.prompts} of {count} held-out prompts")
        if spent * (1 + 1 / plain.prompts) > 1:
            break
    figures = {name: each.figures(plain) for name, each in totals.items()}
    return {"prompts": plain.prompts, "tokens": plain.tokens, "gamma": recipe.gamma, **figures}
