"""Speakers, their voiceprints, and a copy of each model that a voiceprint depends on."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import sqlalchemy as sa

from voxkin.files import PathLike
from voxkin.store import impostor_trials, rows, schema, speaker_changes
from voxkin.store.audit import AuditRecord, Caller, add_audit_record, anonymize_records
from voxkin.store.database import Database, ReadOnlyStoreError
from voxkin.store.encryption import DamagedValueError
from voxkin.store.impostor_trials import ImpostorRecord, ImpostorVersion
from voxkin.store.key_rotation import prepare_encryption, require_keys
from voxkin.store.schema import audit, deletions, group_members, models, speakers, voiceprints

LAST_USED_RESOLUTION_SECONDS = 60  # so that a burst of verifications causes one write
MAX_REWRITTEN_BYTES = 500e6  # rewriting a larger SQLite file for one deletion would stall the service


@dataclass(frozen=True)
class SpeakerRecord:
    """One row of the `speakers` table, without its `version`. The field names are column names."""

    name: str
    fingerprint: str  # of the model that made the voiceprint
    revision: str  # a random token that changes with every write of the voiceprint
    speech_seconds: float
    consent: str | None
    enrolled_at: float  # Unix time in seconds
    last_used_at: float
    sketch: bytes = field(repr=False)  # the search embedding, or empty if the model has none
    id: str  # a random token that identifies the speaker in backups, without the name


_SELECT_SPEAKERS = sa.select(*(speakers.c[item.name] for item in fields(SpeakerRecord)))
_SELECT_SPEAKER = _SELECT_SPEAKERS.where(speakers.c.name == sa.bindparam("speaker"))
# One statement, because two could see different revisions on PostgreSQL.
_SELECT_VOICEPRINTS = _SELECT_SPEAKERS.add_columns(voiceprints.c.content).outerjoin(voiceprints)


class Store:
    """Reads and writes speakers. `Database` describes the parameters."""

    def __init__(
        self, location: PathLike | None = None, *, create: bool = True, snapshot: bool = False
    ) -> None:
        self.database = Database(location, create=create, snapshot=snapshot)
        if snapshot:  # which is only read, so it may be unencrypted while a key is set
            with self.database.begin_transaction() as connection:
                require_keys(connection)
        else:
            prepare_encryption(self.database)

    def list_speakers(self, after: str | None = None, limit: int | None = None) -> list[SpeakerRecord]:
        """Return up to `limit` speakers whose name sorts after `after`, sorted by name."""
        query = _SELECT_SPEAKERS.order_by(speakers.c.name).limit(limit)
        if after:
            query = query.where(speakers.c.name > after)
        with self.database.begin_transaction() as connection:
            return _select_speakers(connection, query)

    def list_names(self) -> list[str]:
        """Return the names of all speakers, sorted."""
        with self.database.begin_transaction() as connection:
            return list(connection.scalars(sa.select(speakers.c.name).order_by(speakers.c.name)).all())

    def list_model_names(self, fingerprint: str) -> list[str]:
        """Return the names of the speakers of one model, in any order."""
        with self.database.begin_transaction() as connection:
            return speaker_changes.list_names(connection, fingerprint)

    def list_group_names(self, group: str) -> dict[str, list[str]]:
        """Return the names of the members of `group`, by model fingerprint."""
        query = sa.select(speakers.c.fingerprint, speakers.c.name).join(group_members)
        names: dict[str, list[str]] = {}
        with self.database.begin_transaction() as connection:
            for fingerprint, name in connection.execute(
                query.where(group_members.c.group_name == group)
            ).all():
                names.setdefault(fingerprint, []).append(name)
        return names

    def find_speaker(self, name: str) -> SpeakerRecord | None:
        with self.database.begin_transaction() as connection:
            return find_speaker(connection, name)

    def find_speaker_and_version(self, name: str) -> tuple[SpeakerRecord | None, ImpostorVersion]:
        """Return `find_speaker` and `read_impostor_version` in one transaction, which saves round trips."""
        with self.database.begin_transaction() as connection:
            return find_speaker(connection, name), impostor_trials.read_version(connection)

    def read_voiceprint(self, name: str) -> tuple[SpeakerRecord, bytes] | None:
        """Return a speaker and the voiceprint of the same revision, or None if `name` is not enrolled.

        The bytes are empty if the voiceprint's row is missing or its ciphertext is damaged.
        """
        with self.database.begin_transaction() as connection:
            return read_voiceprint(connection, name)

    def read_voiceprints(self, names: Sequence[str]) -> list[tuple[SpeakerRecord, bytes]]:
        """`read_voiceprint` for those of `names` that are enrolled, in that order."""
        with self.database.begin_transaction() as connection:
            return read_voiceprints(connection, names)

    def read_model(self, fingerprint: str) -> bytes:
        """Return the stored model file, or empty bytes if there is none."""
        with self.database.begin_transaction() as connection:
            return read_model(connection, fingerprint)

    def refresh_model(self, fingerprint: str, content: bytes) -> None:
        """Update any stored copy of a model: recalibration changes the file but not the fingerprint."""
        stored_content = self.read_model(fingerprint)
        if not stored_content or stored_content == content:
            return
        with self.database.begin_transaction(write=True) as connection:
            rows.upsert_row(connection, models, {"fingerprint": fingerprint, "content": content})
            delete_unused_models(connection)  # its last speaker may have been deleted meanwhile

    def write_voiceprint(
        self,
        name: str,
        previous: SpeakerRecord | None,
        voiceprint: bytes,
        *,
        fingerprint: str,
        get_model_bytes: Callable[[], bytes],
        speech_seconds: float,
        search_embedding: bytes,
        consent: str | None,
        audit_record: AuditRecord | None = None,
    ) -> bool:
        """Write a voiceprint if the speaker's stored revision is still that of `previous` (compare-and-swap).

        Returns False, and writes nothing, if another writer changed the speaker first. `get_model_bytes` is
        called only if the store has no copy of the model. `audit_record` is written in the same transaction.
        """
        now = time.time()
        expected_revision = previous.revision if previous else None
        previous_consent = previous.consent if previous else None
        speaker = SpeakerRecord(
            name=name,
            fingerprint=fingerprint,
            revision=secrets.token_hex(16),
            speech_seconds=speech_seconds,
            consent=consent or previous_consent,
            enrolled_at=previous.enrolled_at if previous else now,
            last_used_at=now,
            sketch=search_embedding,
            id=previous.id if previous else secrets.token_hex(16),
        )
        with self.database.begin_transaction(write=True) as connection:
            if read_revision(connection, name) != expected_revision:
                return False
            write_speakers(connection, [(speaker, voiceprint)], lambda _fingerprint: get_model_bytes())
            impostor_trials.delete_records_of_other_models(connection, name, fingerprint)
            delete_unused_models(connection)
            if audit_record:
                add_audit_record(connection, audit_record)
        return True

    def read_impostor_version(self) -> ImpostorVersion:
        """Return a value that changes whenever any process adds or deletes impostor trials."""
        with self.database.begin_transaction() as connection:
            return impostor_trials.read_version(connection)

    def read_impostor_records(self) -> list[ImpostorRecord]:
        with self.database.begin_transaction() as connection:
            return impostor_trials.read_records(connection)

    def append_impostor_records(
        self,
        records: Sequence[ImpostorRecord],
        scored_speakers: Sequence[SpeakerRecord],
        max_measurement_bytes: int,
    ) -> None:
        """Add `records` between `scored_speakers`, except any speaker deleted or replaced since scoring."""
        identities = {(speaker.name, speaker.fingerprint, speaker.enrolled_at) for speaker in scored_speakers}
        query = sa.select(speakers.c.name, speakers.c.fingerprint, speakers.c.enrolled_at).where(
            speakers.c.name.in_([speaker.name for speaker in scored_speakers])
        )
        with self.database.begin_transaction(write=True) as connection:
            names = {row.name for row in connection.execute(query) if tuple(row) in identities}
            current_records = select_new_records(records, names, names)
            impostor_trials.append_records(connection, current_records, max_measurement_bytes)

    def update_last_used(self, speaker: SpeakerRecord) -> None:
        now = time.time()
        if now - speaker.last_used_at <= LAST_USED_RESOLUTION_SECONDS:
            return
        statement = speakers.update().where(speakers.c.name == speaker.name).values(last_used_at=now)
        # A read-only store can still verify.
        with suppress(ReadOnlyStoreError), self.database.begin_transaction(write=True) as connection:
            connection.execute(statement)

    def add_audit_record(self, record: AuditRecord) -> None:
        with self.database.begin_transaction(write=True) as connection:
            add_audit_record(connection, record)

    def delete_speaker(self, name: str, caller: Caller | None = None) -> bool:
        """Erase a speaker, and return whether `name` was enrolled. `caller` gets an audit record."""
        with self.database.begin_transaction(write=True) as connection:
            if caller and read_revision(connection, name):
                add_audit_record(connection, AuditRecord(caller, "delete", name))
            deleted_names = erase_speakers(connection, speakers.c.name == name)
        if deleted_names:
            self.database.erase_stale_copies(MAX_REWRITTEN_BYTES)
        return bool(deleted_names)

    def delete_unused_since(self, cutoff_time: float) -> list[str]:
        """Erase speakers last used, and audit records written, before a Unix time. Return the names."""
        with self.database.begin_transaction(write=True) as connection:
            connection.execute(audit.delete().where(audit.c.at < cutoff_time))
            purge_time = max(min(cutoff_time, time.time()), read_audit_purge_time(connection))
            rows.upsert_row(connection, deletions, {"id": schema.AUDIT_PURGE_ID, "at": purge_time})
            deleted_names = erase_speakers(connection, speakers.c.last_used_at < cutoff_time)
        self.database.erase_stale_copies()
        return deleted_names


def read_voiceprint(connection: sa.Connection, name: str) -> tuple[SpeakerRecord, bytes] | None:
    """`Store.read_voiceprint`, within the caller's transaction."""
    return next(iter(read_voiceprints(connection, [name])), None)


