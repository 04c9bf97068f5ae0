"""Conversion of exceptions to the API's error response."""

import math
from dataclasses import asdict, dataclass
from http import HTTPStatus

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from voxkin import errors

# The first match wins, so each subclass precedes its base class.
STATUS_AND_CODE_BY_ERROR_TYPE: dict[type[Exception], tuple[int, str]] = {
    errors.TooLongError: (413, "audio_too_long"),
    errors.AudioError: (422, "unreadable_audio"),
    errors.UnusableSpeechError: (422, "unusable_speech"),
    errors.VoiceMismatchError: (422, "voice_mismatch"),
    errors.MultipleSpeakersError: (422, "multiple_speakers"),
    errors.TextMismatchError: (422, "text_mismatch"),
    errors.UnknownSpeakerError: (404, "unknown_speaker"),
    errors.ChallengeError: (409, "invalid_challenge"),
    errors.RateLimitError: (429, "too_many_attempts"),
    errors.InputError: (422, "invalid_input"),
}


@dataclass(frozen=True)
class ErrorDetail:
    """`code` is stable across versions. `message` is for people, and may change."""

    code: str
    message: str


@dataclass(frozen=True)
class ErrorResponse:
    """The body of every error response."""

    error: ErrorDetail


class HttpError(Exception):
    """An error with its HTTP status, error code and response headers."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.detail = ErrorDetail(code, message)
        self.headers = headers


def convert_to_http_error(error: Exception) -> HttpError:
    """Map an exception to a response that reveals neither the store's location nor an internal error."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, errors.StoreError):
        return HttpError(503, "store_unavailable", "the store is unavailable.", {"Retry-After": "5"})
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).name.lower()
        message = f"{error.detail}. /docs lists the routes."
        return HttpError(error.status_code, code, message, dict(error.headers or {}))
    if isinstance(error, RequestValidationError):
        messages = [f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors()]
        return HttpError(422, "invalid_input", "; ".join(messages))

    headers = None
    if isinstance(error, errors.RateLimitError):
        headers = {"Retry-After": str(math.ceil(error.retry_after_seconds))}
    for error_type, (status, code) in STATUS_AND_CODE_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            return HttpError(status, code, str(error), headers)
    return HttpError(500, "internal_error", "an internal error occurred. See the service's log.")


async def handle_error(_request: Request, error: Exception) -> JSONResponse:
    http_error = convert_to_http_error(error)
    body = asdict(ErrorResponse(http_error.detail))
    return JSONResponse(body, http_error.status, http_error.headers)
