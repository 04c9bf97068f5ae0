"""The declaration of columns that hold data derived from a voice."""

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa


@dataclass(frozen=True)
class StoredValue:
    """The content of a voice column as the database holds it: a ciphertext, if the store is encrypted."""

    content: bytes = field(repr=False)


class VoiceData(sa.TypeDecorator[StoredValue]):
    """Refuses plain bytes, so that a statement that bypasses `rows.py` can't store a plaintext."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: StoredValue | None, dialect: sa.Dialect) -> bytes:
        if not isinstance(value, StoredValue):
            raise TypeError("write a voice column with the functions of voxkin.store.rows")
        return value.content

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> StoredValue | None:
        return None if value is None else StoredValue(value)


def declare_voice_column(name: str, *, bound_to: tuple[str, ...]) -> sa.Column[Any]:
    """Return a column of bytes that are encrypted whenever the store is.

    `bound_to` names the string or numeric columns that identify the row. Their values are the associated
    data of the ciphertext, so they must be known before the insert, and never be updated.
    """
    return sa.Column(name, VoiceData, nullable=False, info={"bound_to": bound_to})


def list_voice_columns(table: sa.Table) -> list[sa.Column[Any]]:
    return [column for column in table.columns if isinstance(column.type, VoiceData)]
