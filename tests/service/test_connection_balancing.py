"""Which responses close their connection, so that it can move to another worker."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support.environment import skip_or_fail

try:
    from voxkin.service import connection_balancing
except ImportError:
    connection_balancing = None


@pytest.fixture
def is_connection_closed(monkeypatch):
    """Return a function that sends a request to a worker with two inference threads."""
    if connection_balancing is None:
        skip_or_fail("needs the extra [server]")
    upload_limiter = SimpleNamespace()

    async def respond(scope, _receive, send):
        await send({"type": "http.response.start", "status": scope["status"], "headers": []})

    middleware = connection_balancing.ConnectionBalancingMiddleware(respond, upload_limiter, 2)

    def send_request(pending_requests, now, status=200):
        upload_limiter.pending_requests = pending_requests
        monkeypatch.setattr(connection_balancing, "time", SimpleNamespace(monotonic=lambda: now))
        headers = []

        async def record_headers(message):
            headers.extend(message["headers"])

        asyncio.run(middleware({"type": "http", "status": status}, None, record_headers))
        return (b"connection", b"close") in headers

    return send_request


def test_balancing_with_idle_thread_or_error_keeps_connection(is_connection_closed):
    assert not is_connection_closed(1, now=0)
    assert not is_connection_closed(2, now=1, status=413)


def test_balancing_with_busy_threads_closes_one_connection_per_interval(is_connection_closed):
    closed = [is_connection_closed(2, now) for now in (0, 0.05, 0.11, 0.2, 5)]
    assert closed == [True, False, True, False, True]
