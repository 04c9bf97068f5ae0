"""Copying the rows that belong to speakers from one store to another, for any table that references them."""

from collections.abc import Iterator, Set

import sqlalchemy as sa

from voxkin.store import rows
from voxkin.store.encryption import DamagedValueError
from voxkin.store.schema import list_speaker_columns

ROWS_PER_BATCH = 64
MAX_FILTERED_NAMES = 256  # each is a parameter of one statement


def copy_speaker_rows(
    source: sa.Connection,
    destination: sa.Connection,
    table: sa.Table,
    valid_names: Set[str],
    new_names: Set[str],
) -> None:
    """Copy the rows of which all speakers are in `valid_names`, and at least one is in `new_names`."""
    source_keyring = rows.get_keyring(source)
    conditions = []
    if len(valid_names) <= MAX_FILTERED_NAMES:  # so that copying a few speakers does not read the whole table
        conditions = [column.in_(sorted(valid_names)) for column in list_speaker_columns(table)]
    for batch in read_stored_batches(source, table, *conditions):
        selected_rows = []
        for stored_row in batch:
            names = {stored_row[column.name] for column in list_speaker_columns(table)}
            if names <= valid_names and names & new_names:
                row = rows.decrypt_row(source_keyring, table, stored_row)
                if table.autoincrement_column is not None:
                    del row[table.autoincrement_column.name]
                selected_rows.append(row)
        rows.insert_rows(destination, table, selected_rows)


def delete_speaker_rows(connection: sa.Connection, table: sa.Table, name: str) -> None:
    connection.execute(
        table.delete().where(sa.or_(*(column == name for column in list_speaker_columns(table))))
    )


def delete_damaged_rows(connection: sa.Connection, table: sa.Table) -> None:
    """Delete the rows with a ciphertext that fails authentication."""
    keyring = rows.get_keyring(connection)
    conditions = []
    for batch in read_stored_batches(connection, table):
        for stored_row in batch:
            try:
                rows.decrypt_row(keyring, table, stored_row)
            except DamagedValueError:
                conditions.append(rows.match_primary_key(table, stored_row))
    for condition in conditions:
        connection.execute(table.delete().where(condition))


def read_stored_batches(
    connection: sa.Connection, table: sa.Table, *conditions: sa.ColumnElement[bool]
) -> Iterator[list[rows.Row]]:
    """Yield the rows in primary key order, without decrypting them. Only one batch is in memory."""
    batch_size = table.info.get("batch_size", ROWS_PER_BATCH)
    query = (
        table.select().where(*conditions).order_by(*table.primary_key).execution_options(yield_per=batch_size)
    )
    with connection.execute(query) as result:
        for batch in result.mappings().partitions():
            yield [dict(row) for row in batch]
