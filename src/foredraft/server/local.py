"""Serves from this process."""

import logging
import signal
import socket
from ipaddress import ip_address

import uvicorn

from foredraft.core.errors import InputError, gist, shown
from foredraft.server.app import Service

log = logging.getLogger("foredraft")


def bound(host: str, port: int) -> socket.socket:
    """Taken before the model loads, so that a busy port costs no wait. It does not listen yet."""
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


def announce(host: str, port: int, keyed: bool) -> None:
    if not keyed and not ip_address(host).is_loopback:
        log.warning("Anyone who can reach this port can use the model. Set --api-key to stop that.")
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("Serving at %s, with OpenAI's API at %s/v1", url, url)


def run(service: Service, listener: socket.socket, keyed: bool) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests in hand are answered."""
    config = uvicorn.Config(
        service.app(),
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than clients and balancers keep an idle connection.
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it is done, which would make a clean exit look killed.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    announce(host, port, keyed)
    server.run([listener])
