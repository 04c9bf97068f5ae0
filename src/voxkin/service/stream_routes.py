"""The WebSocket routes that verify live audio, and the route that reports a stream's result."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, WebSocket, WebSocketDisconnect
from fastapi.security.utils import get_authorization_scheme_param

from voxkin.service.dependencies import Context, ServiceContext, VerifyCaller, authorize_key
from voxkin.service.error_responses import HttpError, convert_to_http_error
from voxkin.service.routes import ERROR_RESPONSES
from voxkin.service.stream_attempt import STREAM_ID_PATTERN, StreamAttempt, StreamRequest
from voxkin.service.stream_protocols import (
    TWILIO_TOKEN_VARIABLE,
    TWILIO_URL_VARIABLE,
    PcmProtocol,
    StreamProtocol,
    TwilioConfig,
    TwilioProtocol,
)
from voxkin.store.audit import Caller
from voxkin.store.stream_results import StreamResult, find_stream_result

REQUEST_TIMEOUT_SECONDS = 10  # until the first message, which has the key
IDLE_TIMEOUT_SECONDS = 30  # without a block of audio
MAX_STREAM_SECONDS = 3600  # of audio, and of elapsed time
MAX_OPEN_STREAMS = 128  # for each worker
MAX_MESSAGE_BYTES = 1 << 20

NORMAL_CLOSE_CODE = 1000
POLICY_VIOLATION_CLOSE_CODE = 1008
ERROR_CLOSE_CODE_OFFSET = 4000  # added to the HTTP status, which gives a code in RFC 6455's private range

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)
logger = logging.getLogger(__name__)


class StreamLimiter:
    """Limits the number of one worker's streams. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.open_count = 0

    @contextmanager
    def reserve_stream(self) -> Iterator[None]:
        if self.open_count >= MAX_OPEN_STREAMS:
            message = f"this worker has {MAX_OPEN_STREAMS} open streams. Try again."
            raise HttpError(503, "busy", message, {"Retry-After": "1"})
        self.open_count += 1
        try:
            yield
        finally:
            self.open_count -= 1


@router.websocket("/streams", name="stream")
async def verify_pcm_stream(websocket: WebSocket) -> None:
    await _serve_connection(websocket, PcmProtocol(websocket))


@router.websocket("/twilio", name="twilio")
async def verify_twilio_stream(websocket: WebSocket) -> None:
    config = TwilioConfig.from_environment()
    if config is None or not config.is_valid_signature(websocket.headers.get("x-twilio-signature", "")):
        logger.warning(
            "A Twilio stream has no valid signature. Check %s and %s.",
            TWILIO_TOKEN_VARIABLE,
            TWILIO_URL_VARIABLE,
        )
        await websocket.close(POLICY_VIOLATION_CLOSE_CODE)  # before the handshake, this sends HTTP 403
        return
    await _serve_connection(websocket, TwilioProtocol(websocket))


@router.get("/streams/{stream_id}", name="stream_result")
async def get_stream_result(
    context: Context, _caller: VerifyCaller, stream_id: Annotated[str, Path(pattern=STREAM_ID_PATTERN)]
) -> StreamResult:
    """Return the current decision of a WebSocket stream. A stream with a challenge has the challenge's id."""

    def read_result() -> StreamResult | None:
        with context.challenge_verifier.open_tables() as tables:
            return find_stream_result(tables.connection, stream_id)

    result = await context.run_database_task(read_result)
    if result is None:
        raise HttpError(404, "unknown_stream", "no speech has been scored in a stream with this id.")
    return result


