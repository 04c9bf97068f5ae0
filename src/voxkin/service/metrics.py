"""Prometheus metrics and the request log. Neither contains a speaker name."""

import logging
import os
import time

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Names the directory through which worker processes aggregate their metrics.
METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
SECURITY_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
POLLED_ROUTES = ("health", "ready", "metrics")  # which are logged only when they fail

logger = logging.getLogger(__name__)


class ServiceMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.requests = Counter(
            "voxkin_requests", "Responses by route and status.", ["route", "status"], registry=self._registry
        )
        self.request_seconds = Histogram(
            "voxkin_request_seconds", "Request latency in seconds.", ["route"], registry=self._registry
        )
        self.decisions = Counter(
            "voxkin_decisions", "Decisions by action.", ["action", "decision"], registry=self._registry
        )

    def render_text(self) -> bytes:
        """Return the metrics of all of this host's workers, in the Prometheus text format."""
        if METRICS_DIRECTORY_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        aggregate_registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(aggregate_registry)  # type: ignore[no-untyped-call]
        return generate_latest(aggregate_registry)


class MetricsMiddleware:
    """Counts, times and logs each response, and adds `SECURITY_HEADERS` to it."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        status = 500  # if the application raises before it starts a response

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *SECURITY_HEADERS]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            if scope["type"] == "http":
                route_name = getattr(scope.get("route"), "name", "other")
                self._metrics.requests.labels(route_name, status).inc()
                seconds = time.perf_counter() - start_time
                self._metrics.request_seconds.labels(route_name).observe(seconds)
                if status != 200 or route_name not in POLLED_ROUTES:
                    fields = {"route": route_name, "status": status, "seconds": round(seconds, 4)}
                    logger.info("request", extra={"fields": fields})
