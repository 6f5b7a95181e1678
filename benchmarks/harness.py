"""What the benchmarks share: arguments, prompts, and the table of results."""

import argparse
import json
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.hub.tokenizer import Message, Tokenizer
from foredraft.workbench.bench import Trial, summarize
from foredraft.workbench.prompt_files import BUILTIN_PROMPTS, Case, read_cases

DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arguments(description: str | None, limit: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--prompts", type=Path, default=BUILTIN_PROMPTS, help="default: the built-in set"
    )
    parser.add_argument("--limit", type=int, default=limit)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--system", help="a system message for every prompt, such as /no_think")
    parser.add_argument("--out", type=Path, help="append each prompt's timings, as JSON Lines")
    return parser


def cases_of(args: argparse.Namespace) -> list[Case]:
    cases = read_cases(args.prompts)[: args.limit]
    return [with_system(case, args.system) for case in cases]


def with_system(case: Case, system: str | None) -> Case:
    if system is None:
        return case
    messages: list[Any] = [{"role": "system", "content": system}, *_messages(case)]
    return replace(case, prompt=messages)


def _messages(case: Case) -> Sequence[Message]:
    text = case.prompt
    return [{"role": "user", "content": text}] if isinstance(text, str) else text


def of_tasks(cases: list[Case], tasks: Collection[str]) -> list[Case]:
    """All of them, if no task is named."""
    known = sorted({case.category for case in cases})
    if unknown := [task for task in tasks if task not in known]:
        raise SystemExit(f"No prompt has the task {unknown[0]}. Use one of: {', '.join(known)}.")
    return [case for case in cases if not tasks or case.category in tasks]


def prompt_tokens(tokenizer: Tokenizer, case: Case) -> list[int]:
    """The ids that Foredraft gives a chat model, so that another engine gets the very same."""
    text = tokenizer.render(_messages(case))
    return tokenizer.encode(text, len(text), add_special_tokens=False) or []


def report(running: Iterable[Trial], out: Path | None) -> None:
    trials = []
    for trial in running:
        trials.append(trial)
        print(f"Prompt {len(trials)} is done.", file=sys.stderr, flush=True)
        if out:
            with out.open("a") as file:
                print(json.dumps(asdict(trial)), file=file)
    width = max(map(len, trials[0].runs))
    for task, figures in summarize(trials):
        print(f"\n{task:{width}}  tokens/s  speed-up  request  prefill/s  a step  same")
        for name, f in figures.items():
            print(
                f"{name:{width}}  {f.tokens_per_second:8.2f}  {f.speedup or 0:8.2f}  "
                f"{f.request_speedup:7.2f}  {f.prefill_tokens_per_second:9.1f}  "
                f"{f.tokens_per_step:6.2f}  {f.matched}/{f.prompts}",
                flush=True,
            )