def read_voiceprints(connection: sa.Connection, names: Sequence[str]) -> list[tuple[SpeakerRecord, bytes]]:
    """`Store.read_voiceprints`, within the caller's transaction."""
    query = _SELECT_VOICEPRINTS.where(speakers.c.name.in_(names))
    entries = {}
    for row in rows.select_rows(connection, speakers, query, allow_damaged=True):
        content = b""
        if row["content"] is not None:
            with suppress(DamagedValueError):
                content = rows.decrypt_column(rows.get_keyring(connection), voiceprints.c.content, row)
        del row["content"]
        entries[row["name"]] = (SpeakerRecord(**row), content)
    return [entries[name] for name in names if name in entries]


def read_model(connection: sa.Connection, fingerprint: str) -> bytes:
    query = models.select().where(models.c.fingerprint == fingerprint)
    model_rows = rows.select_rows(connection, models, query, allow_damaged=True)
    return model_rows[0]["content"] if model_rows else b""


def read_revision(connection: sa.Connection, name: str) -> str | None:
    revision: str | None = connection.scalar(sa.select(speakers.c.revision).where(speakers.c.name == name))
    return revision


def read_audit_purge_time(connection: sa.Connection) -> float:
    return connection.scalar(sa.select(deletions.c.at).where(deletions.c.id == schema.AUDIT_PURGE_ID)) or 0.0


