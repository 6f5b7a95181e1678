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
    fate: str  # answered, abandoned or refused.
    prompt: str
    chat: bool
    options: dict[str, Any]  # Those that decide the answer.
    manner: dict[str, Any]  # Those that must not.


def case(number: int) -> Case:
    draw = random.Random(number)
    fate = "abandoned" if number % 5 == 0 else "refused" if number % 50 == 1 else "answered"
    opening = " ".join(random.Random(number % 7).choices(_WORDS, k=20))  # A prefix to reuse.
    prompt = f"{opening} {number} {' '.join(draw.choices(_WORDS, k=draw.randrange(30)))}"
    options = {"seed": number, "temperature": draw.choice([0, 0.7, 1.2])}
    manner: dict[str, Any] = {"stream": draw.random() < 0.5, "speculate": draw.random() < 0.8}
    if fate == "abandoned":
        options["max_tokens"], manner["stream"] = 1500, True
    else:
        options["max_tokens"] = draw.randrange(1, 60) if fate == "answered" else 0
        options |= {name: value for name, value in _OPTIONS.items() if draw.random() < 0.15}
        manner["n"] = draw.choice([1, 1, 1, 3])
    if draw.random() < 0.15:
        manner["prediction"] = {"type": "content", "content": prompt}
    return Case(fate, prompt, draw.random() < 0.6, options, manner)


def ask(server: Server, case: Case) -> tuple[str, list[int]]:
    """What became of it, and the tokens of its first answer."""
    extra = {**case.options, **case.manner, "trace": True}
    common: dict[str, Any] = {"model": "soak", "stream": extra.pop("stream"), "extra_body": extra}
    try:
        reply: Any = (
            server.client.chat.completions.create(
                messages=[{"role": "user", "content": case.prompt}], **common
            )
            if case.chat
            else server.client.completions.create(prompt=case.prompt, **common)
        )
    except openai.BadRequestError:
        return "refused", []
    tokens: list[int] = []
    finished = 0
    for chunk in reply if common["stream"] else [reply]:
        for choice in chunk.choices:
            finished += choice.finish_reason is not None
            if choice.index == 0 and hasattr(choice, "trace"):
                tokens += [token["id"] for token in choice.trace["tokens"]]
        if case.fate == "abandoned" and len(tokens) > case.options["seed"] % 13:
            reply.close()
            return "abandoned", tokens
    return "answered" if finished == case.manner.get("n", 1) else "lost", tokens


def is_right(oracle: LLM, case: Case, fate: str, tokens: list[int]) -> bool:
    if fate != case.fate or fate == "refused":
        return fate == case.fate
    options: Any = case.options | ({"max_tokens": len(tokens)} if fate == "abandoned" else {})
    expected: list[int] = oracle.generate(case.prompt, raw=not case.chat, **options).token_ids
    return tokens == expected


def figures(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(server.get("/metrics"))
    return {
        sample.name + "".join(sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def soak(model: str, requests: int, clients: int) -> list[str]:
    """What went wrong."""
    cases = [case(number) for number in range(requests)]
    flags = ["--model", model, "--name", "soak", "--threads", "1", "--prefix-cache-mb", "8"]
    with started([*FOREDRAFT, *flags, "--max-batch", "12"]) as server:
        process, memory, outcomes = psutil.Process(server.pid), [], []
        with ThreadPoolExecutor(clients) as pool:
            for outcome in pool.map(lambda each: ask(server, each), cases):
                outcomes.append(outcome)
                memory.append(process.memory_info().rss / 2**20)
        deadline = time.monotonic() + 10
        while (seen := figures(server))["foredraft_running"] and time.monotonic() < deadline:
            time.sleep(0.1)

    oracle = LLM(model, draft="none", prefix_cache_mb=0, threads=1)
    wrong = [at for at, each in enumerate(cases) if not is_right(oracle, each, *outcomes[at])]
    fifths = [median(memory[at * requests // 5 : (at + 1) * requests // 5]) for at in range(5)]
    fates, dropped = Counter(fate for fate, _ in outcomes), seen["foredraft_requests_total499"]
    print(*(f"{count} {fate}," for fate, count in fates.items()), f"{len(wrong)} wrong.")
    print(f"The server dropped {dropped:.0f} before their end.")
    print(f"Prompt tokens reused: {seen['foredraft_cached_tokens_total']:.0f}.")
    print("MiB in each fifth of the run:", ", ".join(f"{each:.1f}" for each in fifths))
    faults = {
        f"These requests went wrong: {wrong[:20]}.": wrong,
        "Abandoned answers were written to their end.": dropped < 0.9 * fates["abandoned"],
        "Some are still running.": seen["foredraft_running"] + seen["foredraft_waiting"],
        "Memory grew after the first two fifths.": fifths[4] > 1.03 * fifths[2],
    }
    return [fault for fault, found in faults.items() if found]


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
        if faults := soak(args.model or folder, args.requests, args.clients):
            raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
