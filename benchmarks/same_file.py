"""Foredraft against llama.cpp on one GGUF file: plain decoding, prefill and peak memory.

In each round, llama-bench runs with and without flash attention, and then we do the same work: a
prefill of random tokens, and decoding from an empty context. Its better setting counts.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

from foredraft import LLM
from foredraft.api.llm import runner_of
from foredraft.core.machine import usable_cores

PREFILL, DECODE = 256, 32


def their_speeds(command: list[str]) -> tuple[float, float]:
    output = subprocess.run([*command, "-fa", "on,off"], capture_output=True, check=True).stdout
    runs = json.loads(output)
    return (
        max(run["avg_ts"] for run in runs if run["n_gen"]),
        max(run["avg_ts"] for run in runs if run["n_prompt"]),
    )


def our_speeds(llm: LLM) -> tuple[float, float]:
    prompt = random.choices(range(runner_of(llm).target.vocabulary), k=PREFILL)
    decode = llm.generate(prompt[:1], min_tokens=DECODE, max_tokens=DECODE, temperature=0).stats
    prefill = llm.generate(prompt, max_tokens=1, temperature=0).stats
    return decode.tokens_per_second, PREFILL / prefill.prefill_seconds


def peak_megabytes(command: list[str]) -> float:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--bench", required=True, help="the llama-bench program")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    theirs = [args.bench, "-m", str(args.file), "-t", str(usable_cores()), "-r", "1", "-o", "json"]
    theirs += ["-p", str(PREFILL), "-n", str(DECODE)]
    ours = [sys.executable, "-m", "foredraft", "generate", " one" * PREFILL, "--raw"]
    ours += ["--model", str(args.file), "--draft", "none", "--kv-cache", "float16"]
    ours += ["--min-tokens", str(DECODE), "--max-tokens", str(DECODE)]

    # First, since a child's peak is never below that of the process that started it.
    our_peak = peak_megabytes(ours)
    mapped, read = (peak_megabytes([*theirs, "-lm", mode]) for mode in ("mmap", "none"))
    print(f"Peak MB: ours {our_peak:.0f}, llama.cpp {mapped:.0f}, and {read:.0f} without mmap")

    llm = LLM(str(args.file), draft="none", kv_cache="float16", prefix_cache_mb=0)
    our_speeds(llm)  # llama-bench warms up too.
    rounds = [(their_speeds(theirs), our_speeds(llm)) for _ in range(args.rounds)]
    for index, work in enumerate(("Decoding", "Prefill")):
        peer, own = ([speeds[side][index] for speeds in rounds] for side in (0, 1))
        ratios = [a / b for a, b in zip(own, peer, strict=True)]
        print(
            f"{work}, tokens/s: ours {statistics.median(own):.1f}, "
            f"llama.cpp {statistics.median(peer):.1f}, ratio {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