def _select_speakers(
    connection: sa.Connection, query: sa.Select[Any], **parameters: str
) -> list[SpeakerRecord]:
    """One damaged search embedding must not prevent listing the others."""
    speaker_rows = rows.select_rows(connection, speakers, query, parameters, allow_damaged=True)
    return [SpeakerRecord(**row) for row in speaker_rows]


def find_speaker(connection: sa.Connection, name: str) -> SpeakerRecord | None:
    return next(iter(_select_speakers(connection, _SELECT_SPEAKER, speaker=name)), None)


def find_speakers(connection: sa.Connection, names: Sequence[str]) -> dict[str, SpeakerRecord]:
    records = _select_speakers(connection, _SELECT_SPEAKERS.where(speakers.c.name.in_(names)))
    return {record.name: record for record in records}


def erase_speakers(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[str]:
    """Delete the speakers, and by cascade every row that references them. Return their sorted names."""
    # `DELETE ... RETURNING` would need SQLite 3.35.
    erased_speakers = connection.execute(sa.select(speakers.c.name, speakers.c.id).where(condition)).all()
    connection.execute(speakers.delete().where(condition))
    for name, speaker_id in erased_speakers:
        anonymize_records(connection, name)
        record_deletion(connection, speaker_id)
    if erased_speakers:
        speaker_changes.increase_version(connection)
    delete_unused_models(connection)
    return sorted(speaker.name for speaker in erased_speakers)


def record_deletion(connection: sa.Connection, speaker_id: str) -> None:
    """Prevent a restore from adding the speaker again."""
    rows.upsert_row(connection, deletions, {"id": speaker_id, "at": time.time()})


def select_new_records(
    records: Iterable[ImpostorRecord], stored_names: set[str], new_names: set[str]
) -> list[ImpostorRecord]:
    """Return the records that have both speakers in `stored_names`, and at least one in `new_names`."""
    selected_records = []
    for record in records:
        pair = set(record.names)
        if pair <= stored_names and pair & new_names:
            selected_records.append(record)
    return selected_records


def write_speakers(
    connection: sa.Connection,
    entries: Sequence[tuple[SpeakerRecord, bytes]],
    get_model_bytes: Callable[[str], bytes],
) -> None:
    """Add or replace speakers with distinct names, with their voiceprints and any missing model."""
    if not entries:
        return
    stored_fingerprints = set(connection.scalars(sa.select(models.c.fingerprint)))
    for fingerprint in {speaker.fingerprint for speaker, _ in entries} - stored_fingerprints:
        model_content = get_model_bytes(fingerprint)
        rows.insert_rows(connection, models, [{"fingerprint": fingerprint, "content": model_content}])
    version = speaker_changes.increase_version(connection)
    rows.upsert_rows(connection, speakers, [vars(speaker) | {"version": version} for speaker, _ in entries])
    voiceprint_rows = [{"name": speaker.name, "content": content} for speaker, content in entries]
    rows.upsert_rows(connection, voiceprints, voiceprint_rows)


def delete_unused_models(connection: sa.Connection) -> None:
    is_referenced = sa.exists().where(speakers.c.fingerprint == models.c.fingerprint)
    connection.execute(models.delete().where(~is_referenced))
