"""Starts or joins a Ray cluster, and keeps a deployment on it."""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any
from unittest.mock import patch

from foredraft.core.errors import InputError, gist, shown
from foredraft.server.app import Policy
from foredraft.server.local import announce
from foredraft.server.models import Served

_QUIET: dict[str, Any] = {"logging_level": logging.WARNING, "log_to_driver": False}


@dataclass(frozen=True)
class Fleet:
    replicas: int
    max_replicas: int
    target_load: int  # Requests in hand for each replica, above which more are started.
    cpus: int  # For each replica.
    gpus: int
    address: str | None  # Of a running cluster.


def run(
    load: Callable[[], Sequence[Served]], policy: Policy, fleet: Fleet, host: str, port: int
) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests in hand are answered."""
    if fleet.address is None:
        start_private_ray(fleet.cpus * fleet.max_replicas)
    else:
        _join(fleet.address)
    # Only now, since Ray reads its environment when it is imported.
    import ray
    from ray import serve

    from foredraft.server.replica import APPLICATION, deploy

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
        deploy(load, policy, fleet)
        stopped = Event()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        announce(host, port, policy.api_key is not None)
        stopped.wait()
    finally:
        serve.delete(APPLICATION)
        ray.shutdown()


def start_private_ray(cpus: int) -> None:
    """An instance that listens on loopback, and talks to nobody else."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this holds on Linux too. Ray would find its address by a route to 8.8.8.8.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private.node import Node  # noqa: PLC2701

    # With the dashboard and usage statistics off, Ray still starts this server, whose one job is
    # then to ask the clouds' metadata addresses where it runs. No setting prevents that.
    with patch.object(Node, "start_api_server"):
        ray.init("local", num_cpus=cpus, include_dashboard=False, **_QUIET)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Ray cluster answers at {shown(address)}: {gist(error)}. Start one with `ray "
            "start --head`, or leave out --ray-address."
        ) from error
