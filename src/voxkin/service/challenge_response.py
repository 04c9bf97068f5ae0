"""Verification for untrusted callers: single-use challenges, lockouts and an audit log.

A verdict is returned only after one transaction has consumed its challenge, updated the failure count and
written the audit record. So neither a race nor a crash can yield a verdict that was not counted.
"""

import math
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from voxkin.errors import ChallengeError, RateLimitError
from voxkin.frontend.audio import Audio
from voxkin.inference.probe import Probe
from voxkin.inference.verdict import Verdict
from voxkin.service.answer_history import register_answer
from voxkin.store.attempts import AttemptTables
from voxkin.store.audit import AuditRecord, Caller, list_audit_records
from voxkin.workflows.prompts import random_prompt
from voxkin.workflows.speakers import build_unknown_speaker_error, format_timestamp, normalize_speaker_name
from voxkin.workflows.verifier import Verifier

DEFAULT_CHALLENGE_SECONDS = 120
# For each speaker, so that an attacker can't request prompts until one matches a recording.
MAX_OPEN_CHALLENGES = 100
# An expired challenge is kept this long, because a response that arrived in time may still be queued.
EXPIRED_CHALLENGE_RETENTION_SECONDS = 600
CHALLENGE_ID_PATTERN = re.compile("[0-9a-f]{32}")

LOCKOUT_FAILURE_COUNT = 5
INITIAL_LOCKOUT_SECONDS = 30
MAX_LOCKOUT_SECONDS = 3600
MAX_BACKOFF_EXPONENT = 20  # prevents floating-point overflow


@dataclass(frozen=True)
class Challenge:
    """A random prompt that one speaker can answer once, until `expires_at` (ISO 8601)."""

    id: str
    prompt: str
    expires_at: str


class ChallengeVerifier:
    """Adds challenges, lockouts and an audit log to a `Verifier`. All of their state is in its store."""

    def __init__(self, verifier: Verifier, challenge_seconds: float = DEFAULT_CHALLENGE_SECONDS) -> None:
        self.verifier = verifier
        self._challenge_seconds = challenge_seconds

    def create_challenge(self, name: str) -> Challenge:
        """Store and return a new challenge, unless the speaker is locked out or has too many open ones."""
        name = normalize_speaker_name(name)
        expiration_time = time.time() + self._challenge_seconds
        challenge = Challenge(secrets.token_hex(16), random_prompt(), format_timestamp(expiration_time))
        with self.open_tables(write=True) as tables:
            check_lockout(tables, name)
            tables.delete_expired_challenges(time.time() - EXPIRED_CHALLENGE_RETENTION_SECONDS)
            open_count, earliest_expiration = tables.count_open_challenges(name)
            if open_count >= MAX_OPEN_CHALLENGES:
                raise RateLimitError(
                    f"this speaker has too many open challenges (the limit is {MAX_OPEN_CHALLENGES}). "
                    "Answer one, or wait until one expires.",
                    earliest_expiration - time.time(),
                )
            tables.add_challenge(challenge.id, name, challenge.prompt, expiration_time)
        return challenge

    def verify_response(
        self,
        name: str,
        decode_audio: Callable[[], Audio],
        caller: Caller,
        challenge_id: str | None,
        prompt: str | None = None,
        request_time: float | None = None,
    ) -> Verdict:
        """Verify a recording, and record the attempt.

        `decode_audio` is called only after the lockout and challenge checks pass. A challenge's prompt
        overrides `prompt`. The challenge must have been valid at `request_time`, a Unix time that defaults
        to now. `caller` is written to the audit log.
        """
        name = normalize_speaker_name(name)
        request_time = request_time or time.time()
        with self.open_tables() as tables:
            check_lockout(tables, name)
            if challenge_id is not None:
                prompt = get_challenge_prompt(tables, challenge_id, name, request_time)

        accepted_probes: list[Probe] = []
        verdict = self.verifier.verify(name, decode_audio(), prompt, on_accept=accepted_probes.append)
        verdict = hide_undecided_scores(verdict)
        is_undecided = verdict.decision == "undecided"

        with self.open_tables(write=True) as tables:
            # Both checks run again, because a concurrent request may have finished during scoring.
            failure_count = check_lockout(tables, name)
            if challenge_id is not None:
                get_challenge_prompt(tables, challenge_id, name, request_time)
                tables.consume_challenge(challenge_id, count_as_open=is_undecided)
            if verdict:
                verdict = register_answer(tables.connection, name, verdict, accepted_probes[0])
            if verdict.decision == "reject":
                tables.set_failure_count(name, failure_count + 1)
            elif verdict.decision == "accept" and failure_count:
                tables.set_failure_count(name, 0)
            record = AuditRecord(caller, "verify", name, verdict.decision, verdict.llr, verdict.reason)
            tables.add_audit_record(record)
        return verdict

    def unlock_speaker(self, name: str, caller: Caller) -> None:
        """Reset the speaker's failure count, which ends any lockout."""
        speaker = self.verifier.speakers.show(name)
        with self.open_tables(write=True) as tables:
            tables.set_failure_count(speaker.name, 0)
            tables.add_audit_record(AuditRecord(caller, "unlock", speaker.name))

    def add_audit_record(self, record: AuditRecord) -> None:
        self.verifier.speakers.store.add_audit_record(record)

    def list_audit_records(self, before_id: int | None, limit: int) -> dict[int, AuditRecord]:
        """Return up to `limit` records with an id below `before_id`, keyed by id, newest first."""
        with self.open_tables() as tables:
            return list_audit_records(tables.connection, before_id, limit)

    @contextmanager
    def open_tables(self, *, write: bool = False) -> Iterator[AttemptTables]:
        database = self.verifier.speakers.store.database
        with database.begin_transaction(write=write) as connection:
            yield AttemptTables(connection)


def hide_undecided_scores(verdict: Verdict) -> Verdict:
    """An undecided upload does not count as a failure, so it must reveal no score to an attacker."""
    if verdict.decision != "undecided":
        return verdict
    return replace(verdict, llr=0.0, prompt_score=None, words=None)


def check_lockout(tables: AttemptTables, name: str) -> int:
    """Return the speaker's number of consecutive failures, or raise `RateLimitError` during a lockout.

    Each failure after `LOCKOUT_FAILURE_COUNT` doubles the lockout (exponential backoff).
    """
    history = tables.get_failure_history(name)
    if history is None:
        raise build_unknown_speaker_error(name)
    failure_count = history.consecutive_failures
    if failure_count >= LOCKOUT_FAILURE_COUNT:
        exponent = min(failure_count - LOCKOUT_FAILURE_COUNT, MAX_BACKOFF_EXPONENT)
        lockout_seconds = min(INITIAL_LOCKOUT_SECONDS * 2.0**exponent, MAX_LOCKOUT_SECONDS)
        remaining_seconds = history.last_failure_time + lockout_seconds - time.time()
        if remaining_seconds > 0:
            raise RateLimitError(
                f"{failure_count} consecutive attempts failed. Retry in {math.ceil(remaining_seconds)} s.",
                remaining_seconds,
            )
    return failure_count


def get_challenge_prompt(tables: AttemptTables, challenge_id: str, name: str, request_time: float) -> str:
    """Return the prompt of a valid challenge, or raise `ChallengeError`."""
    prompt = None
    if CHALLENGE_ID_PATTERN.fullmatch(challenge_id):
        prompt = tables.find_prompt(challenge_id, name, request_time)
    if not prompt:
        raise ChallengeError(
            "the challenge is unknown, used, expired or another speaker's. Request a new one."
        )
    return prompt
