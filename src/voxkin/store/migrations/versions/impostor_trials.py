"""Measurements of one speaker's enrollment speech against another speaker's voiceprint."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "impostor_trials",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column(
            "test_name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), nullable=False
        ),
        sa.Column(
            "claimed_name",
            sa.String(200),
            sa.ForeignKey("speakers.name", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("sampling_key", sa.BigInteger, nullable=False),
        sa.Column("layout", sa.String(16), nullable=False),
        sa.Column("measurements", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("test_name", "claimed_name"),
        sqlite_autoincrement=True,
    )
