"""Encrypting, backing up, restoring and checking a store, while other processes use it."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from voxkin.errors import InputError, StoreError, raise_problems
from voxkin.files import PathLike, create_new_file
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.store.backup import RestoreSummary, copy_all_tables, count_rows, merge_backup
from voxkin.store.database import Database
from voxkin.store.encryption import KEY_VARIABLE, NO_KEY_ID, load_keyring
from voxkin.store.integrity import find_problems
from voxkin.store.key_rotation import convert_to_primary_key, read_key_ids
from voxkin.store.schema import speakers
from voxkin.store.store import Store
from voxkin.workflows.speakers import build_validators


@dataclass(frozen=True)
class EncryptionSummary:
    """The fields of `voxkin store encrypt --json` and `rotate-key --json`."""

    key_id: str
    converted_rows: int


@dataclass(frozen=True)
class StoreSummary:
    """The fields of `voxkin store backup --json` and `check --json`."""

    speakers: int
    key_ids: list[str]  # "none" stands for unencrypted values


def encrypt_store(
    location: PathLike | None, progress: ProgressCallback = ignore_progress
) -> EncryptionSummary:
    """Encrypt all voice data with the first key of `VOXKIN_ENCRYPTION_KEY`. A repeated call resumes."""
    with closing(Database(location, create=False)) as database:
        key_id = database.keyring.primary_key_id
        if key_id == NO_KEY_ID:
            raise InputError(f"{KEY_VARIABLE} is not set. Create a key with 'voxkin store generate-key'.")
        return EncryptionSummary(key_id, convert_to_primary_key(database, progress))


def rotate_key(location: PathLike | None, progress: ProgressCallback = ignore_progress) -> EncryptionSummary:
    """`encrypt_store`, but it refuses to run without a retired key, because nothing could change."""
    if len(load_keyring().key_ids) < 2:
        raise InputError(f"a rotation needs two keys. Set {KEY_VARIABLE}=NEW_KEY,OLD_KEY.")
    return encrypt_store(location, progress)


def back_up_store(
    location: PathLike | None, path: PathLike, progress: ProgressCallback = ignore_progress
) -> StoreSummary:
    """Write one consistent state of the store to a new SQLite file."""
    with (
        create_new_file(Path(path)) as temporary_path,
        closing(Database(location, create=False, snapshot=True)) as source,
        closing(Database(temporary_path)) as backup,
        source.begin_transaction() as source_connection,
        backup.begin_transaction(write=True) as backup_connection,
    ):
        key_id = copy_all_tables(source_connection, backup_connection, progress)
        return StoreSummary(count_rows(backup_connection, speakers), [key_id])


def restore_store(
    location: PathLike | None, path: PathLike, progress: ProgressCallback = ignore_progress
) -> RestoreSummary:
    """Check a backup, and merge it into the store in one transaction. A missing store is created."""
    with closing(Store(Path(path).absolute(), create=False, snapshot=True).database) as backup:
        _check_database(backup, progress)
        with closing(Store(location).database) as database:
            with (
                backup.begin_transaction() as backup_connection,
                database.begin_transaction(write=True) as connection,
            ):
                summary = merge_backup(backup_connection, connection, build_validators(backup.name), progress)
            if summary.erased:
                database.erase_stale_copies()
            return summary


def check_store(location: PathLike | None, progress: ProgressCallback = ignore_progress) -> StoreSummary:
    """Read and validate a whole store or backup. Raises `InputError` with the problems, if there are any."""
    with closing(Store(location, create=False, snapshot=True).database) as database:
        return _check_database(database, progress)


def _check_database(database: Database, progress: ProgressCallback) -> StoreSummary:
    with database.begin_transaction() as connection:
        validators = build_validators("the store", decode_voiceprints=True)
        problems = find_problems(connection, validators, progress)
        raise_problems(problems, StoreError)
        return StoreSummary(count_rows(connection, speakers), read_key_ids(connection))
