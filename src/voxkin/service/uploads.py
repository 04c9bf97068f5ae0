"""Reading audio and form fields from a request, within size limits and without writing to disk."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from desphere import shorten
from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from voxkin.errors import InputError, TooLongError
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import ReadOptions, read_audio
from voxkin.service.error_responses import HttpError

Value = TypeVar("Value")
Fields: TypeAlias = list[tuple[str, str]]  # (name, value) pairs, in which a name may repeat

# Limits on one request. Those on audio apply to all of its files together.
MAX_BODY_BYTES = 25 << 20
MAX_AUDIO_SECONDS = 180
MAX_AUDIO_SAMPLES = 18_000_000  # 3 minutes of 48 kHz stereo
MAX_SHORTEN_SAMPLES = 2 * 8000 * MAX_AUDIO_SECONDS  # two-channel telephone speech
MAX_SKIPPED_SAMPLES = 10 * MAX_AUDIO_SAMPLES  # before `start`; decoding them takes time but no memory
MAX_FILE_COUNT = 32
MAX_FIELD_COUNT = 5 * MAX_FILE_COUNT
MAX_FIELD_LENGTH = 4096
MAX_INTEGER_DIGITS = 9
UPLOAD_TIMEOUT_SECONDS = 60

# Limits on all the uploads that one worker is receiving or processing.
MAX_PENDING_BYTES = 256 << 20
MAX_PENDING_REQUESTS = 128

FIELD_SCHEMAS: dict[str, dict[str, Any]] = {
    "challenge": {"type": "string", "description": "The id of the challenge that the audio answers."},
    "prompt": {
        "type": "string",
        "description": "The words that the audio must contain. Only with --text-independent.",
    },
    "text": {
        "type": "array",
        "items": {"type": "string"},
        "description": "The transcript of each file, in order. Send an empty value if one is unknown.",
    },
    "language": {
        "type": "string",
        "description": "A tag such as de. Prompts are then checked against the speaker's enrolled words.",
    },
    "consent": {"type": "string", "description": "A note of how the speaker gave consent."},
    "force": {
        "type": "boolean",
        "description": "Enroll recordings that fail a speaker or transcript check.",
    },
    "num_speakers": {"type": "integer", "description": "The number of speakers. By default, an estimate."},
    "identify": {"type": "boolean", "description": "Name the enrolled speakers."},
    "group": {"type": "string", "description": "Search only the speakers of this group."},
    "closed_set": {"type": "boolean", "description": "Name the best match, and never accept."},
    "exclude_speaker": {
        "type": "string",
        "description": "An enrolled speaker whose speech is removed first.",
    },
    "channel": {
        "type": "integer",
        "minimum": 1,
        "description": "The channel to read, counted from 1. By default, the channel that contains speech.",
    },
    "start": {"type": "number", "minimum": 0, "description": "Read the audio from this time, in seconds."},
    "end": {"type": "number", "minimum": 0, "description": "Read the audio up to this time, in seconds."},
    "coding": {"type": "string", "description": "The encoding of headerless audio, such as ulaw or s16le."},
    "rate": {"type": "integer", "description": "The sample rate of headerless audio, in Hz."},
}
PER_FILE_FIELDS = ("channel", "start", "end")  # sent once for all files, or once for each
READ_OPTION_FIELDS = (*PER_FILE_FIELDS, "coding", "rate")


def limit_shorten_decoder() -> None:
    """Lower the decoder's sample limit: it decodes a whole stream at once, whatever the header declares."""
    shorten._MAX_TOTAL_SAMPLES = MAX_SHORTEN_SAMPLES


def build_upload_schema(
    *field_names: str, multiple_files: bool = False, min_file_count: int = 1
) -> dict[str, Any]:
    """Return the OpenAPI description of an upload.

    The fields are declared only in the query string, although the form may have them too. Swagger UI would
    fill in and send every field of a form, with values such as `force=true` and `channel=0`.
    """
    field_schemas = {name: FIELD_SCHEMAS[name] for name in (*field_names, *READ_OPTION_FIELDS)}
    if multiple_files:
        for name in PER_FILE_FIELDS:
            description = f"{field_schemas[name]['description']} One value for all files, or one for each."
            field_schemas[name] = {"type": "array", "items": field_schemas[name], "description": description}
    file_schema = {"type": "string", "format": "binary"}
    audio_schema: dict[str, Any] = file_schema
    if multiple_files:
        audio_schema = {"type": "array", "items": file_schema, "minItems": min_file_count}
    form_schema = {
        "type": "object",
        "properties": {"audio": audio_schema},
        "required": ["audio"],
    }
    content = {
        "multipart/form-data": {"schema": form_schema},
        "application/octet-stream": {"schema": file_schema},
    }
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in field_schemas.items()]
    description = "Each query parameter can be a field of the form instead."
    request_body = {"required": True, "description": description, "content": content}
    return {"requestBody": request_body, "parameters": parameters}


