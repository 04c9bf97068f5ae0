"""Moving keep-alive connections away from a worker that has more uploads than inference threads.

The workers share one listening socket, and whichever accepts a connection keeps it. So with a few long-lived
connections, such as a proxy's or a client's pool, one worker can have a queue while another is idle.
"""

import math
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from voxkin.service.uploads import UploadLimiter

# When every worker has a queue, reconnecting gains nothing, so it must be rare.
MIN_CLOSE_INTERVAL_SECONDS = 0.1


class ConnectionBalancingMiddleware:
    """Adds `Connection: close` to a response, so that any worker can accept the client's next connection."""

    def __init__(self, app: ASGIApp, upload_limiter: UploadLimiter, inference_threads: int) -> None:
        self._app = app
        self._upload_limiter = upload_limiter
        self._inference_threads = inference_threads
        self._last_close_time = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_queued = self._upload_limiter.pending_requests >= self._inference_threads

        async def send_with_close(message: Message) -> None:
            # An error can precede the end of the upload, and closing then could discard the response.
            is_success = message["type"] == "http.response.start" and message["status"] == 200
            if is_success and time.monotonic() >= self._last_close_time + MIN_CLOSE_INTERVAL_SECONDS:
                self._last_close_time = time.monotonic()
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send_with_close if is_queued else send)
