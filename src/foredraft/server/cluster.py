"""Starts or joins a Ray cluster, and keeps a deployment on it."""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from threading import Event
from typing import Any
from unittest.mock import DEFAULT, patch

from foredraft.core.errors import InputError, gist, shown
from foredraft.server.config import DeploymentConfig, ServerConfig
from foredraft.server.local import log_address
from foredraft.server.models import ServedModel

_QUIET: dict[str, Any] = {"logging_level": logging.WARNING, "log_to_driver": False}


def run(
    load: Callable[[], Sequence[ServedModel]],
    config: ServerConfig,
    deployment: DeploymentConfig,
    host: str,
    port: int,
) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    if deployment.address is None:
        start_private_ray(deployment.cpus * deployment.max_replicas)
    else:
        _join(deployment.address)
    # Only now, since Ray reads its environment when it is imported.
    import ray
    from ray import serve

    from foredraft.server.replica import APPLICATION, deploy

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
        deploy(load, config, deployment)
        stopped = Event()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        log_address(host, port, config.api_key is not None)
        stopped.wait()
    finally:
        serve.delete(APPLICATION)
        ray.shutdown()


def start_private_ray(cpus: int) -> None:
    """Starts a Ray instance that uses only loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this holds on Linux too. Ray would find its address by a route to 8.8.8.8.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private.node import Node  # noqa: PLC2701

    # ray.init has no setting for these processes, and this instance needs none of them. With the
    # dashboard and usage statistics off, the API server only probes the clouds' metadata addresses.
    # The autoscaler's monitor adds nodes, and the log monitor forwards logs to the driver.
    unused = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), DEFAULT)
    with patch.multiple(Node, **unused):
        ray.init("local", num_cpus=cpus, include_dashboard=False, **_QUIET)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Ray cluster was found at {shown(address)}: {gist(error)}. Start one with `ray "
            "start --head`, or remove --ray-address."
        ) from error