@dataclass(frozen=True)
class Upload:
    """The encoded audio files and the fields of one request."""

    files: list[bytes]
    fields: Fields
    arrival_time: float  # Unix time in seconds, when the body was complete

    def get_values(self, name: str) -> list[str]:
        return [value for field_name, value in self.fields if field_name == name]

    def get_value(self, name: str) -> str | None:
        """Return the value of a single-valued field, or None if it is absent or empty."""
        distinct_values = set(self.get_values(name)) - {""}
        if len(distinct_values) > 1:
            raise InputError(
                f"the field {name!r} has {len(distinct_values)} different values. Send only one."
            )
        return distinct_values.pop() if distinct_values else None

    def get_boolean(self, name: str) -> bool:
        value = self.get_value(name) or "false"
        if value.lower() not in ("true", "false", "1", "0"):
            raise InputError(f"the field {name!r} must be true or false, not {value[:40]!r}.")
        return value.lower() in ("true", "1")

    def get_integer(self, name: str) -> int | None:
        value = self.get_value(name)
        return None if value is None else _parse_integer(name, value)

    def decode_recording(self) -> Audio:
        """Decode the request's only file."""
        return self.decode_recordings(expected_count=1)[0]

    def decode_recordings(
        self, expected_count: int | None = None, read: Callable[[bytes, ReadOptions, str], Audio] = read_audio
    ) -> list[Audio]:
        """Decode every file. If `expected_count` is given, any other number of files raises `InputError`."""
        if expected_count is not None and len(self.files) != expected_count:
            raise InputError(
                f"this route takes {expected_count} file(s) in the field 'audio', not {len(self.files)}."
            )
        remaining_seconds: float = MAX_AUDIO_SECONDS
        remaining_samples = MAX_AUDIO_SAMPLES
        recordings = []
        for index, file_options in enumerate(self.parse_read_options()):
            read_options = replace(file_options, max_seconds=remaining_seconds, max_samples=remaining_samples)
            try:
                audio = read(self.files[index], read_options, f"recording {index + 1}")
            except TooLongError:
                raise TooLongError(
                    f"a request is limited to {MAX_AUDIO_SECONDS} s and {MAX_AUDIO_SAMPLES:,} samples of "
                    "audio in total. Send less audio."
                ) from None
            recordings.append(audio)
            remaining_seconds -= audio.duration
            remaining_samples -= len(audio.samples)
        return recordings

    def parse_read_options(self) -> list[ReadOptions]:
        encoding: Any = self.get_value("coding")  # ReadOptions validates it
        shared_options = ReadOptions(
            coding=encoding,
            rate=self.get_integer("rate"),
            max_skipped_samples=MAX_SKIPPED_SAMPLES // len(self.files),
        )
        return shared_options.expand_per_file(
            len(self.files),
            self._parse_per_file_values("channel", _parse_integer),
            self._parse_per_file_values("start", _parse_seconds),
            self._parse_per_file_values("end", _parse_seconds),
        )

    def _parse_per_file_values(
        self, name: str, parse_value: Callable[[str, str], Value]
    ) -> list[Value | None]:
        """Return one value for each file, or one for all. An empty value is None."""
        values = self.get_values(name)
        if len(self.files) == 1 or len(set(values)) == 1:  # a client may send it in the query and in the form
            values = [self.get_value(name) or ""]
        return [parse_value(name, value) if value else None for value in values]


def _parse_integer(name: str, value: str) -> int:
    if not value.isdecimal() or len(value) > MAX_INTEGER_DIGITS:
        raise InputError(
            f"the field {name!r} must be an unsigned integer of at most {MAX_INTEGER_DIGITS} digits, "
            f"not {value[:40]!r}."
        )
    return int(value)


