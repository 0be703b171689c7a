"""The server's Prometheus metrics."""

import os
from collections.abc import Iterable, Iterator
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
    generate_latest,
    values,
)
from prometheus_client.multiprocess import MultiProcessCollector

from dist_rec.server.peers import Peers

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self, replica: str | None, peers: Peers | None = None) -> None:
        """`replica` labels every series, for servers that share one address. Those of `peers` are summed."""
        self.labels = {"replica": replica} if replica else {}
        self.peers = peers
        self.registry = CollectorRegistry()
        own: CollectorRegistry | None = self.registry
        if peers:
            # The library reads this variable when it is imported, which was before the workers were forked.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(peers.folder)
            values.ValueClass = values.MultiProcessValue(lambda: peers.number)
            MultiProcessCollector(self.registry)
            own = None
        self.requests = Counter("dist_rec_requests", "Requests answered", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "dist_rec_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=own
        )
        self.batches = Histogram("dist_rec_batch_size", "Requests in a batch", buckets=_SIZES, registry=own)
        self.waiting = Gauge(
            "dist_rec_waiting_requests",
            "Requests that wait for the model",
            registry=own,
            multiprocess_mode="livesum",
        )
        self.versions = Counter(
            "dist_rec_versions", "New versions, taken or refused", ["outcome"], registry=own
        )
        self.model = Info("dist_rec_model", "The model that is served", registry=self.registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self.requests.labels(route, status).inc()
        self.seconds.labels(route).observe(seconds)

    def text(self, name: str, version: str) -> bytes:
        self.model.info({"name": name, "version": version})
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for metrics, labels in self._sources():
            for metric in metrics:
                samples = [sample._replace(labels=sample.labels | labels) for sample in metric.samples]
                metric.samples = []
                families.setdefault(metric.name, metric).samples.extend(samples)
        return families.values()

    def _sources(self) -> Iterator[tuple[Iterable[Metric], dict[str, str]]]:
        """Yield metrics with their further labels. Each worker has its own series of CPU and memory."""
        yield self.registry.collect(), self.labels
        if not self.peers:
            yield ProcessCollector(registry=None).collect(), self.labels
            return
        pids = {number: status.pid for number, status in self.peers.others().items()}
        for number, pid in sorted((pids | {self.peers.number: os.getpid()}).items()):
            yield ProcessCollector(pid=partial(int, pid), registry=None).collect(), {"worker": str(number)}
