"""Plain decoding while another process keeps one core busy, and the pool's cost when idle."""

import statistics
import subprocess
import sys
import time

from harness import DEFAULT_DRAFT

from foredraft import LLM


def speed(llm: LLM) -> float:
    return llm.generate("1, 2, 3, 4,", raw=True, max_tokens=64).stats.tokens_per_second


def main() -> None:
    llm = LLM(DEFAULT_DRAFT, draft="none")
    shares = []
    for _ in range(5):
        alone = speed(llm)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                shares.append(speed(llm) / alone)
            finally:
                hog.kill()
    print(f"Beside a busy process: {statistics.median(shares):.2f} of the speed")
    started = time.process_time()
    time.sleep(2)
    print(f"Idle for two seconds: {(time.process_time() - started) * 1e3:.1f} ms of CPU time")


if __name__ == "__main__":
    main()
