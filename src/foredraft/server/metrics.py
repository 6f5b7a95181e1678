"""Prometheus metrics. None holds any of a request's text."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foredraft.core.results import Piece, Stats
from foredraft.server.models import ServedModel

_TTFT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_TPOT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
_MAX_DEPTH = 32  # Deeper draft tokens are counted at this depth.


class Metrics:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "foredraft", registry=registry)

        def seconds(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(name, text, (), "foredraft", "", "seconds", registry, buckets=buckets)

        schedulers = [model.runner.scheduler for model in models]
        waiting = Gauge("foredraft_waiting", "Sequences in the queue.", registry=registry)
        running = Gauge("foredraft_running", "Sequences in the batch.", registry=registry)
        waiting.set_function(lambda: sum(scheduler.waiting for scheduler in schedulers))
        running.set_function(lambda: sum(scheduler.running for scheduler in schedulers))

        self.requests = counter(
            "requests", "POST requests. 499: the client disconnected.", "status"
        )
        self.first_token = seconds("time_to_first_token", "Queue time included.", _TTFT_BUCKETS)
        self.per_token = seconds("time_per_token", "Per token after the first.", _TPOT_BUCKETS)
        self.prompt = counter("prompt_tokens", "Prompt tokens of finished sequences.")
        self.cached = counter("cached_tokens", "Of those, the ones from the prefix cache.")
        self.generated = counter("generated_tokens", "Generated tokens.")
        self.steps = counter("steps", "Steps that produced tokens, counted per sequence.")
        self.drafts = counter("drafts", "Of those, the ones that verified draft tokens.")
        self.drafted = counter("guesses", "Draft tokens of finished sequences.", "drafter")
        self.accepted = counter("accepted_guesses", "Of those, the accepted ones.", "drafter")
        self.tried_at = counter("depth_tried", "Steps that reached this draft depth.", "depth")
        self.accepted_at = counter("depth_accepted", "Steps that accepted at it.", "depth")

    def finished(self, stats: Stats) -> None:
        self.prompt.inc(stats.prompt_tokens)
        self.cached.inc(stats.cached_tokens)
        for name, drafter in stats.drafters.items():
            self.drafted.labels(name).inc(drafter.drafted)
            self.accepted.labels(name).inc(drafter.accepted)


class SequenceMetrics:
    """Times and counts one sequence, a step at a time."""

    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics, self._last, self._begun = metrics, arrived, False

    def step(self, pieces: Sequence[Piece]) -> None:
        metrics, now = self._metrics, time.perf_counter()
        if not self._begun:
            metrics.first_token.observe(now - self._last)
        for depth, piece in enumerate(pieces, 1):
            if self._begun:
                metrics.per_token.observe((now - self._last) / len(pieces))
            if piece.origin in ("guess", "correction"):
                metrics.tried_at.labels(min(depth, _MAX_DEPTH)).inc()
                metrics.accepted_at.labels(min(depth, _MAX_DEPTH)).inc(piece.origin == "guess")
        self._last, self._begun = now, True
        metrics.generated.inc(len(pieces))
        metrics.steps.inc()
        metrics.drafts.inc(pieces[0].origin != "plain")
        if result := pieces[-1].result:
            metrics.finished(result.stats)
