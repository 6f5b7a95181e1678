"""Records what real models score along real answers, and what their passes cost, for replay.py.

A trace holds each model's likeliest tokens at every position of an answer, and after the wrong
tokens that a drafter would most likely propose there.
"""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from harness import DEFAULT_DRAFT, arguments, cases_of

from foredraft import LLM
from foredraft.api.llm import runner_of
from foredraft.core.contracts import PREFILL_CHUNK, Cache, Model, Segment, chain
from foredraft.core.draft import Logits
from foredraft.core.scores import top_k

TARGET = "target"
TOP_K = 20  # Tokens kept of each distribution. Sampled answers are drawn from as many.
BATCH_SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256)
_PROMPT_POSITIONS = 24  # At the end of the prompt, which are scored too.
_CHUNK = 32

Scores = tuple[list[int], list[float]]  # Tokens, and their probabilities.


@dataclass(frozen=True)
class Trace:
    prompt: list[int]
    answer: list[int]
    temperature: float
    vocabulary: int
    nodes: list[tuple[int, int]]  # Each a position in the text, and a token there.
    scores: dict[str, list[Scores]]  # By model, for the token after each node.


def read_traces(path: Path) -> list[Trace]:
    return [Trace(**json.loads(line)) for line in path.read_text().splitlines()]


def record(
    models: Mapping[str, Model], prompt: list[int], answer: list[int], temperature: float
) -> Trace:
    text, start = prompt + answer, max(len(prompt) - _PROMPT_POSITIONS, 0)
    trace = Trace(prompt, answer, temperature, models[TARGET].vocabulary, [], {})
    caches = {name: _prefilled(model, text[:start]) for name, model in models.items()}

    def score(nodes: Sequence[tuple[int, int]], parents: Sequence[int]) -> list[list[Scores]]:
        trace.nodes.extend(nodes)
        tokens = [token for _, token in nodes]
        for name, model in models.items():
            logits = model.forward([Segment(caches[name], tokens, parents, len(tokens))])
            trace.scores.setdefault(name, []).extend(_likeliest(logits))
        return [scores[-len(nodes) :] for scores in trace.scores.values()]

    for first in range(start, len(text) - 1, _CHUNK):
        positions = range(first, min(first + _CHUNK, len(text) - 1))
        scored = score([(at, text[at]) for at in positions], range(-1, len(positions) - 1))
        wrong = [
            (at + 1, token)
            for at, *each in zip(positions, *scored, strict=True)
            for token in {token for tokens, _ in each for token in tokens[:3]} - {text[at + 1]}
            if at + 1 >= len(prompt)
        ]
        if wrong:
            score(wrong, [at - 1 - first for at, _ in wrong])
        for cache in caches.values():
            cache.commit(range(len(positions)))
    return trace


def pass_seconds(models: Mapping[str, Model]) -> dict[str, list[float]]:
    """For each of `BATCH_SIZES`, after 200 tokens."""
    caches = {name: _prefilled(model, range(200)) for name, model in models.items()}
    times: dict[tuple[str, int], list[float]] = {}
    for size in BATCH_SIZES * 3:
        for name, model in models.items():
            started = time.perf_counter()
            model.forward([chain(caches[name], range(size), size if size <= 64 else 0)])
            times.setdefault((name, size), []).append(time.perf_counter() - started)
            caches[name].commit([])
    return {name: [statistics.median(times[name, n]) for n in BATCH_SIZES] for name in models}


def _prefilled(model: Model, tokens: Sequence[int]) -> Cache:
    cache = model.open()
    for first in range(0, len(tokens), PREFILL_CHUNK):
        model.forward([chain(cache, tokens[first : first + PREFILL_CHUNK], 0)])
        cache.commit(range(cache.pending))
    return cache


def _likeliest(logits: Logits) -> list[Scores]:
    tokens, probabilities = top_k(logits, TOP_K)
    return list(zip(tokens, np.round(probabilities, 7).tolist(), strict=True))


def main() -> None:
    parser = arguments(__doc__, limit=14)
    parser.add_argument("--draft", nargs="+", default=[DEFAULT_DRAFT, "self:int4"])
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0, 0.8])
    parser.add_argument("--costs", action="store_true", help="time passes instead")
    args = parser.parse_args()
    llm = LLM(args.model, draft=args.draft, weights=args.weights)
    runner = runner_of(llm)
    models = {TARGET: runner.target, **runner.models.drafts}
    if args.costs:
        args.out.write_text(json.dumps(pass_seconds(models)))
        return
    for number, case in enumerate(cases_of(args)):
        prompt = runner.prompts.prompt(str(case.prompt), False).tokens
        temperature = args.temperatures[number % len(args.temperatures)]
        answer = llm.generate(
            prompt,
            max_tokens=args.max_tokens,
            temperature=temperature,
            top_k=TOP_K,
            seed=0,
            draft=args.draft[0],
        )
        with args.out.open("a") as file:
            trace = record(models, prompt, answer.token_ids, temperature)
            print(json.dumps(asdict(trace)), file=file)


if __name__ == "__main__":
    main()