async def _serve_connection(websocket: WebSocket, protocol: StreamProtocol) -> None:
    context: ServiceContext = websocket.app.state.context
    limiter: StreamLimiter = websocket.app.state.stream_limiter
    close_code = NORMAL_CLOSE_CODE
    close_reason = ""
    await websocket.accept()
    try:
        async with _limit_time(
            REQUEST_TIMEOUT_SECONDS, _build_idle_error("request", REQUEST_TIMEOUT_SECONDS)
        ):
            request = await protocol.receive_request()
        caller = await authorize_key(context, request.key or _get_header_key(websocket), "verify")
        if not request.challenge and not context.text_independent:
            message = "'challenge' is missing. Pass the id from POST /v1/speakers/NAME/challenges."
            raise HttpError(422, "challenge_required", message)
        with limiter.reserve_stream():
            async with _open_attempt(context, request, caller) as attempt:
                await protocol.send_event("ready", id=attempt.id)
                async with _limit_time(MAX_STREAM_SECONDS, _build_too_long_error()):
                    await _verify_audio(context, protocol, attempt)
    except WebSocketDisconnect:
        return
    except Exception as error:
        http_error = convert_to_http_error(error)
        if http_error.status >= 500 and not isinstance(error, HttpError):
            logger.exception("A stream failed.")
        retry_after = (http_error.headers or {}).get("Retry-After")
        retry_fields = {"retry_after_seconds": int(retry_after)} if retry_after else {}
        await protocol.send_event("error", error=asdict(http_error.detail), **retry_fields)
        close_code = ERROR_CLOSE_CODE_OFFSET + http_error.status
        close_reason = http_error.detail.code
    with suppress(WebSocketDisconnect, RuntimeError):  # the client may have closed the connection first
        await websocket.close(close_code, close_reason)


@asynccontextmanager
async def _open_attempt(
    context: ServiceContext, request: StreamRequest, caller: Caller
) -> AsyncIterator[StreamAttempt]:
    attempt = await context.run_inference_task(
        lambda: StreamAttempt(context.challenge_verifier, request, caller)
    )
    try:
        yield attempt
    finally:
        # Shielded, so that the end is recorded even if the server cancels this task.
        await asyncio.shield(asyncio.wrap_future(context.database_executor.submit(attempt.end)))
        context.metrics.decisions.labels("stream", attempt.decision).inc()


async def _verify_audio(context: ServiceContext, protocol: StreamProtocol, attempt: StreamAttempt) -> None:
    """Verify one block at a time. No message is read meanwhile, which applies backpressure to the client."""
    pending = bytearray()
    is_last = False
    while not attempt.has_ended:
        byte_count = attempt.missing_byte_count
        async with _limit_time(IDLE_TIMEOUT_SECONDS, _build_idle_error("audio", IDLE_TIMEOUT_SECONDS)):
            while len(pending) < byte_count and not is_last:
                content = await protocol.receive_audio()
                is_last = content is None
                pending += content or b""
        if attempt.stream.audio_seconds >= MAX_STREAM_SECONDS and pending:
            raise _build_too_long_error()
        block = bytes(pending[:byte_count])
        del pending[:byte_count]
        verdict = await context.run_inference_task(partial(attempt.add_audio, block, is_last=is_last))
        stream = attempt.stream
        await protocol.send_event(
            "progress", audio_seconds=round(stream.audio_seconds, 3), speech_seconds=stream.speech_seconds
        )
        if verdict is not None:
            await protocol.send_event("verdict", final=attempt.has_ended, verdict=asdict(verdict))


def _get_header_key(websocket: WebSocket) -> str | None:
    scheme, key = get_authorization_scheme_param(websocket.headers.get("authorization"))
    return key if scheme.lower() == "bearer" else None


@asynccontextmanager
async def _limit_time(seconds: float, timeout_error: HttpError) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise timeout_error from None


def _build_idle_error(expected: str, seconds: float) -> HttpError:
    return HttpError(408, "stream_idle", f"no {expected} arrived within {seconds} s. Open a new stream.")


def _build_too_long_error() -> HttpError:
    return HttpError(413, "audio_too_long", f"a stream is limited to {MAX_STREAM_SECONDS} s. Open a new one.")