def _parse_seconds(name: str, value: str) -> float:
    try:
        return float(value)  # ReadOptions checks the range
    except ValueError:
        raise InputError(
            f"the field {name!r} must be a time in seconds, such as 1.5, not {value[:40]!r}."
        ) from None


class UploadLimiter:
    """Limits the number and total size of one worker's uploads. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.pending_requests = 0
        self._pending_bytes = 0

    @asynccontextmanager
    async def receive_upload(self, request: Request, *field_names: str) -> AsyncIterator[Upload]:
        """Yield the request's upload, which counts toward the limits until the block exits.

        `field_names` are the fields that the route accepts in addition to `READ_OPTION_FIELDS`.
        """
        received_bytes = 0

        async def stream_body() -> AsyncGenerator[bytes, None]:
            nonlocal received_bytes
            async for chunk in request.stream():
                received_bytes += len(chunk)
                self._pending_bytes += len(chunk)
                self._check_limits(received_bytes)
                yield chunk

        self.pending_requests += 1
        try:
            declared_bytes = int(request.headers.get("content-length", 0))
            self._check_limits(declared_bytes)
            yield await _parse_upload(request, stream_body(), {*field_names, *READ_OPTION_FIELDS})
        finally:
            self.pending_requests -= 1
            self._pending_bytes -= received_bytes

    def _check_limits(self, body_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            message = f"the request body exceeds {MAX_BODY_BYTES >> 20} MB. Send less audio."
            raise HttpError(413, "body_too_large", message)
        if self.pending_requests > MAX_PENDING_REQUESTS or self._pending_bytes > MAX_PENDING_BYTES:
            raise HttpError(503, "busy", "too many requests are pending. Try again.", {"Retry-After": "1"})


async def _parse_upload(
    request: Request, body: AsyncGenerator[bytes, None], allowed_names: set[str]
) -> Upload:
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("application/json"):
        raise InputError("this route does not accept JSON. Send a multipart form, or the audio as the body.")
    fields = request.query_params.multi_items()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            if content_type.startswith("multipart/"):
                files, form_fields = await _parse_multipart_form(request, body)
                fields += form_fields
            else:
                content = b"".join([chunk async for chunk in body])
                files = [content] if content else []
    except MultiPartException as error:
        raise InputError(f"the multipart form can't be parsed. {error.message}") from None
    except (TimeoutError, ClientDisconnect):
        message = f"the request body did not arrive within {UPLOAD_TIMEOUT_SECONDS} s."
        raise HttpError(408, "upload_unfinished", message) from None
    if not files:
        message = (
            "the request has no audio. Send a file, with a filename, in the field 'audio' or as the body."
        )
        raise HttpError(422, "unreadable_audio", message)
    _validate_fields(fields, allowed_names)
    return Upload(files, fields, time.time())


async def _parse_multipart_form(
    request: Request, body: AsyncGenerator[bytes, None]
) -> tuple[list[bytes], Fields]:
    parser = MultiPartParser(request.headers, body, max_files=MAX_FILE_COUNT, max_fields=MAX_FIELD_COUNT)
    parser.spool_max_size = MAX_BODY_BYTES + 1  # a larger file would be spooled to disk
    form = await parser.parse()
    files = []
    fields = []
    for name, value in form.multi_items():
        if not isinstance(value, UploadFile):
            fields.append((name, value))
        elif name == "audio":
            files.append(await value.read())
            await value.close()
        else:
            raise InputError(f"the field {name!r} contains a file. Send files in the field 'audio'.")
    return files, fields


def _validate_fields(fields: Fields, allowed_names: set[str]) -> None:
    for name, value in fields:
        # An unset variable in the client's code must not disable the prompt check, or widen a search.
        if name in ("challenge", "prompt", "group") and not value.strip():
            raise InputError(f"the field {name!r} is empty. Give it a value.")
        if name not in allowed_names:
            raise InputError(
                f"the field {name[:40]!r} is unknown. This route accepts {', '.join(sorted(allowed_names))}."
            )
        if len(value) > MAX_FIELD_LENGTH:
            raise InputError(
                f"the field {name!r} has {len(value):,} characters. The limit is {MAX_FIELD_LENGTH:,}."
            )
