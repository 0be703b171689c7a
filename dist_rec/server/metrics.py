"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
    generate_latest,
)

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self, replica: str | None) -> None:
        """`replica` labels every series, for servers that share one address."""
        self.labels = {"replica": replica} if replica else {}
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("dist_rec_requests", "Requests answered", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "dist_rec_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=own
        )
        self.batches = Histogram("dist_rec_batch_size", "Requests in a batch", buckets=_SIZES, registry=own)
        self.waiting = Gauge("dist_rec_waiting_requests", "Requests that wait for the model", registry=own)
        self.versions = Counter(
            "dist_rec_versions", "New versions, taken or refused", ["outcome"], registry=own
        )
        self.model = Info("dist_rec_model", "The model that is served", registry=own)

    def text(self, name: str, version: str) -> bytes:
        self.model.info({"name": name, "version": version})
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            metric.samples = [
                sample._replace(labels=sample.labels | self.labels) for sample in metric.samples
            ]
            yield metric
