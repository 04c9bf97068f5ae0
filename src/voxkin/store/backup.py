"""Copying a whole store to a backup, and merging a backup into a store."""

import math
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

import sqlalchemy as sa

from voxkin.errors import InputError
from voxkin.progress import ProgressCallback, track_progress
from voxkin.store import rows
from voxkin.store.audit import generate_pseudonym, remove_consent
from voxkin.store.columns import list_voice_columns
from voxkin.store.encryption import NO_KEY_ID, get_key_id
from voxkin.store.key_rotation import write_key_ids
from voxkin.store.schema import (
    AUDIT_PURGE_ID,
    api_keys,
    audit,
    deletions,
    encryption_keys,
    impostor_trials,
    list_speaker_data_tables,
    lockouts,
    metadata,
    models,
    speakers,
)
from voxkin.store.speaker_data import copy_speaker_rows, delete_damaged_rows, read_stored_batches
from voxkin.store.store import erase_speakers, read_audit_purge_time, read_model
from voxkin.store.transfer import Validators, copy_speakers


@dataclass(frozen=True)
class RestoreSummary:
    """The fields of `voxkin store restore --json`, which count speakers."""

    restored: int
    deleted: int  # that are in the backup and were not restored, because they were deleted afterward
    kept: int  # that the backup lacks, and that remain in the store
    erased: int  # that were in the store, and that the backup records as deleted


def copy_all_tables(source: sa.Connection, backup: sa.Connection, progress: ProgressCallback) -> str:
    """Fill the empty store `backup`, and return the id of its only key.

    That is the source's active key, or else the primary key. A value that already has it is copied
    unchanged, so that a backup of an encrypted store needs no key.
    """
    keyring = rows.get_keyring(source)
    key_id = rows.read_active_key_id(source)
    if key_id == NO_KEY_ID:
        key_id = keyring.primary_key_id
    write_key_ids(backup, key_id)
    for table in metadata.sorted_tables:
        if table is encryption_keys:
            continue
        row_count = count_rows(source, table)
        copied_count = 0
        voice_columns = list_voice_columns(table)
        for batch in read_stored_batches(source, table):
            for row in batch:
                if any(get_key_id(row[column.name].content) != key_id for column in voice_columns):
                    row.update(
                        rows.encrypt_row(keyring, table, rows.decrypt_row(keyring, table, row), key_id)
                    )
            backup.execute(table.insert(), batch)
            copied_count += len(batch)
            progress(f"Copying {table.name}", copied_count, row_count)
    return key_id


def merge_backup(
    backup: sa.Connection, store: sa.Connection, validators: Validators, progress: ProgressCallback
) -> RestoreSummary:
    """Write the backup's speakers, API keys and audit log. No deletion or revocation in `store` is undone."""
    erased_count = _apply_deletions(backup, store)
    for table in (impostor_trials, *list_speaker_data_tables()):
        delete_damaged_rows(store, table)
    select_ids = sa.select(speakers.c.name, speakers.c.id)
    backup_ids = dict(backup.execute(select_ids).all())
    stored_ids = dict(store.execute(select_ids).all())
    deleted_ids = set(store.scalars(sa.select(deletions.c.id)))
    deleted_names = {name for name, speaker_id in backup_ids.items() if speaker_id in deleted_ids}
    # A name with another id was enrolled anew, and may be another person.
    names = {
        name for name, speaker_id in backup_ids.items() if stored_ids.get(name, speaker_id) == speaker_id
    }
    names -= deleted_names

    tracked_names = track_progress(sorted(names), progress, "Restoring", len(names))
    copy_speakers(backup, store, tracked_names, validators, "repair")
    _repair_models(backup, store, validators)
    # The store's own lockouts are newer. Challenges are not restored, because they may have been used since.
    copy_speaker_rows(backup, store, lockouts, names, names - set(stored_ids))
    _merge_api_keys(backup, store)
    _merge_audit_log(backup, store, names)
    _merge_deletions(backup, store, set(stored_ids.values()) | deleted_ids)
    return RestoreSummary(len(names), len(deleted_names), len(set(stored_ids) - names), erased_count)


