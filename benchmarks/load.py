"""`auto` against plain decoding on a batch of requests, in the engine and without HTTP.

The two take turns step by step, and each is charged for its own steps. So this resolves a
difference of a few percent, which runs of a whole server one after another cannot.
"""

import time
from collections.abc import Iterator, Sequence

from harness import arguments

from foredraft import LLM, Piece
from foredraft.api.llm import runner_of, twin
from foredraft.workbench.prompt_files import read_cases


def steps(llm: LLM, prompts: Sequence[str], draft: str, most: int) -> Iterator[int]:
    """The tokens written so far, after each step."""
    runner, pieces = runner_of(llm), list[Piece]()

    def listen(event: list[Piece] | Exception) -> None:
        if isinstance(event, Exception):
            raise event
        pieces.extend(event)

    for prompt in prompts:
        options = {"draft": (draft,), "max_tokens": most}
        runner.submit(runner.request(runner.prompts.prompt(prompt, False), options), listen)
    while runner.scheduler.running or runner.scheduler.waiting:
        with runner.scheduler.between_steps():
            runner.scheduler.step()
        yield len(pieces)


def main() -> None:
    parser = arguments(__doc__, limit=56)
    parser.add_argument("--clients", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--characters", type=int, default=220, help="leave longer prompts out")
    args = parser.parse_args()
    prompts = [str(case.prompt) for case in read_cases(args.prompts)[: args.limit]]
    prompts = [prompt for prompt in prompts if len(prompt) <= args.characters]
    llm = LLM(args.model)
    twins = {draft: twin(llm) for draft in ("none", "auto")}
    for draft, each in twins.items():  # The first passes touch fresh memory.
        each.generate("Count to ten.", draft=draft, max_tokens=8)
    for clients in args.clients:
        for each in twins.values():
            each.reset()
        running = {d: steps(twins[d], prompts[:clients], d, args.max_tokens) for d in twins}
        seconds, tokens = dict.fromkeys(twins, 0.0), dict.fromkeys(twins, 0)
        while running:
            draft = min(running, key=seconds.__getitem__)
            started = time.perf_counter()
            if (written := next(running[draft], None)) is None:
                del running[draft]
            seconds[draft] += time.perf_counter() - started
            tokens[draft] = written or tokens[draft]
        plain, auto = (tokens[draft] / seconds[draft] for draft in twins)
        print(f"{clients}: {plain:.2f} and {auto:.2f} tokens/s, {auto / plain:.3f}x", flush=True)


if __name__ == "__main__":
    main()
