"""The server as a Ray Serve deployment."""

from collections.abc import Callable, Sequence
from ipaddress import ip_address
from typing import Any

import ray
from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Metric
from ray import serve

from foredraft.core.errors import ForedraftError, ModelError, gist
from foredraft.server.app import Service
from foredraft.server.config import DeploymentConfig, ServerConfig
from foredraft.server.models import ServedModel
from foredraft.server.replica_reports import ReplicaReports

APPLICATION = "foredraft"

_HEALTH_CHECK_SECONDS = 2
_DRAIN_SECONDS = 3600
# Ray passes this many more requests to a full replica, so that they get a 429 in OpenAI's format.
_OVERFLOW_REQUESTS = 64


def deploy(
    load: Callable[[], Sequence[ServedModel]], config: ServerConfig, deployment: DeploymentConfig
) -> None:
    """Returns when the replicas are ready."""
    scaling = {
        "min_replicas": deployment.replicas,
        "max_replicas": deployment.max_replicas,
        "target_ongoing_requests": deployment.target_load,
        "upscale_delay_s": 10,
    }
    reports: Any = ray.remote(num_cpus=0, max_restarts=-1)(ReplicaReports).remote()
    application = serve.deployment(
        serve.ingress()(Replica),
        autoscaling_config=scaling,
        ray_actor_options={"num_cpus": deployment.cpus, "num_gpus": deployment.gpus},
        max_ongoing_requests=config.max_batch + config.max_queue + _OVERFLOW_REQUESTS,
        max_queued_requests=config.max_queue + _OVERFLOW_REQUESTS,
        max_constructor_retry_count=2,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
    ).bind(load, config, reports)
    try:
        serve.run(application, name=APPLICATION)
    except RuntimeError as error:
        raise ray.get(reports.startup_error.remote()) or ModelError(
            f"The replicas did not start: {gist(error)}. See Ray's logs, in serve/."
        ) from error


class Replica:
    def __init__(
        self, load: Callable[[], Sequence[ServedModel]], config: ServerConfig, reports: Any
    ) -> None:
        node = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        if ip_address(node).is_loopback:
            _bind_grpc_to(f"[{node}]:0" if ":" in node else f"{node}:0")
        try:
            self._service, self._reports = Service(load(), config), reports
        except ForedraftError as error:
            ray.get(reports.set_startup_error.remote(error))  # Ray would only log it.
            raise
        self._name = serve.get_replica_context().replica_id.unique_id

    def __serve_build_asgi_app__(self) -> FastAPI:
        registry = CollectorRegistry()
        registry.register(self)
        return self._service.app(registry)

    async def check_health(self) -> None:
        await self._service.health()
        self._report_metrics()

    def collect(self) -> list[Metric]:
        """Every replica's metrics, since a scrape reaches just one of them."""
        self._report_metrics()
        families: list[Metric] = ray.get(self._reports.metrics.remote(), timeout=10)
        return families

    def _report_metrics(self) -> None:
        self._reports.set_metrics.remote(self._name, list(self._service.metrics.registry.collect()))


def _bind_grpc_to(address: str) -> None:
    """Once a replica is built, Ray opens a gRPC port for it on every interface, with no setting."""
    from ray.serve._private import replica  # noqa: PLC2701

    internals: Any = replica
    add_port = internals.add_port_to_grpc_server
    internals.add_port_to_grpc_server = lambda server, _: add_port(server, address)
