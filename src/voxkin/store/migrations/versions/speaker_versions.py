"""A version for each write of a speaker, so that a search index reads only what changed."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("speakers", sa.Column("version", sa.BigInteger, nullable=False, server_default="0"))
    op.create_index("ix_speakers_fingerprint_version", "speakers", ["fingerprint", "version", "name"])
    op.drop_index("ix_speakers_fingerprint", "speakers")
    op.create_table(
        "speakers_version",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("version", sa.BigInteger, nullable=False),
    )