def count_rows(connection: sa.Connection, table: sa.Table) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _apply_deletions(backup: sa.Connection, store: sa.Connection) -> int:
    """Erase the speakers whose deletion only the backup records, and return their number.

    A speaker who was used after that deletion is kept, because the deletion was not meant for this store.
    """
    deletion_times = dict(backup.execute(sa.select(deletions.c.id, deletions.c.at)).all())
    query = sa.select(speakers.c.name, speakers.c.id, speakers.c.last_used_at)
    names = [
        row.name for row in store.execute(query) if row.last_used_at < deletion_times.get(row.id, -math.inf)
    ]
    for name in names:
        erase_speakers(store, speakers.c.name == name)
    return len(names)


def _repair_models(backup: sa.Connection, store: sa.Connection, validators: Validators) -> None:
    """Replace only damaged copies, because an intact one may have a newer calibration."""
    select_fingerprints = sa.select(models.c.fingerprint)
    for fingerprint in set(backup.scalars(select_fingerprints)) & set(store.scalars(select_fingerprints)):
        try:
            validators.validate_model(read_model(store, fingerprint))
        except InputError:
            rows.upsert_row(
                store, models, {"fingerprint": fingerprint, "content": read_model(backup, fingerprint)}
            )


def _merge_api_keys(backup: sa.Connection, store: sa.Connection) -> None:
    stored_keys = {row.digest: row for row in store.execute(api_keys.select())}
    stored_names = {row.name for row in stored_keys.values()}
    for row in backup.execute(api_keys.select()).mappings():
        stored_key = stored_keys.get(row["digest"])
        if stored_key is None:
            # Another key of the same name has superseded this one.
            if row["revoked_at"] is not None or row["name"] not in stored_names:
                store.execute(api_keys.insert(), dict(row))
        elif stored_key.revoked_at is None and row["revoked_at"] is not None:
            rows.upsert_row(store, api_keys, dict(row))


def _merge_audit_log(backup: sa.Connection, store: sa.Connection, restored_names: Set[str]) -> None:
    """Append the entries that `store` lacks and has not purged. They keep their ids if it has no entry."""
    keeps_ids = not count_rows(store, audit)
    purge_time = read_audit_purge_time(store)
    backup_names = set(backup.scalars(sa.select(speakers.c.name)))
    pseudonyms: dict[str, str] = defaultdict(generate_pseudonym)
    for batch in read_stored_batches(backup, audit):
        stored_entries = set()
        if not keeps_ids:
            times = [row["at"] for row in batch]
            query = sa.select(audit.c.at, audit.c.action).where(audit.c.at.in_(times))
            stored_entries = {tuple(row) for row in store.execute(query)}
        new_rows = [
            rows.decrypt_row(rows.get_keyring(backup), audit, row)
            for row in batch
            if row["at"] >= purge_time and (row["at"], row["action"]) not in stored_entries
        ]
        for row in new_rows:
            if row["name"] in backup_names and row["name"] not in restored_names:
                row.update(name=pseudonyms[row["name"]], reason=remove_consent(row["reason"]))
            if not keeps_ids:
                del row["id"]
        rows.insert_rows(store, audit, new_rows)
    if keeps_ids and store.dialect.name == "postgresql":
        store.exec_driver_sql("SELECT setval(pg_get_serial_sequence('audit', 'id'), max(id)) FROM audit")


def _merge_deletions(backup: sa.Connection, store: sa.Connection, known_ids: Set[str]) -> None:
    for batch in read_stored_batches(backup, deletions):
        new_rows = [row for row in batch if row["id"] not in known_ids and row["id"] != AUDIT_PURGE_ID]
        rows.insert_rows(store, deletions, new_rows)
    purge_time = max(read_audit_purge_time(backup), read_audit_purge_time(store))
    if purge_time:
        rows.upsert_row(store, deletions, {"id": AUDIT_PURGE_ID, "at": purge_time})
