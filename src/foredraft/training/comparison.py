"""Times plain decoding and each draft model on the same prompts, interleaved."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from foredraft.api.llm import LLM
from foredraft.engine.stats import Totals
from foredraft.training.recipe import Progress, Recipe
from foredraft.training.store import Prompt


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
    totals, order = dict.fromkeys(drafts, Totals()), deque(drafts)
    started = time.perf_counter()
    for draft in drafts.values():  # Loads it, and touches its memory.
        llm.generate([0], draft=draft, gamma=recipe.gamma, max_tokens=4)
    for prompt in prompts:
        for name in order:
            llm.reset()
            pieces = list(llm.stream(prompt, draft=drafts[name], **options))
            assert pieces[-1].result is not None
            totals[name] += Totals.of(pieces[-1].result.stats, pieces)
        order.rotate()
        spent = (time.perf_counter() - started) / recipe.measuring_seconds
        measured = totals["plain"].requests
        done = min(max(spent, measured / count), 1)
        progress("Measuring", done, f"{measured} of {count} held-out prompts")
        if spent * (1 + 1 / measured) > 1:
            break
    plain = totals["plain"]
    figures = {
        name: {
            "alpha": each.alpha,
            "tokens_per_step": each.tokens_per_step,
            "tokens_per_second": each.tokens_per_second,
            "speedup": each.speedup(plain),
        }
        for name, each in totals.items()
    }
    return {"prompts": plain.requests, "tokens": plain.new_tokens, "gamma": recipe.gamma, **figures}
