"""Throughput and latency under load: speculation, plain decoding, the library and llama.cpp."""

import json
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from harness import arguments, prompt_tokens
from servers import FOREDRAFT, Server, started

from foredraft import LLM
from foredraft.core.machine import usable_cores
from foredraft.hub.registry import open_checkpoint
from foredraft.workbench.prompt_files import read_cases

# Yields text as it comes, with counts that add up to the number of tokens.
Asker = Callable[[list[int], int], Iterator[tuple[str, int]]]


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first: float  # Seconds until its first token,
    last: float  # and until its last.


@dataclass(frozen=True)
class Round:
    name: str
    clients: int
    seconds: float
    answers: list[Answer]


def over_http(server: Server, model: str, **extra: Any) -> Asker:
    def ask(prompt: list[int], max_tokens: int) -> Iterator[tuple[str, int]]:
        for chunk in server.client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=extra,
        ):
            text = "".join(choice.text for choice in chunk.choices)
            yield text, chunk.usage.completion_tokens if chunk.usage else 0

    return ask


def in_process(llm: LLM) -> Asker:
    def ask(prompt: list[int], max_tokens: int) -> Iterator[tuple[str, int]]:
        return ((p.text, 1) for p in llm.stream(prompt, max_tokens=max_tokens, temperature=0))

    return ask


def run(name: str, ask: Asker, clients: int, prompts: Sequence[list[int]], limit: int) -> Round:
    """Each client sends its next request as soon as it has an answer."""

    def answer(prompt: list[int]) -> Answer:
        sent = time.perf_counter()
        parts = [(text, count, time.perf_counter() - sent) for text, count in ask(prompt, limit)]
        texts, counts, times = zip(*parts, strict=True)
        return Answer("".join(texts), sum(counts), times[0], times[-1])

    begun = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(answer, prompts))
    return Round(name, clients, time.perf_counter() - begun, answers)


def report(rounds: Sequence[Round]) -> None:
    groups: dict[int, dict[str, list[Round]]] = defaultdict(lambda: defaultdict(list))
    for each in rounds:
        groups[each.clients][each.name].append(each)
    print(
        f"clients  {'':16}  requests  tokens/s  auto/this  latency p50, p95  first p50, p95  same"
    )
    for clients, named in sorted(groups.items()):
        answers = {name: [a for r in group for a in r.answers] for name, group in named.items()}
        rates = {
            name: sum(a.tokens for a in answers[name]) / sum(r.seconds for r in group)
            for name, group in named.items()
        }
        texts = {a.text for a in answers["auto"]}
        for name, given in answers.items():
            whole, first = np.percentile([(a.last, a.first) for a in given], [50, 95], axis=0).T
            print(
                f"{clients:7}  {name:16}  {len(given):8}  {rates[name]:8.2f}  "
                f"{rates['auto'] / rates[name]:9.3f}  {whole[0]:8.2f}{whole[1]:8.2f}  "
                f"{first[0]:7.2f}{first[1]:7.2f}  {sum(a.text in texts for a in given):4}"
            )


def recorded(path: Path) -> list[Round]:
    records = map(json.loads, path.read_text().splitlines())
    return [Round(**r | {"answers": [Answer(**a) for a in r["answers"]]}) for r in records]


def main() -> None:
    parser = arguments(__doc__, limit=4)
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, nargs="+", default=[0, 1], help="which to run")
    parser.add_argument("--longest", type=int, default=100, help="leave out longer prompts")
    parser.add_argument("--server", type=Path, help="the llama-server program")
    parser.add_argument("--mode", nargs=2, action="append", default=[], metavar=("NAME", "FLAGS"))
    args = parser.parse_args()
    tokenizer = open_checkpoint(args.model).tokenizer
    encoded = (prompt_tokens(tokenizer, case) for case in read_cases(args.prompts))
    *prompts, warm_up = (tokens for tokens in encoded if len(tokens) <= args.longest)

    rounds = []
    with ExitStack() as stack:
        # Nobody reuses a prefix, since the contestants get the same prompts in turn.
        ours = stack.enter_context(
            started([*FOREDRAFT, "--model", args.model, "--prefix-cache-mb", "0"])
        )
        askers = {
            "auto": over_http(ours, args.model),
            "none": over_http(ours, args.model, speculate=False),
        }
        slots = max(args.clients, default=1)
        for name, flags in args.mode:
            fixed = f"-t {usable_cores()} -np {slots} -c {slots * 256} --cache-ram 0 --no-webui"
            command = [str(args.server), *shlex.split(f"{fixed} {flags}")]
            peer = stack.enter_context(started(command, quiet=True))
            askers[name] = over_http(peer, args.model, cache_prompt=False, top_k=1)
        if 1 in args.clients:
            askers["library"] = in_process(LLM(args.model, prefix_cache_mb=0))
        for name, ask in askers.items():
            run(name, ask, 1, [warm_up], 32 if name in ("auto", "library") else 2)

        for number in args.rounds:
            for clients in args.clients:
                size = max(args.limit, clients)
                batch = list(islice(cycle(prompts), number * size, (number + 1) * size))
                names = [name for name in askers if clients == 1 or name != "library"]
                for name in reversed(names) if number % 2 else names:
                    rounds.append(done := run(name, askers[name], clients, batch, args.max_tokens))
                    print(f"{name}, {clients} clients: {done.seconds:.1f} s", file=sys.stderr)
                    if args.out:
                        with args.out.open("a") as file:
                            print(json.dumps(asdict(done)), file=file)
    report(recorded(args.out) if args.out else rounds)


if __name__ == "__main__":
    main()
