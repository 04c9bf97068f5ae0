"""The route /v1/ready, which tries the store and the model."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from functools import cached_property

from fastapi import APIRouter, Request

from voxkin.errors import StoreError
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import read_audio
from voxkin.inference.probe import Gallery
from voxkin.service.error_responses import HttpError, convert_to_http_error
from voxkin.service.routes import ERROR_RESPONSES
from voxkin.store.key_rotation import require_keys
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY
from voxkin.workflows.verifier import Verifier

RESULT_LIFETIME_SECONDS = 2  # the route needs no key, so frequent requests must not cause frequent work

logger = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


@dataclass(frozen=True)
class Readiness:
    status: str


class ReadinessProbe:
    """Runs on a thread of its own, so that a long queue of uploads does not look like a failure."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._lock = asyncio.Lock()
        self._error: HttpError | None = None
        self._expiration_time = -math.inf

    async def find_error(self) -> HttpError | None:
        async with self._lock:
            if time.monotonic() >= self._expiration_time:
                self._error = await asyncio.to_thread(self._run_checks)
                self._expiration_time = time.monotonic() + RESULT_LIFETIME_SECONDS
            return self._error

    @cached_property
    def _test_trial(self) -> tuple[Audio, Gallery]:
        model = self._verifier.model
        audio = read_audio(DEMO_AUDIO_DIRECTORY / "owner.opus")
        return audio, model.gather([model.enroll([model.prepare(audio)])])

    def _run_checks(self) -> HttpError | None:
        database = self._verifier.speakers.store.database
        try:
            database.verify_writable()
            with database.begin_transaction() as connection:
                require_keys(connection)
        except StoreError as error:
            logger.warning("%s", error)
            return convert_to_http_error(error)
        try:
            self._score_test_trial()
        except Exception:
            logger.exception("The model failed to score the test recording.")
            return HttpError(503, "model_unavailable", "the model failed to score a test recording.")
        return None

    def _score_test_trial(self) -> None:
        model = self._verifier.model
        audio, gallery = self._test_trial
        [verdict] = model.judge(model.prepare(audio), gallery)
        if not math.isfinite(verdict.llr):
            raise FloatingPointError(f"the LLR is {verdict.llr}")


@router.get("/ready", name="ready")
async def get_readiness(request: Request) -> Readiness:
    """Answer 503 unless the store accepts writes and the model scores a recording. It needs no key."""
    error = await request.app.state.readiness_probe.find_error()
    if error:
        # A new exception, because raising the cached one again would extend its traceback each time.
        raise HttpError(error.status, error.detail.code, error.detail.message, error.headers)
    return Readiness("ready")
