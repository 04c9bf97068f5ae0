"""A stream as one audited attempt, under the same challenges and lockouts as `verify`.

Before any audio is scored, one transaction consumes the challenge, counts a failure and writes the audit
entry. So neither a dropped connection nor a crash gives a free attempt. Only an accept clears the failure.
"""

import secrets
import threading
import time
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from voxkin.errors import ChallengeError, InputError
from voxkin.frontend.pcm import PcmFormat, decode_pcm
from voxkin.inference.probe import Probe
from voxkin.inference.stream import INTERRUPTED, MORE_SPEECH_NEEDED
from voxkin.inference.verdict import Verdict, replace_outcome
from voxkin.service.answer_history import register_answer
from voxkin.service.challenge_response import (
    CHALLENGE_ID_PATTERN,
    ChallengeVerifier,
    check_lockout,
    get_challenge_prompt,
    hide_undecided_scores,
)
from voxkin.service.error_responses import HttpError
from voxkin.service.uploads import MAX_FIELD_LENGTH
from voxkin.store.attempts import AttemptTables
from voxkin.store.audit import AuditRecord, Caller
from voxkin.store.stream_results import StreamState, add_stream, find_stream_result, update_stream
from voxkin.workflows.speakers import normalize_speaker_name

PCM_FORMATS = {
    "s16le": PcmFormat("signed", sample_bytes=2, channel_count=1),
    "f32le": PcmFormat("float", sample_bytes=4, channel_count=1),
    "ulaw": PcmFormat("ulaw", sample_bytes=1, channel_count=1),
    "alaw": PcmFormat("alaw", sample_bytes=1, channel_count=1),
}
STREAM_ID_PATTERN = "^[A-Za-z0-9_-]{16,64}$"
# From the start of scoring. Otherwise a slow stream would keep its challenge valid for an hour.
CHALLENGE_ANSWER_TIMEOUT_SECONDS = 60

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_FIELD_LENGTH)]


