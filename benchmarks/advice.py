"""How near advise's predicted speed-up comes to the measured one, at the γ that it advises."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from harness import DEFAULT_DRAFT, arguments
from methods import side_by_side

from foredraft import LLM
from foredraft.workbench.advice.survey import spread
from foredraft.workbench.bench import Trial, summarize
from foredraft.workbench.configuration import Configuration, usable
from foredraft.workbench.prompt_files import read_cases


def advise(model: str, draft: str, prompts: Path, limit: int, max_tokens: int) -> Any:
    flags = {"model": model, "draft": draft, "prompts": prompts, "limit": limit}
    flags |= {"max-tokens": max_tokens, "minutes": 60}
    command = [sys.executable, "-m", "foredraft", "advise", "--json"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    started = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    print(f"advise took {time.perf_counter() - started:.0f} s")
    return json.loads(printed)


def main() -> None:
    parser = arguments(__doc__, limit=14)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--advice", type=Path, help="advise's JSON, if it has been run already")
    args = parser.parse_args()
    if args.advice:
        advice = json.loads(args.advice.read_text())
    else:
        advice = advise(args.model, args.draft, args.prompts, args.limit, args.max_tokens)
    (predicted,) = [each for each in advice["candidates"] if each["draft"] == args.draft]

    options = {"max_tokens": args.max_tokens, "seed": 0, "gamma": predicted["gamma"]}
    ours = Configuration(LLM(args.model, draft=args.draft), options)
    configs = {"plain": ours.plain().twin(), "speculative": ours}
    cases, _ = usable([ours], spread(read_cases(args.prompts)), predicted["prompts"])
    ours.llm.generate("1, 2, 3,", raw=True, max_tokens=8)  # The first passes touch fresh memory.
    trials = []
    for case in cases:
        for each in configs.values():
            each.llm.reset()
        streams = {n: each.llm.stream(case.prompt, **each.options) for n, each in configs.items()}
        trials.append(Trial(case.category, side_by_side(streams)))
    measured = summarize(trials)[-1][1]["speculative"]

    print(f"{len(cases)} prompts, α {predicted['alpha']:.2f}, c {predicted['cost_ratio']:.3f}")
    print(f"At γ = {predicted['gamma']}      predicted  measured   error")
    for key in ("tokens_per_step", "speedup"):
        expected, actual = predicted[key], getattr(measured, key)
        print(f"{key:15} {expected:8.2f}  {actual:8.2f}  {expected / actual - 1:+6.1%}")


if __name__ == "__main__":
    main()
