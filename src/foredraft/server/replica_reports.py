"""A Ray actor that collects from all replicas. It imports little, since it is its own process."""

import time

from prometheus_client import Metric

from foredraft.core.errors import ForedraftError

_EXPIRY_SECONDS = 30  # After which a silent replica's metrics are dropped.


class ReplicaReports:
    """Each replica's latest metrics, or the reason why one could not start."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, list[Metric]]] = {}
        self._startup_error: ForedraftError | None = None

    def set_startup_error(self, error: ForedraftError) -> None:
        self._startup_error = error

    def startup_error(self) -> ForedraftError | None:
        return self._startup_error

    def set_metrics(self, replica: str, families: list[Metric]) -> None:
        now = time.monotonic()
        recent = {name: r for name, r in self._latest.items() if now - r[0] < _EXPIRY_SECONDS}
        self._latest = {**recent, replica: (now, families)}

    def metrics(self) -> list[Metric]:
        """Of all replicas, with a `replica` label."""
        merged: dict[str, Metric] = {}
        for replica, (_, families) in self._latest.items():
            for family in families:
                blank = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, blank).samples += [
                    sample._replace(labels={**sample.labels, "replica": replica})
                    for sample in family.samples
                ]
        return list(merged.values())
