"""Prometheus metrics. No label takes its value from a client or a worker."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "torchkiln_http_requests", "Requests answered.", ["method", "route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "torchkiln_http_request_seconds",
            "Time to answer.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.grpc_requests = Counter(
            "torchkiln_grpc_requests", "gRPC requests answered.", ["method", "status"], registry=registry
        )
        self.grpc_request_seconds = Histogram(
            "torchkiln_grpc_request_seconds",
            "Time to answer.",
            ["method"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.jobs = Counter("torchkiln_jobs", "Jobs ended.", ["kind", "status"], registry=registry)
        self.job_seconds = Histogram(
            "torchkiln_job_seconds", "Time out of the queue.", ["kind"], buckets=_SECONDS, registry=registry
        )
        self.verdicts = Counter(
            "torchkiln_verdicts", "Runs by parity verdict.", ["verdict"], registry=registry
        )
        self.running = Gauge("torchkiln_jobs_running", "Jobs that have a worker.", registry=registry)
        self.queued = Gauge("torchkiln_jobs_queued", "Jobs that wait for a worker.", registry=registry)
        self.stored_bytes = Gauge("torchkiln_stored_bytes", "Size of the stored files.", registry=registry)
        self.database_up = Gauge("torchkiln_database_up", "1 if the database can be read.", registry=registry)