class StreamRequest(BaseModel):
    """The fields that open a stream. docs/streams.md describes them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    speaker: Text
    sample_rate: int = Field(ge=8000, le=96_000)
    encoding: Literal["s16le", "f32le", "ulaw", "alaw"] = "s16le"
    key: str = Field(default="", repr=False)
    # The defaults are not validated, so an unset variable in a client, sent as "" or null, is refused.
    challenge: Text = ""
    prompt: Text = ""
    id: str = Field(default="", pattern=STREAM_ID_PATTERN)
    monitor: bool = True


class StreamAttempt:
    """Decodes and verifies one connection's audio. Each method blocks, so call it on an executor."""

    def __init__(self, challenge_verifier: ChallengeVerifier, request: StreamRequest, caller: Caller) -> None:
        if request.challenge and (request.prompt or request.id):
            raise InputError("a challenge has its own prompt and id. Omit 'prompt' and 'id'.")
        # Otherwise a stream with a prompt of the client's choice could pose as the answer to a challenge.
        if CHALLENGE_ID_PATTERN.fullmatch(request.id):
            raise InputError("an 'id' of 32 hexadecimal digits is reserved for challenges. Add a prefix.")
        self.id = request.challenge or request.id or secrets.token_urlsafe(24)
        self._challenge_verifier = challenge_verifier
        self._request = request
        self._caller = caller
        self._name = normalize_speaker_name(request.speaker)
        self._audit_id: int | None = None
        self._scoring_start_time = 0.0
        self._recorded_decision = "undecided"
        self._has_ended = False
        self._accepted_probe: Probe | None = None  # the latest one, until the accept is recorded
        self._lock = threading.Lock()  # `end` may be called while a canceled `add_audio` is still running
        with challenge_verifier.open_tables() as tables:
            _, prompt = self._check_admission(tables)
        self.stream = challenge_verifier.verifier.open_stream(
            self._name,
            request.sample_rate,
            prompt,
            on_scoring_start=self._count_attempt,
            on_accept=self._keep_probe,
        )

    @property
    def has_ended(self) -> bool:
        return self._has_ended

    @property
    def decision(self) -> str:
        """The decision in the audit entry."""
        return self._recorded_decision

    @property
    def missing_byte_count(self) -> int:
        """How many more bytes complete the stream's current block."""
        return self.stream.missing_sample_count * PCM_FORMATS[self._request.encoding].frame_bytes

    def add_audio(self, content: bytes, *, is_last: bool = False) -> Verdict | None:
        """Add encoded samples. Return the verdict, once it is recorded, if it has changed or is final."""
        samples = decode_pcm(content, PCM_FORMATS[self._request.encoding])[:, 0]
        with self._lock:
            if self._has_ended:
                return None
            self._check_answer_timeout()
            verdict = self.stream.add_audio(samples)
            if is_last:
                verdict = self.stream.close()
            is_final = self.stream.is_final or (bool(verdict) and not self._request.monitor)
            if not is_final and verdict.decision == self._recorded_decision:
                return None
            return hide_undecided_scores(self._record_verdict(verdict, is_final=is_final))

    def end(self) -> None:
        """Record the end of a stream that has no final verdict. No further audio is scored."""
        with self._lock:
            if self._has_ended:
                return
            verdict = self.stream.verdict
            if not (verdict and self._recorded_decision == "accept"):
                verdict = replace_outcome(verdict, INTERRUPTED)
            self._record_verdict(verdict, is_final=True)

    def _check_admission(self, tables: AttemptTables) -> tuple[int, str | None]:
        """Return the speaker's failure count and the prompt, or raise the error that refuses the stream."""
        failure_count = check_lockout(tables, self._name)
        prompt = self._request.prompt or None
        if self._request.challenge:
            prompt = get_challenge_prompt(tables, self._request.challenge, self._name, time.time())
        if find_stream_result(tables.connection, self.id):
            raise HttpError(409, "duplicate_stream", "another stream has this 'id'. Use a new random id.")
        return failure_count, prompt

    def _count_attempt(self) -> None:
        with self._challenge_verifier.open_tables(write=True) as tables:
            failure_count, _ = self._check_admission(tables)
            if self._request.challenge:
                tables.consume_challenge(self._request.challenge, count_as_open=False)
            tables.set_failure_count(self._name, failure_count + 1)
            record = AuditRecord(
                self._caller, "stream", self._name, "undecided", reason=MORE_SPEECH_NEEDED.reason
            )
            audit_id = tables.add_audit_record(record)
            mode = self.stream.verdict.mode
            add_stream(tables.connection, self.id, audit_id, mode, MORE_SPEECH_NEEDED.reason_code)
        self._audit_id = audit_id
        self._scoring_start_time = time.monotonic()

    def _keep_probe(self, probe: Probe) -> None:
        if self._recorded_decision != "accept":
            self._accepted_probe = probe

    def _check_answer_timeout(self) -> None:
        is_answering = self._audit_id is not None and self._recorded_decision == "undecided"
        elapsed_seconds = time.monotonic() - self._scoring_start_time
        if self._request.challenge and is_answering and elapsed_seconds > CHALLENGE_ANSWER_TIMEOUT_SECONDS:
            raise ChallengeError(
                f"the answer took more than {CHALLENGE_ANSWER_TIMEOUT_SECONDS} s. Request a new challenge."
            )

    def _record_verdict(self, verdict: Verdict, *, is_final: bool) -> Verdict:
        """Return the verdict that was recorded, which is a final reject if `verdict` accepts reused audio."""
        with self._challenge_verifier.open_tables(write=True) as tables:
            history = tables.get_failure_history(self._name)  # None if the speaker has been deleted
            if history is not None and verdict and self._accepted_probe is not None:
                verdict = register_answer(tables.connection, self._name, verdict, self._accepted_probe)
                is_final = is_final or not verdict
            llr = None if verdict.decision == "undecided" else verdict.llr
            state = StreamState(verdict.decision, llr, verdict.reason, verdict.reason_code, is_final)
            if self._audit_id is not None:
                update_stream(tables.connection, self._audit_id, state)
            elif history is not None:  # nothing was scored, so the challenge and the failure count remain
                record = AuditRecord(
                    self._caller, "stream", self._name, verdict.decision, llr, verdict.reason
                )
                tables.add_audit_record(record)
            was_accepted = self._recorded_decision == "accept"
            if history is not None and verdict and not was_accepted:
                tables.set_failure_count(self._name, 0)
            elif history is not None and was_accepted and verdict.decision == "reject":
                tables.set_failure_count(self._name, history.consecutive_failures + 1)
        self._recorded_decision = verdict.decision
        self._has_ended = is_final
        self._accepted_probe = None
        return verdict
