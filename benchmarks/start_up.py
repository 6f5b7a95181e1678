"""Seconds from `foredraft generate` to its first token, in a fresh process each time.

The first run has an empty cache folder. The model's file is in the system's page cache if it has
been read lately. A chat's time includes the prefill of its template.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024  # Bytes.


def timed(command: list[str], cache: str) -> tuple[float, float, float, float]:
    """Seconds to the first output. Then, to the exit: user and system seconds, and peak MB."""
    variables = {name: v for name, v in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=variables | {"FOREDRAFT_CACHE": cache},
        )
        assert process.stdout
        with process.stdout:
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read().decode(errors="replace"))
    return seconds, usage.ru_utime, usage.ru_stime, usage.ru_maxrss * _PEAK_UNIT / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft", default="none")
    parser.add_argument("--runs", type=int, default=5, help="after the first; it gives the median")
    args = parser.parse_args()
    command = [sys.executable, "-m", "foredraft", "generate", "Hi", "--max-tokens", "1"]
    command += ["--model", args.model, "--draft", args.draft]

    def row(name: str, runs: list[tuple[float, ...]]) -> None:
        seconds, user, system, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:16}{seconds:13.2f}{user:8.2f}{system:8.2f}{peak:9.0f}", flush=True)

    print(f"{'':16}  first token    user  system  peak MB")
    with tempfile.TemporaryDirectory() as cache:
        row("raw, first run", [timed([*command, "--raw"], cache)])
        row("raw, later", [timed([*command, "--raw"], cache) for _ in range(args.runs)])
        row("chat, later", [timed(command, cache) for _ in range(args.runs)])


if __name__ == "__main__":
    main()
