"""The operator's settings for the server, and for its replicas on Ray."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerConfig:
    api_key: str | None = None
    max_batch: int = 32
    max_queue: int = 256
    warm_up: bool = False  # Whether idle time goes to building the n-gram table.


@dataclass(frozen=True)
class DeploymentConfig:
    replicas: int
    max_replicas: int
    target_load: int  # Requests in flight per replica, above which Ray adds replicas.
    cpus: int  # Per replica.
    gpus: int
    address: str | None  # Of a running cluster.
