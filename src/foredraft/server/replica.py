"""The server as a Ray Serve deployment."""

import time
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

import ray
from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Metric
from ray import serve

from foredraft.core.errors import ForedraftError, ModelError, gist
from foredraft.server.app import Policy, Service
from foredraft.server.models import Served

if TYPE_CHECKING:
    from foredraft.server.cluster import Fleet

APPLICATION = "foredraft"

_CHECK_SECONDS = 2
_FORGET_SECONDS = 30
_DRAIN_SECONDS = 3600
_SPARE = 64  # Ray lets these through to a full replica, so that it refuses them in OpenAI's shape.


def deploy(load: Callable[[], Sequence[Served]], policy: Policy, fleet: "Fleet") -> None:
    """Returns when the replicas are ready."""
    scaling = {
        "min_replicas": fleet.replicas,
        "max_replicas": fleet.max_replicas,
        "target_ongoing_requests": fleet.target_load,
        "upscale_delay_s": 10,
    }
    board: Any = ray.remote(num_cpus=0, max_restarts=-1)(Board).remote()
    application = serve.deployment(
        serve.ingress()(Replica),
        autoscaling_config=scaling,
        ray_actor_options={"num_cpus": fleet.cpus, "num_gpus": fleet.gpus},
        max_ongoing_requests=policy.max_batch + policy.max_queue + _SPARE,
        max_queued_requests=policy.max_queue + _SPARE,
        max_constructor_retry_count=2,
        health_check_period_s=_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
    ).bind(load, policy, board)
    try:
        serve.run(application, name=APPLICATION)
    except RuntimeError as error:
        raise ray.get(board.complaint.remote()) or ModelError(
            f"The replicas did not start: {gist(error)}. Ray's logs, in serve/, say why."
        ) from error


class Replica:
    def __init__(self, load: Callable[[], Sequence[Served]], policy: Policy, board: Any) -> None:
        node = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        if ip_address(node).is_loopback:
            _confine(f"[{node}]:0" if ":" in node else f"{node}:0")
        try:
            self._service, self._board = Service(load(), policy), board
        except ForedraftError as error:
            ray.get(board.complain.remote(error))  # Ray would bury it in its logs.
            raise
        self._name = serve.get_replica_context().replica_id.unique_id

    def __serve_build_asgi_app__(self) -> FastAPI:
        registry = CollectorRegistry()
        registry.register(self)
        return self._service.app(registry)

    async def check_health(self) -> None:
        await self._service.health()
        self._post()

    def collect(self) -> list[Metric]:
        """Every replica's figures, since a scrape reaches just one of them."""
        self._post()
        families: list[Metric] = ray.get(self._board.read.remote(), timeout=10)
        return families

    def _post(self) -> None:
        self._board.post.remote(self._name, list(self._service.metrics.registry.collect()))


def _confine(address: str) -> None:
    """Once a replica is built, Ray opens a gRPC port for it on every interface, with no setting."""
    from ray.serve._private import replica  # noqa: PLC2701

    internals: Any = replica
    add_port = internals.add_port_to_grpc_server
    internals.add_port_to_grpc_server = lambda server, _: add_port(server, address)


class Board:
    """What replicas tell: their latest metrics, or why one could not start."""

    def __init__(self) -> None:
        self._posts: dict[str, tuple[float, list[Metric]]] = {}
        self._complaint: ForedraftError | None = None

    def complain(self, error: ForedraftError) -> None:
        self._complaint = error

    def complaint(self) -> ForedraftError | None:
        return self._complaint

    def post(self, replica: str, families: list[Metric]) -> None:
        now = time.monotonic()
        recent = {
            name: post for name, post in self._posts.items() if now - post[0] < _FORGET_SECONDS
        }
        self._posts = {**recent, replica: (now, families)}

    def read(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for replica, (_, families) in self._posts.items():
            for family in families:
                blank = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, blank).samples += [
                    sample._replace(labels={**sample.labels, "replica": replica})
                    for sample in family.samples
                ]
        return list(merged.values())
