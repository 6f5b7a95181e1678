"""A real Ray instance, on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

import psutil
from grammar.hostile import has_ended
from server.hosting import HELLO, command, streamed_text, until

SHORT, LONG = 500, 2000  # Tokens: enough to outlast a kill, and a graceful shutdown.
POLL_SECONDS = 0.5  # A scrape of /metrics passes through three of Ray's processes.


def family(process):
    """The command line and the sockets of each process that the command has started."""
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            yield child, " ".join(child.cmdline()), child.net_connections()


def replicas(process):
    return [child for child, title, _ in family(process) if "ServeReplica" in title]


def is_loopback(address):
    address = ip_address(address.ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_two_replicas_outlive_the_death_of_one_and_drain_on_sigterm(endless, oracle, tmp_path):
    wanted = {count: oracle.chat(HELLO, max_tokens=count).text for count in (24, SHORT, LONG)}
    flags = ["--model", endless, "--name", "tiny", "--replicas", 2]
    with command(tmp_path / "log", *flags) as (host, process):

        def serving():
            started = (s for s in host.samples() if s.name == "foredraft_running")
            return {sample.labels["replica"]: sample.value for sample in started}

        assert host.send("GET", "/health")[0] == host.send("GET", "/")[0] == 200
        assert host.send("POST", "/v1/completions", b" " * 2**24)[0] == 413
        before = until(lambda: len(serving()) == 2 and serving(), interval=POLL_SECONDS)
        for _, title, sockets in family(process):
            assert "dashboard.py" not in title
            assert all(is_loopback(end) for s in sockets for end in (s.laddr, s.raddr) if end), (
                title
            )

        host.stream(max_tokens=8000).close()
        until(lambda: host.metric("requests_total", status="499"), interval=POLL_SECONDS)

        def read(stream):
            """A stream that is cut short must not look whole."""
            with suppress(Exception):
                return streamed_text(stream)

        victim, _ = replicas(process)
        with ThreadPoolExecutor(6) as pool:
            streams = list(pool.map(lambda _: host.stream(max_tokens=SHORT), range(6)))
            victim.kill()
            texts = list(pool.map(read, streams))
        assert set(texts) == {wanted[SHORT], None}

        retrying = host.client.with_options(max_retries=2).chat.completions
        for _ in range(10):
            reply = retrying.create(model="tiny", messages=HELLO, max_tokens=24)
            assert reply.choices[0].message.content == wanted[24]
        until(lambda: serving().keys() - before.keys(), 120, POLL_SECONDS)

        last, started = host.stream(max_tokens=LONG), [c for c, *_ in family(process)]
        process.terminate()
        assert streamed_text(last) == wanted[LONG]
        assert process.wait(60) == 0
        until(lambda: all(map(has_ended, started)), interval=POLL_SECONDS)
