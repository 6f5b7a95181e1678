"""The processes in which llguidance runs. This file is a script, and imports nothing of Foredraft.

A grammar can overflow llguidance's stack or allocate without end, when it is compiled or at any
later token. So it runs only here, where the kernel ends a process that exceeds its limits.

    tokenizer -- forks --> compiled grammar -- forks --> one request's matchers

A fork shares the work of its parent. Each process gets a socket for every child or matcher that it
is to make, and ends when its own socket is closed. A reply is a JSON line, and then a token mask.
"""

import json
import os
import resource
import selectors
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_NICENESS = 10  # Slow grammars get the time that the model leaves.


def load_tokenizer(control: Connection) -> None:
    message = json.loads(control.recv_bytes())
    try:
        tokenizer = LLTokenizer(**message)
    except ValueError as error:
        return _reply(control, error=str(error))
    del message
    _reply(control, end_tokens=tokenizer.eos_tokens)
    return _fork_on_request(control, lambda own: compile_grammar(own, tokenizer))


def compile_grammar(control: Connection, tokenizer: LLTokenizer) -> None:
    message = json.loads(control.recv_bytes())
    before = _limit_growth(message["bytes"])
    with _cpu_limit(message["seconds"]):
        quiet = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, message["grammar"], log_level=0, limits=quiet)
        matcher.compute_bitmask()  # Some grammars prove too large only now.
    if matcher.is_error():
        return _reply(control, error=matcher.get_error())
    _reply(control, bytes=_size() - before)
    return _fork_on_request(control, lambda own: run_matchers(own, matcher))


def run_matchers(control: Connection, compiled: LLMatcher) -> None:
    limits = json.loads(control.recv_bytes())
    _limit_growth(limits["bytes"])
    os.nice(_NICENESS)
    selector = selectors.DefaultSelector()
    selector.register(control, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is control:
                if (fresh := _next_socket(control)) is None:
                    return
                selector.register(fresh, selectors.EVENT_READ, (fresh, compiled.deep_copy()))
                continue
            connection, matcher = key.data
            try:
                with _cpu_limit(limits["seconds"]):
                    _handle_query(connection, matcher, **json.loads(connection.recv_bytes()))
            except (EOFError, OSError):
                selector.unregister(connection)
                connection.close()


def _handle_query(
    connection: Connection, matcher: LLMatcher, back: int, tokens: list[int], want: str
) -> None:
    if back:
        matcher.rollback(back)
    consumed = matcher.try_consume_tokens(tokens) if tokens else 0
    mask, forced = b"", None
    if consumed == len(tokens) and want == "mask":
        mask = matcher.compute_bitmask()
    elif consumed == len(tokens) and not matcher.is_stopped():
        forced = matcher.compute_ff_tokens()
    if matcher.is_error():
        _reply(connection, error=matcher.get_error())
    else:
        _reply(connection, mask, consumed=consumed, forced=forced)


def _reply(connection: Connection, mask: bytes = b"", **fields: Any) -> None:
    connection.send_bytes(json.dumps(fields).encode() + b"\n" + mask)


def _fork_on_request(control: Connection, run: Callable[[Connection], None]) -> None:
    while own := _next_socket(control):
        with own, suppress(OSError):  # Without a child, the caller finds its socket closed.
            if os.fork() == 0:
                try:
                    control.close()
                    run(own)
                finally:
                    os._exit(0)
    # This returns when the last child has ended. An orphan might never be reaped in a container.
    with suppress(ChildProcessError):
        os.wait()


def _next_socket(control: Connection) -> Connection | None:
    with socket.socket(fileno=os.dup(control.fileno())) as channel, suppress(OSError):
        for descriptor in socket.recv_fds(channel, 1, 1)[1]:
            return Connection(descriptor)
    return None


def _size() -> int:
    return psutil.Process().memory_info().vms


def _limit_growth(allowed: int) -> int:
    """Returns the current size."""
    size, (_, hard) = _size(), resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError, OSError):  # The hard limit is lower, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (size + allowed, hard))
    with suppress(OSError):  # If memory runs out all the same, Linux ends this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    return size


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """In CPU time, so that a busy machine refuses nothing that an idle one takes."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that drains still needs its workers.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPROF})
    load_tokenizer(Connection(int(sys.argv[1])))
