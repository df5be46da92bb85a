"""Counts and times HTTP requests, with the names, labels and buckets that vLLM has."""

from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram

from stanchion.server.exchange import Exchange

UNCOUNTED = frozenset({"/health", "/ping", "/ready", "/metrics", "/load", "/version", "/status"})
COARSE_BUCKETS = (0.1, 0.5, 1)
# fmt: off
FINE_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5,
                7.5, 10, 30, 60)
# fmt: on


class HttpMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._count = Counter(
            "http_requests", "HTTP requests", ["handler", "method", "status"], registry=registry
        )
        self._coarse = Histogram(
            "http_request_duration_seconds",
            "Headers to last byte, by route",
            ["handler", "method"],
            registry=registry,
            buckets=COARSE_BUCKETS,
        )
        self._fine = Histogram(
            "http_request_duration_highr_seconds",
            "Headers to last byte, in many buckets",
            registry=registry,
            buckets=FINE_BUCKETS,
        )

    def record(self, exchange: Exchange) -> None:
        if exchange.route in UNCOUNTED:
            return
        method = exchange.scope["method"]
        labels = exchange.route, method if method in HTTPMethod.__members__ else "OTHER"
        self._count.labels(*labels, f"{exchange.status // 100}xx").inc()
        self._coarse.labels(*labels).observe(exchange.seconds)
        self._fine.observe(exchange.seconds)
