"""Which keys a store needs, and the resumable conversion of its values to another key."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from voxkin.errors import StoreError
from voxkin.progress import ProgressCallback, track_progress
from voxkin.store import rows
from voxkin.store.columns import list_voice_columns
from voxkin.store.database import Database
from voxkin.store.encryption import HEADER_BYTES, KEY_VARIABLE, NO_KEY_ID, DamagedValueError, build_header
from voxkin.store.schema import encryption_keys, list_voice_tables

ROWS_PER_TRANSACTION = 32

logger = logging.getLogger(__name__)


def read_key_ids(connection: sa.Connection) -> list[str]:
    """Return the keys that stored values may have. There are several during a conversion."""
    return sorted(connection.scalars(sa.select(encryption_keys.c.key_id))) or [NO_KEY_ID]


def require_keys(connection: sa.Connection) -> list[str]:
    """Return `read_key_ids`, or raise `StoreError` if this process lacks one of those keys."""
    key_ids = read_key_ids(connection)
    for key_id in key_ids:
        rows.get_keyring(connection).require_key(key_id)
    return key_ids


def prepare_encryption(database: Database) -> None:
    """Check that the store and `VOXKIN_ENCRYPTION_KEY` agree. An empty store adopts the primary key."""
    with database.begin_transaction() as connection:
        key_ids = require_keys(connection)
    if len(key_ids) > 1:
        command = "encrypt" if NO_KEY_ID in key_ids else "rotate-key"
        logger.warning("'voxkin store %s' has not finished. If it was interrupted, run it again.", command)
    if key_ids != [NO_KEY_ID] or database.keyring.primary_key_id == NO_KEY_ID:
        return
    with database.begin_transaction(write=True) as connection:
        if require_keys(connection) != [NO_KEY_ID]:  # another process was first
            return
        if any(connection.scalar(sa.select(table.select().exists())) for table in list_voice_tables()):
            raise StoreError(
                f"it is not encrypted, but {KEY_VARIABLE} is set. Run 'voxkin store encrypt', "
                "or unset the variable."
            )
        write_key_ids(connection, database.keyring.primary_key_id)


def write_key_ids(
    connection: sa.Connection, active_key_id: str, previous_key_ids: Sequence[str] = ()
) -> None:
    connection.execute(encryption_keys.delete())
    for key_id in {active_key_id, *previous_key_ids}:
        connection.execute(encryption_keys.insert().values(key_id=key_id, is_active=key_id == active_key_id))


def convert_to_primary_key(database: Database, progress: ProgressCallback) -> int:
    """Encrypt every voice column with the primary key, and return the number of rows that changed.

    Each transaction leaves a usable store, so other processes keep working and a repeated call resumes.
    """
    key_id = database.keyring.primary_key_id
    with database.begin_transaction(write=True) as connection:
        previous_key_ids = require_keys(connection)
        write_key_ids(connection, key_id, previous_key_ids)

    converted_count = 0
    damaged_count = 0
    for table in list_voice_tables():
        primary_keys = _list_unconverted_rows(database, table, key_id)
        starts = range(0, len(primary_keys), ROWS_PER_TRANSACTION)
        for start in track_progress(starts, progress, f"Encrypting {table.name}", len(starts)):
            damaged_count += _convert_rows(
                database, table, primary_keys[start : start + ROWS_PER_TRANSACTION]
            )
        converted_count += len(primary_keys)
    if damaged_count:
        raise StoreError(
            f"{database.name}: {damaged_count} damaged rows keep their old key. "
            "Run 'voxkin store check', delete or restore those speakers, and run this command again."
        )

    if NO_KEY_ID in previous_key_ids:
        database.rewrite_tables(list_voice_tables())  # unused pages can hold plaintexts
    with database.begin_transaction(write=True) as connection:
        if rows.read_active_key_id(connection) != key_id:
            raise StoreError("another process started a rotation to a different key. Let that one finish.")
        write_key_ids(connection, key_id)
    return converted_count


def _list_unconverted_rows(database: Database, table: sa.Table, key_id: str) -> Sequence[Mapping[Any, Any]]:
    has_other_header = [
        sa.func.substr(column, 1, HEADER_BYTES, type_=sa.LargeBinary).is_distinct_from(build_header(key_id))
        for column in list_voice_columns(table)
    ]
    with database.begin_transaction() as connection:
        return (
            connection.execute(sa.select(*table.primary_key).where(sa.or_(*has_other_header)))
            .mappings()
            .all()
        )


def _convert_rows(database: Database, table: sa.Table, primary_keys: Sequence[Mapping[Any, Any]]) -> int:
    """Rewrite the rows with the active key in one transaction, and return the number of damaged ones."""
    damaged_count = 0
    with database.begin_transaction(write=True) as connection:
        start_time = time.monotonic()
        for primary_key in primary_keys:
            query = table.select().where(rows.match_primary_key(table, primary_key))
            try:
                for row in rows.select_rows(connection, table, query):  # none, if it was deleted meanwhile
                    rows.upsert_row(connection, table, row)
            except DamagedValueError:
                damaged_count += 1
    # SQLite's writers poll for the lock, and would starve if it were held all the time.
    time.sleep(time.monotonic() - start_time)
    return damaged_count
