"""Starts servers on loopback, for the benchmarks that load them."""

import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from openai import DefaultHttpxClient, OpenAI

FOREDRAFT = (sys.executable, "-m", "foredraft", "serve")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    client: OpenAI

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=30) as response:
            return str(response.read().decode())


@contextmanager
def started(command: Sequence[str], quiet: bool = False) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, sink = f"http://127.0.0.1:{port}", subprocess.DEVNULL if quiet else None
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    direct = DefaultHttpxClient(trust_env=False)
    with (
        subprocess.Popen(command, stdout=sink, stderr=sink) as process,
        OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct) as client,
    ):
        try:
            server = Server(url, process.pid, client)
            while not _ready(server):
                if process.poll() is not None:
                    raise SystemExit(f"This did not start: {shlex.join(command)}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def _ready(server: Server) -> bool:
    try:
        return bool(server.get("/health"))
    except OSError:
        return False
