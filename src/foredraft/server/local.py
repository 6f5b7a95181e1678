"""Serves from this process, with uvicorn."""

import asyncio
import logging
import signal
import socket
import time
from ipaddress import ip_address

import uvicorn

from foredraft.core.errors import InputError, gist, shown
from foredraft.server import limits
from foredraft.server.app import Service

_WATCH_SECONDS = 0.25

log = logging.getLogger("foredraft")


class Server(uvicorn.Server):
    """uvicorn closes a connection only once all its bytes are sent, which may be never."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().serve(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_clients(self) -> None:
        unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # How many bytes, and since when.
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now, before, unsent = time.monotonic(), unsent, {}
            limit = limits.SHUTDOWN_STALL_SECONDS if self.should_exit else limits.STALL_SECONDS
            for transport in [each.transport for each in self.server_state.connections]:
                if size := transport.get_write_buffer_size():
                    known, since = before.get(transport, (0, now))
                    unsent[transport] = size, since = size, since if size == known else now
                    if now - since > limit:
                        transport.abort()


def bind(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a busy port fails fast. It does not listen yet."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Port {port} of {shown(host)} cannot be used: {gist(error)}. Pick another --port, or "
            "a --host that is an address of this machine."
        ) from error
    return listener


def log_address(host: str, port: int, has_api_key: bool) -> None:
    if not has_api_key and not ip_address(host).is_loopback:
        log.warning("Anyone who can reach this port can use the model. Set --api-key to stop that.")
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("Serving at %s, with OpenAI's API at %s/v1", url, url)


def run(service: Service, listener: socket.socket, has_api_key: bool) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    config = uvicorn.Config(
        service.app(),
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than clients and balancers keep an idle connection.
    )
    server = Server(config)
    # uvicorn raises the signal again once it is done, which would make a clean exit look killed.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    log_address(host, port, has_api_key)
    server.run([listener])
