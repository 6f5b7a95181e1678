"""Mixed requests, a fifth abandoned mid-stream. Checks every answer, and the server's memory."""

import argparse
import random
import runpy
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import FOREDRAFT, Server, started

from foredraft import LLM
from foredraft.cli.lazy_torch import hide_torch, with_torch_if_needed

_WORDS = ["the", "sea", "is", "calm", "tonight", "naïve", "月", "🙂", "one", "two", "three"]
_SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 2, "maxItems": 5}
_OPTIONS: dict[str, Any] = {
    "stop": ["e", "ab"],
    "top_p": 0.8,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {65: 3.0},
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}},
}


@dataclass(frozen=True)
class Case:
    outcome: str  # answered, abandoned or refused.
    prompt: str
    chat: bool
    options: dict[str, Any]  # Those that decide the answer.
    transport: dict[str, Any]  # Those that must not.


def case(number: int) -> Case:
    draw = random.Random(number)
    outcome = "abandoned" if number % 5 == 0 else "refused" if number % 50 == 1 else "answered"
    opening = " ".join(random.Random(number % 7).choices(_WORDS, k=20))  # A prefix to reuse.
    prompt = f"{opening} {number} {' '.join(draw.choices(_WORDS, k=draw.randrange(30)))}"
    options = {"seed": number, "temperature": draw.choice([0, 0.7, 1.2])}
    transport: dict[str, Any] = {"stream": draw.random() < 0.5, "speculate": draw.random() < 0.8}
    if outcome == "abandoned":
        options["max_tokens"], transport["stream"] = 1500, True
    else:
        options["max_tokens"] = draw.randrange(1, 60) if outcome == "answered" else 0
        options |= {name: value for name, value in _OPTIONS.items() if draw.random() < 0.15}
        transport["n"] = draw.choice([1, 1, 1, 3])
    if draw.random() < 0.15:
        transport["prediction"] = {"type": "content", "content": prompt}
    return Case(outcome, prompt, draw.random() < 0.6, options, transport)


def send(server: Server, case: Case) -> tuple[str, list[int]]:
    """Returns the outcome, and the tokens of the first choice."""
    body: dict[str, Any] = {"model": "soak", **case.options, **case.transport, "trace": True}
    if case.chat:
        body["messages"] = [{"role": "user", "content": case.prompt}]
    else:
        body["prompt"] = case.prompt
    try:
        # As plain dicts, since the client's typed chunks cost more than a tiny model's steps.
        response: Any = server.client.post(
            "/chat/completions" if case.chat else "/completions",
            cast_to=object,
            body=body,
            stream=body["stream"],
            stream_cls=openai.Stream[object],
        )
    except openai.BadRequestError:
        return "refused", []
    tokens: list[int] = []
    finished = 0
    for chunk in response if body["stream"] else [response]:
        for choice in chunk["choices"]:
            finished += choice["finish_reason"] is not None
            if choice["index"] == 0 and "trace" in choice:
                tokens += [token["id"] for token in choice["trace"]["tokens"]]
        if case.outcome == "abandoned" and len(tokens) > case.options["seed"] % 13:
            response.close()
            return "abandoned", tokens
    return "answered" if finished == case.transport.get("n", 1) else "lost", tokens


def is_right(oracle: LLM, case: Case, outcome: str, tokens: list[int]) -> bool:
    if outcome != case.outcome or outcome == "refused":
        return outcome == case.outcome
    options: Any = case.options | ({"max_tokens": len(tokens)} if outcome == "abandoned" else {})
    expected: list[int] = oracle.generate(case.prompt, raw=not case.chat, **options).token_ids
    return tokens == expected


def metrics(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(server.get("/metrics"))
    return {
        sample.name + "".join(sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def soak(model: str, requests: int, clients: int) -> list[str]:
    """Returns the problems found."""
    cases = [case(number) for number in range(requests)]
    flags = ["--model", model, "--name", "soak", "--threads", "1", "--prefix-cache-mb", "8"]
    with started([*FOREDRAFT, *flags, "--max-batch", "12"]) as server:
        process, memory, results = psutil.Process(server.pid), [], []
        with ThreadPoolExecutor(clients) as pool:
            for result in pool.map(lambda each: send(server, each), cases):
                results.append(result)
                memory.append(process.memory_info().rss / 2**20)
        deadline = time.monotonic() + 10
        while (seen := metrics(server))["foredraft_running"] and time.monotonic() < deadline:
            time.sleep(0.1)

    hide_torch()
    oracle = with_torch_if_needed(lambda: LLM(model, draft="none", prefix_cache_mb=0, threads=1))
    wrong = [at for at, each in enumerate(cases) if not is_right(oracle, each, *results[at])]
    fifths = [median(memory[at * requests // 5 : (at + 1) * requests // 5]) for at in range(5)]
    counts = Counter(outcome for outcome, _ in results)
    dropped = seen["foredraft_requests_total499"]
    print(*(f"{count} {outcome}," for outcome, count in counts.items()), f"{len(wrong)} wrong.")
    print(f"The server dropped {dropped:.0f} before their end.")
    print(f"Prompt tokens from the prefix cache: {seen['foredraft_cached_tokens_total']:.0f}.")
    print("MiB in each fifth of the run:", ", ".join(f"{each:.1f}" for each in fifths))
    problems = {
        f"These requests went wrong: {wrong[:20]}.": wrong,
        "Abandoned requests ran to their end.": dropped < 0.9 * counts["abandoned"],
        "Some are still running.": seen["foredraft_running"] + seen["foredraft_waiting"],
        "Memory grew after the first two fifths.": fifths[4] > 1.03 * fifths[2],
    }
    return [problem for problem, found in problems.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="one without an end token. Default: a tiny random one")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        if not args.model:
            save = runpy.run_path(str(Path(__file__).parents[1] / "tests/tiny.py"))["save"]
            save(folder, chat=True, eos_token_id=None, max_position_embeddings=2048)
        if problems := soak(args.model or folder, args.requests, args.clients):
            raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
