"""Groups of speakers, and the audio fingerprints of accepted answers."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "group_members",
        sa.Column("group_name", sa.String(200), primary_key=True),
        sa.Column(
            "name",
            sa.String(200),
            sa.ForeignKey("speakers.name", ondelete="CASCADE"),
            primary_key=True,
            index=True,
        ),
    )
    op.create_table(
        "answer_fingerprints",
        sa.Column(
            "name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
