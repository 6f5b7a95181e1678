"""This process's end of a socket to a worker. `worker.py` describes the other end."""

import json
import math
import os
import re
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from foredraft.core.errors import GrammarError, gist, shown


class WorkerEndedError(GrammarError):
    """The worker exceeded a limit, or llguidance crashed."""

    def __init__(self, reason: str = "it is too complex for the time and memory allowed") -> None:
        super().__init__(reason)


class Channel:
    """Closing or dropping it ends the worker."""

    def __init__(self, own: socket.socket) -> None:
        own.setblocking(True)
        self._connection = Connection(own.detach())
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)

    @classmethod
    def to_new_worker(cls) -> "Channel":
        ours, theirs = _socket_pair()
        with theirs:
            script, descriptor = Path(__file__).with_name("worker.py"), theirs.fileno()
            path = os.pathsep.join(filter(os.path.isabs, map(str, sys.path)))
            process = subprocess.Popen(
                [sys.executable, "-P", script, str(descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # llguidance's crash messages quote the grammar.
                env=os.environ | {"PYTHONPATH": path},
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C at the terminal is not for it.
            )
        threading.Thread(target=process.wait, name="foredraft-reaper", daemon=True).start()
        return cls(ours)

    def branch(self) -> "Channel":
        """Opens a channel to a new child process or matcher of this worker."""
        ours, theirs = _socket_pair()
        channel, own = Channel(ours), socket.socket(fileno=os.dup(self._connection.fileno()))
        with theirs, own, _detecting_exit():
            own.setblocking(True)
            socket.send_fds(own, [b"+"], [theirs.fileno()])
        return channel

    def send(self, **fields: Any) -> None:
        with _detecting_exit():
            self._connection.send_bytes(json.dumps(fields).encode())

    def is_readable(self, seconds: float = 0) -> bool:
        """Whether there is a reply, or the worker has ended."""
        return bool(self._poller.poll(None if seconds == math.inf else 1000 * seconds))

    def receive(self) -> tuple[dict[str, Any], bytes]:
        with _detecting_exit():
            line, _, mask = self._connection.recv_bytes().partition(b"\n")
        if "error" in (fields := json.loads(line)):
            raise GrammarError(_reason(fields["error"]))
        return fields, mask

    def close(self) -> None:
        self._connection.close()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Blocking, even if the program has set a default timeout."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(True)
    return ours, theirs


@contextmanager
def _detecting_exit() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise WorkerEndedError from None


def _reason(message: str) -> str:
    """Without llguidance's state, and without the lines of our grammar that it quotes."""
    if found := re.search(r"regex parse error:\n *(.*)\n(?s:.*?)^error: (.*)", message, re.M):
        return f"{found[2]}, in the pattern {shown(found[1])}"
    message = re.split(r"\n(?: *\d+ \||<)", message)[0]
    return gist(
        ValueError(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message))
    )
