"""How long a short request takes alone, and just after another client has sent a heavy one."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import openai
from servers import FOREDRAFT, Server, started

_HEAD_START_SECONDS = 0.5
_PATTERN = {"type": "string", "pattern": "^[bc]{3}" + "a?" * 30000 + "$"}
_CASES: dict[str, dict[str, Any]] = {
    "nothing": {"prompt": "Hi"},
    "long": {"prompt": "word " * 8000},
    "longer": {"prompt": "word " * 16000},
    "pattern": {
        "prompt": "Hi",
        "n": 16,
        "response_format": {"type": "json_schema", "json_schema": {"schema": _PATTERN}},
    },
}


def seconds(server: Server, timeout: float, **fields: Any) -> float:
    began, body = time.perf_counter(), {"max_tokens": 8, "min_tokens": 8, **fields}
    with suppress(openai.BadRequestError, openai.APITimeoutError):
        server.client.post("/completions", cast_to=object, body=body, options={"timeout": timeout})
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--behind", nargs="+", choices=list(_CASES), required=True)
    parser.add_argument("--patience", type=float, default=10, help="The other client's timeout.")
    given = parser.parse_args()
    command = [*FOREDRAFT, "--model", given.model, "--prefix-cache-mb", "0"]
    with started(command, quiet=True) as server, ThreadPoolExecutor(1) as other:
        seconds(server, 60, prompt="Warm up")
        for name in given.behind:
            heavy = other.submit(seconds, server, given.patience, **_CASES[name])
            time.sleep(_HEAD_START_SECONDS)
            short = seconds(server, 600, prompt="Good morning")
            print(f"behind {name}: {short:.2f} s; the other ended after {heavy.result():.2f} s")
            time.sleep(_HEAD_START_SECONDS)


if __name__ == "__main__":
    main()
