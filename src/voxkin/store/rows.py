"""Reading and writing rows of any table. Voice columns are plain bytes to the caller."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import sqlalchemy as sa

from voxkin.store.columns import StoredValue, list_voice_columns
from voxkin.store.encryption import NO_KEY_ID, DamagedValueError, Keyring, get_key_id
from voxkin.store.schema import encryption_keys

Row: TypeAlias = dict[str, Any]

_SELECT_ACTIVE_KEY_ID = sa.select(encryption_keys.c.key_id).where(encryption_keys.c.is_active)


def select_rows(
    connection: sa.Connection,
    table: sa.Table,
    query: sa.Select[Any],
    parameters: Mapping[str, Any] | None = None,
    *,
    allow_damaged: bool = False,
) -> list[Row]:
    """Run `query`, which selects the voice columns of `table` and those they are bound to, and decrypt it.

    With `allow_damaged`, a value that fails authentication is returned as empty bytes.
    """
    result = connection.execute(query, parameters, execution_options=table.info)
    column_names = list(result.keys())
    rows = [dict(zip(column_names, values, strict=True)) for values in result]
    decrypt_rows(get_keyring(connection), table, rows, allow_damaged=allow_damaged)
    return rows


def decrypt_rows(keyring: Keyring, table: sa.Table, rows: Sequence[Row], *, allow_damaged: bool) -> None:
    """Decrypt `rows` in place. `select_rows` describes `allow_damaged`."""
    for column in list_voice_columns(table):
        for row in rows:
            try:
                row[column.name] = decrypt_column(keyring, column, row)
            except DamagedValueError:
                if not allow_damaged:
                    raise
                row[column.name] = b""


def insert_rows(connection: sa.Connection, table: sa.Table, rows: Iterable[Mapping[str, Any]]) -> None:
    """Encrypt and insert `rows`, which all have the same keys. It needs a write transaction."""
    keyring = get_keyring(connection)
    key_id = read_active_key_id(connection)
    stored_rows = [encrypt_row(keyring, table, row, key_id) for row in rows]
    if stored_rows:
        connection.execute(table.insert(), stored_rows, execution_options=table.info)


def upsert_row(connection: sa.Connection, table: sa.Table, row: Mapping[str, Any]) -> None:
    """Encrypt `row`, and update the row with the same primary key, or insert one if there is none."""
    stored_row = encrypt_row(get_keyring(connection), table, row, read_active_key_id(connection))
    key_values = {f"where_{column.name}": row[column.name] for column in table.primary_key}
    result = connection.execute(_build_update(table), stored_row | key_values, execution_options=table.info)
    if not result.rowcount:
        connection.execute(table.insert().values(stored_row))


@cache
def _build_update(table: sa.Table) -> sa.Update:
    """Building the statement takes longer than executing it. A column's own name is reserved for SET."""
    return table.update().where(
        *(column == sa.bindparam(f"where_{column.name}") for column in table.primary_key)
    )


def upsert_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """`upsert_row` for distinct rows of a table with one primary key column. New rows take one statement."""
    [key_column] = table.primary_key
    keys = [row[key_column.name] for row in rows]
    stored_keys = set(connection.scalars(sa.select(key_column).where(key_column.in_(keys))))
    insert_rows(connection, table, [row for row in rows if row[key_column.name] not in stored_keys])
    for row in rows:
        if row[key_column.name] in stored_keys:
            upsert_row(connection, table, row)


def match_primary_key(table: sa.Table, row: Mapping[Any, Any]) -> sa.ColumnElement[bool]:
    return sa.and_(*(column == row[column.name] for column in table.primary_key))


def get_keyring(connection: sa.Connection) -> Keyring:
    keyring: Keyring = connection.get_execution_options()["keyring"]
    return keyring


def read_active_key_id(connection: sa.Connection) -> str:
    """Return the key for new values. The store holds the choice, so that every process follows a rotation."""
    return connection.scalar(_SELECT_ACTIVE_KEY_ID) or NO_KEY_ID


def encrypt_row(keyring: Keyring, table: sa.Table, row: Mapping[str, Any], key_id: str) -> Row:
    stored_row = dict(row)
    for column in list_voice_columns(table):
        content = keyring.encrypt_value(row[column.name], key_id, _build_associated_data(column, row))
        stored_row[column.name] = StoredValue(content)
    return stored_row


def decrypt_row(keyring: Keyring, table: sa.Table, stored_row: Mapping[Any, Any]) -> Row:
    row = dict(stored_row)
    for column in list_voice_columns(table):
        row[column.name] = decrypt_column(keyring, column, stored_row)
    return row


def decrypt_column(keyring: Keyring, column: sa.Column[Any], stored_row: Mapping[Any, Any]) -> bytes:
    content: bytes = stored_row[column.name].content
    if get_key_id(content) == NO_KEY_ID:  # building the associated data would dominate a large read
        return content
    return keyring.decrypt_value(content, _build_associated_data(column, stored_row))


def _build_associated_data(column: sa.Column[Any], row: Mapping[Any, Any]) -> bytes:
    row_identity = [row[name] for name in column.info["bound_to"]]
    return json.dumps([column.table.name, column.name, *row_identity]).encode()
