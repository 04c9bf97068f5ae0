"""Queries on the challenge, lockout and audit tables, within a transaction that the caller opens."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from voxkin.store import audit
from voxkin.store.audit import AuditRecord
from voxkin.store.schema import challenges, lockouts, speakers

# The statements are built once, because building one takes longer than executing it.
_SPEAKER_NAME: sa.BindParameter[str] = sa.bindparam("speaker")
_CHALLENGE_ID: sa.BindParameter[str] = sa.bindparam("challenge")
_NOW: sa.BindParameter[float] = sa.bindparam("now")
_SELECT_FAILURES = (
    sa.select(lockouts.c.failures, lockouts.c.failed_at)
    .select_from(speakers.outerjoin(lockouts))
    .where(speakers.c.name == _SPEAKER_NAME)
)
_DELETE_FAILURES = lockouts.delete().where(lockouts.c.name == _SPEAKER_NAME)
_INSERT_FAILURES = lockouts.insert()
_INSERT_CHALLENGE = challenges.insert()
_SELECT_PROMPT = sa.select(challenges.c.prompt).where(
    challenges.c.id == _CHALLENGE_ID, challenges.c.name == _SPEAKER_NAME, challenges.c.expires_at > _NOW
)
_COUNT_OPEN_CHALLENGES = sa.select(sa.func.count(), sa.func.min(challenges.c.expires_at)).where(
    challenges.c.name == _SPEAKER_NAME, challenges.c.expires_at > _NOW
)
_DELETE_EXPIRED_CHALLENGES = challenges.delete().where(challenges.c.expires_at <= _NOW)
_DELETE_CHALLENGE = challenges.delete().where(challenges.c.id == _CHALLENGE_ID)
_CLEAR_PROMPT = challenges.update().where(challenges.c.id == _CHALLENGE_ID).values(prompt=None)


class FailureHistory(NamedTuple):
    consecutive_failures: int
    last_failure_time: float  # Unix time in seconds, or 0 if there is no failure


@dataclass(frozen=True)
class AttemptTables:
    """The challenge, lockout and audit tables. Every time is a Unix time in seconds."""

    connection: sa.Connection

    def get_failure_history(self, name: str) -> FailureHistory | None:
        """Return the speaker's consecutive failures, or None if `name` is not enrolled."""
        row = self.connection.execute(_SELECT_FAILURES, {"speaker": name}).first()
        if row is None:
            return None
        return FailureHistory(row.failures or 0, row.failed_at or 0)

    def set_failure_count(self, name: str, failure_count: int) -> None:
        self.connection.execute(_DELETE_FAILURES, {"speaker": name})
        if failure_count:
            row = {"name": name, "failures": failure_count, "failed_at": time.time()}
            self.connection.execute(_INSERT_FAILURES, row)

    def delete_expired_challenges(self, cutoff_time: float) -> None:
        self.connection.execute(_DELETE_EXPIRED_CHALLENGES, {"now": cutoff_time})

    def count_open_challenges(self, name: str) -> tuple[int, float]:
        """Return the number of the speaker's unexpired challenges, and the earliest expiration time."""
        result = self.connection.execute(_COUNT_OPEN_CHALLENGES, {"speaker": name, "now": time.time()})
        open_count, earliest_expiration = result.one()
        return open_count, earliest_expiration or 0

    def add_challenge(self, challenge_id: str, name: str, prompt: str, expires_at: float) -> None:
        row = {"id": challenge_id, "name": name, "prompt": prompt, "expires_at": expires_at}
        self.connection.execute(_INSERT_CHALLENGE, row)

    def find_prompt(self, challenge_id: str, name: str, request_time: float) -> str | None:
        """Return the prompt if the challenge belongs to `name`, is unused and was valid at `request_time`."""
        parameters = {"challenge": challenge_id, "speaker": name, "now": request_time}
        prompt: str | None = self.connection.scalar(_SELECT_PROMPT, parameters)
        return prompt

    def consume_challenge(self, challenge_id: str, *, count_as_open: bool) -> None:
        """Make a challenge unusable. With `count_as_open`, it counts toward the limit until it expires."""
        statement = _CLEAR_PROMPT if count_as_open else _DELETE_CHALLENGE
        self.connection.execute(statement, {"challenge": challenge_id})

    def add_audit_record(self, record: AuditRecord) -> int:
        return audit.add_audit_record(self.connection, record)
