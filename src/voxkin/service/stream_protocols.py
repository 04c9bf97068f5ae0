"""The messages of the two WebSocket protocols: Voxkin's own, and Twilio Media Streams."""

import base64
import hmac
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, TypeVar

from fastapi import WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from pydantic import Base64Bytes, BaseModel, Field, ValidationError

from voxkin.errors import InputError
from voxkin.service.stream_attempt import StreamRequest

TWILIO_TOKEN_VARIABLE = "TWILIO_AUTH_TOKEN"
TWILIO_URL_VARIABLE = "VOXKIN_TWILIO_STREAM_URL"

Message = TypeVar("Message", bound=BaseModel)

logger = logging.getLogger(__name__)


class StreamProtocol(Protocol):
    """Its `receive_*` methods raise `WebSocketDisconnect` when the connection is lost."""

    async def receive_request(self) -> StreamRequest: ...

    async def receive_audio(self) -> bytes | None:
        """Return the next encoded samples, or None at the end of the audio."""

    async def send_event(self, event: str, **fields: Any) -> None: ...


class _StopMessage(BaseModel):
    event: Literal["stop"]


@dataclass(frozen=True)
class PcmProtocol:
    """A JSON request, then binary samples, then `{"event": "stop"}`."""

    websocket: WebSocket

    async def receive_request(self) -> StreamRequest:
        content = await _receive_content(self.websocket)
        if isinstance(content, bytes):
            raise InputError("the first message must be JSON text, with 'speaker' and 'sample_rate'.")
        return _parse_message(StreamRequest, content)

    async def receive_audio(self) -> bytes | None:
        content = await _receive_content(self.websocket)
        if isinstance(content, bytes):
            return content
        _parse_message(_StopMessage, content)
        return None

    async def send_event(self, event: str, **fields: Any) -> None:
        # The next receive reports a lost connection, after the audio that arrived before it.
        with suppress(WebSocketDisconnect, RuntimeError):
            await self.websocket.send_json({"event": event, **fields})


class _TwilioMediaFormat(BaseModel):
    encoding: Literal["audio/x-mulaw"]
    sample_rate: int = Field(alias="sampleRate")
    channels: Literal[1]


class _TwilioStart(BaseModel):
    stream_sid: str = Field(alias="streamSid")
    tracks: list[str] = Field(min_length=1)
    custom_parameters: dict[str, str] = Field(default={}, alias="customParameters")
    media_format: _TwilioMediaFormat = Field(alias="mediaFormat")


class _TwilioMedia(BaseModel):
    track: str
    payload: Base64Bytes


class _TwilioMessage(BaseModel):
    event: str
    start: _TwilioStart | None = None
    media: _TwilioMedia | None = None


@dataclass
class TwilioProtocol:
    """Twilio Media Streams. The request's fields are the `<Parameter>` elements of the TwiML."""

    websocket: WebSocket
    _track: str = "inbound"

    async def receive_request(self) -> StreamRequest:
        start = None
        while start is None:  # `connected` comes first
            start = (await self._receive_message()).start
        if self._track not in start.tracks:
            self._track = start.tracks[0]
        fields = {
            **start.custom_parameters,
            "encoding": "ulaw",
            "sample_rate": start.media_format.sample_rate,
        }
        if "challenge" not in fields:
            fields.setdefault("id", start.stream_sid)
        return _parse_message(StreamRequest, fields)

    async def receive_audio(self) -> bytes | None:
        while True:  # skips `dtmf`, `mark` and the other track
            message = await self._receive_message()
            if message.event == "stop":
                return None
            if message.media is not None and message.media.track == self._track:
                return message.media.payload

    async def send_event(self, event: str, **fields: Any) -> None:
        """Twilio accepts none of these events. The application reads the result from /v1/streams/ID."""
        if event == "error":
            logger.warning("A Twilio stream ended with the error %s.", fields["error"]["code"])

    async def _receive_message(self) -> _TwilioMessage:
        return _parse_message(_TwilioMessage, await _receive_content(self.websocket))


@dataclass(frozen=True)
class TwilioConfig:
    """The account's auth token, and the public `wss://` URL of the route, which a proxy hides from it."""

    auth_token: str = field(repr=False)
    stream_url: str

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return None unless both variables are set."""
        auth_token = os.environ.get(TWILIO_TOKEN_VARIABLE, "").strip()
        stream_url = os.environ.get(TWILIO_URL_VARIABLE, "").strip()
        return cls(auth_token, stream_url) if auth_token and stream_url else None

    def is_valid_signature(self, signature: str) -> bool:
        """Check `X-Twilio-Signature`. Twilio may sign a handshake's URL with a trailing slash."""
        url = self.stream_url.removesuffix("/")
        for signed_url in (url, f"{url}/"):
            digest = hmac.digest(self.auth_token.encode(), signed_url.encode(), "sha1")
            if hmac.compare_digest(base64.b64encode(digest), signature.encode()):
                return True
        return False


async def _receive_content(websocket: WebSocket) -> str | bytes:
    message = await websocket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message.get("code", 1005))
    content: str | bytes = message["text"] if message.get("bytes") is None else message["bytes"]
    return content


def _parse_message(message_type: type[Message], content: str | bytes | dict[str, Any]) -> Message:
    try:
        if isinstance(content, dict):
            return message_type.model_validate(content)
        return message_type.model_validate_json(content)
    except ValidationError as error:
        details = [{**detail, "loc": detail["loc"] or ("message",)} for detail in error.errors()[:10]]
        raise RequestValidationError(details) from None
