"""The audit log's LLRs as bytes, so that they can be encrypted: a big-endian double, or empty for none."""

import struct
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        conversion = "coalesce(float8send(llr), ''::bytea)"
        op.alter_column("audit", "llr", type_=sa.LargeBinary, nullable=False, postgresql_using=conversion)
        return
    driver_connection: Any = connection.connection.driver_connection
    driver_connection.create_function("pack_llr", 1, _pack_llr)
    op.execute("UPDATE audit SET llr = pack_llr(llr)")
    # SQLite changes a type by replacing the table, and dropping the old one cascades to `streams`.
    op.execute("CREATE TABLE saved_streams AS SELECT * FROM streams")
    with op.batch_alter_table("audit") as batch:
        batch.alter_column("llr", type_=sa.LargeBinary, nullable=False)
    op.execute("INSERT OR IGNORE INTO streams SELECT * FROM saved_streams")
    op.drop_table("saved_streams")


def _pack_llr(llr: float | None) -> bytes:
    return b"" if llr is None else struct.pack(">d", llr)
