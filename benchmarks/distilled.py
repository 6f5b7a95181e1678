"""Compares drafts for one target, greedily: tokens per step on all prompts, speed on the first few.

A greedy chain of γ draft tokens is accepted for as long as the draft's top token is the target's.
So one pass of a draft over the target's answer gives its steps at every γ. The prompts that are
timed go through the engine, whose steps are printed beside that count.
"""

import argparse
import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from foredraft import LLM, ForedraftError, Result
from foredraft.api.llm import runner_of
from foredraft.core.contracts import Model, chain
from foredraft.options.method import Gamma
from foredraft.requests.prompts import TokenizedPrompt
from foredraft.workbench.prompt_files import BUILTIN_PROMPTS, read_cases

GAMMAS = (2, 4, 8, 16)


def agreement(draft: Model, prompt: TokenizedPrompt, answer: list[int]) -> list[bool]:
    text = [*prompt.tokens, *answer[:-1]]
    logits = draft.forward([chain(draft.open(prompt.source), text, len(answer))])
    return [int(position.argmax()) == token for position, token in zip(logits, answer, strict=True)]


def steps(agrees: Sequence[bool], gamma: int) -> int:
    """The first token comes from the prefill, without a draft."""
    count = position = 1
    while position < len(agrees):
        position += [*agrees[position : position + gamma], False].index(False) + 1
        count += 1
    return count


def speed(results: Sequence[Result]) -> float:
    tokens = sum(result.stats.new_tokens - 1 for result in results)
    return tokens / sum(result.stats.decode_seconds for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", nargs="+", help="in pairs: before training, and after")
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", type=Path, default=BUILTIN_PROMPTS)
    parser.add_argument("--timed", type=int, default=7, help="prompts to time the first pair on")
    parser.add_argument("--gamma", type=int, default=8, help="timed beside auto")
    given = parser.parse_args()

    llm = LLM(given.model, draft=given.drafts)
    runner, prompts = runner_of(llm), []
    for case in read_cases(given.prompts):
        try:
            assert isinstance(case.prompt, str)
            prompts.append(runner.prompts.prompt(case.prompt, raw=False))
        except ForedraftError as error:
            print(f"Skipping {case.place}: {error}")
    options = {"max_tokens": 128, "temperature": 0}
    answers = [each.token_ids for each in runner.generate(prompts, {**options, "draft": ("none",)})]
    tokens = np.array([len(answer) for answer in answers])
    print(f"{len(prompts)} prompts, {tokens.sum()} tokens")

    agrees = {
        name: [
            agreement(runner.models.drafts[name], *p) for p in zip(prompts, answers, strict=True)
        ]
        for name in given.drafts
    }
    resamples = np.random.default_rng(0).integers(len(prompts), size=(2000, len(prompts)))
    for pair in zip(given.drafts[::2], given.drafts[1::2], strict=True):
        shares = [sum(map(sum, agrees[name])) / tokens.sum() for name in pair]
        print(f"{pair[0]} -> {pair[1]}: top-1 agreement {shares[0]:.3f} -> {shares[1]:.3f}")
        for gamma in GAMMAS:
            old, new = (np.array([steps(each, gamma) for each in agrees[name]]) for name in pair)
            low, high = np.quantile(old[resamples].sum(1) / new[resamples].sum(1), [0.025, 0.975])
            print(
                f"  γ = {gamma}: {tokens.sum() / old.sum():.2f} -> {tokens.sum() / new.sum():.2f} "
                f"tokens per step, {old.sum() / new.sum() - 1:+.1%} "
                f"(95% interval {low - 1:+.1%} to {high - 1:+.1%})",
                flush=True,
            )

    gammas: tuple[Gamma, ...] = (given.gamma, "auto")
    rotation = deque([("none", gammas[0]), *((n, g) for g in gammas for n in given.drafts[:2])])
    results: dict[tuple[str, Gamma], list[Result]] = {
        configuration: [] for configuration in rotation
    }
    for prompt, answer in zip(prompts[: given.timed], answers, strict=False):
        for name, setting in rotation:
            llm.reset()
            [result] = runner.generate([prompt], {**options, "draft": (name,), "gamma": setting})
            assert result.token_ids == answer
            results[name, setting].append(result)
        rotation.rotate()
    for (name, setting), own in results.items():
        taken = sum(result.stats.steps for result in own)
        summary = {
            "tokens_per_second": round(speed(own), 1),
            "tokens_per_step": round(tokens[: given.timed].sum() / taken, 2),
            "steps": taken,
        }
        if name != "none" and setting != "auto":
            summary["counted"] = sum(steps(each, setting) for each in agrees[name][: given.timed])
        print(name, setting, json.dumps(summary))


if __name__ == "__main__":
    main()
