"""The audit log, within a transaction that the caller opens."""

import secrets
import struct
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from voxkin.store import rows
from voxkin.store.schema import audit, speakers

CONSENT_PREFIX = "; consent: "  # the consent note is the last part of an enrollment's `reason`
LLR_FORMAT = struct.Struct(">d")  # a record without an LLR has empty bytes

_INSERT_RECORD = audit.insert()
_SELECT_SPEAKER = sa.select(speakers.c.name).where(speakers.c.name == sa.bindparam("speaker"))


class Caller(NamedTuple):
    """The API key that authorized a request."""

    role: str  # "admin" if the key has that scope, or else the scope that the request needed
    key_name: str | None


@dataclass(frozen=True)
class AuditRecord:
    """One row of the audit log. Erasure clears `name`, so `reason` must not contain a speaker's name."""

    caller: Caller
    action: str
    name: str | None
    decision: str | None = None
    llr: float | None = None
    reason: str | None = None
    at: float = field(default_factory=time.time)  # Unix time in seconds


def build_enrollment_record(
    caller: Caller, name: str, added_count: int, *, force: bool, consent: str | None
) -> AuditRecord:
    reason = f"{added_count} added"
    if force:
        reason += ", forced"
    if consent:
        reason += CONSENT_PREFIX + consent
    return AuditRecord(caller, "enroll", name, reason=reason)


def add_audit_record(connection: sa.Connection, record: AuditRecord) -> int:
    """Return the id of the new row."""
    row = vars(record) | record.caller._asdict()
    del row["caller"]
    row.update(at=float(record.at), llr=_serialize_llr(record.llr))
    stored_row = rows.encrypt_row(
        rows.get_keyring(connection), audit, row, rows.read_active_key_id(connection)
    )
    primary_key: Any = connection.execute(_INSERT_RECORD, stored_row).inserted_primary_key
    # The speaker may have been deleted while the request was scored.
    if record.name and not connection.scalar(_SELECT_SPEAKER, {"speaker": record.name}):
        anonymize_records(connection, record.name)
    return int(primary_key.id)


def update_verdict(
    connection: sa.Connection, record_id: int, decision: str, llr: float | None, reason: str
) -> None:
    """Change the verdict of a record, unless the record was purged."""
    query = sa.select(audit.c.id, audit.c.at, audit.c.action).where(audit.c.id == record_id)
    row = connection.execute(query).mappings().first()
    if row:
        verdict = {"decision": decision, "llr": _serialize_llr(llr), "reason": reason}
        rows.upsert_row(connection, audit, {**row, **verdict})


def list_audit_records(
    connection: sa.Connection, before_id: int | None, limit: int
) -> dict[int, AuditRecord]:
    """Return up to `limit` records with an id below `before_id`, keyed by id, newest first."""
    query = audit.select().order_by(audit.c.id.desc()).limit(limit)
    if before_id:
        query = query.where(audit.c.id < before_id)
    records = {}
    for row in rows.select_rows(connection, audit, query, allow_damaged=True):
        record_id = row.pop("id")
        caller = Caller(row.pop("role"), row.pop("key_name"))
        row["llr"] = LLR_FORMAT.unpack(row["llr"])[0] if row["llr"] else None
        records[record_id] = AuditRecord(caller, **row)
    return records


def anonymize_records(connection: sa.Connection, name: str) -> None:
    """Replace `name` by one random id in all of its records, and remove their consent notes."""
    enrollments = sa.select(audit.c.id, audit.c.reason).where(
        audit.c.name == name, audit.c.action == "enroll"
    )
    for record_id, reason in connection.execute(enrollments).all():
        connection.execute(
            audit.update().where(audit.c.id == record_id).values(reason=remove_consent(reason))
        )
    connection.execute(audit.update().where(audit.c.name == name).values(name=generate_pseudonym()))


def generate_pseudonym() -> str:
    return f"deleted-{secrets.token_hex(8)}"


def remove_consent(reason: str | None) -> str | None:
    return reason and reason.partition(CONSENT_PREFIX)[0]


def _serialize_llr(llr: float | None) -> bytes:
    return b"" if llr is None else LLR_FORMAT.pack(llr)
