"""The current tables. Every change needs a migration, and `SCHEMA_REVISION` names the latest one."""

from typing import Any

import sqlalchemy as sa

from voxkin.store.columns import declare_voice_column, list_voice_columns

SCHEMA_REVISION = "0008"

metadata = sa.MetaData()
models = sa.Table(
    "models",
    metadata,
    sa.Column("fingerprint", sa.String(64), primary_key=True),
    declare_voice_column("content", bound_to=("fingerprint",)),  # a model holds its cohort's voiceprints
    # `batch_size` is the number of rows that a copy holds in memory. Large rows get a longer timeout.
    info={"batch_size": 1, "has_large_rows": True},
)
speakers = sa.Table(
    "speakers",
    metadata,
    sa.Column("name", sa.String(200), primary_key=True),
    sa.Column("fingerprint", sa.String(64), sa.ForeignKey("models.fingerprint"), nullable=False),
    sa.Column("revision", sa.String(32), nullable=False),
    sa.Column("speech_seconds", sa.Double, nullable=False),
    sa.Column("consent", sa.Text),
    sa.Column("enrolled_at", sa.Double, nullable=False),  # Unix time, because SQLite drops time zones
    sa.Column("last_used_at", sa.Double, nullable=False),
    declare_voice_column("sketch", bound_to=("name",)),  # the embedding that identification searches
    sa.Column(
        "id", sa.String(32), nullable=False, server_default=""
    ),  # constant until the speaker is deleted
    sa.Column("version", sa.BigInteger, nullable=False, server_default="0"),  # at the latest write
    # With `name`, listing a model's speakers reads no search embedding.
    sa.Index("ix_speakers_fingerprint_version", "fingerprint", "version", "name"),
)
# At most one row, whose version increases with every write or deletion of a speaker.
speakers_version = sa.Table(
    "speakers_version",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
)
# A separate table, so that updating `speakers.last_used_at` does not rewrite the voiceprint.
voiceprints = sa.Table(
    "voiceprints",
    metadata,
    sa.Column("name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), primary_key=True),
    declare_voice_column("content", bound_to=("name",)),
)
# Measurements and not LLRs, because a model's calibration can change while its fingerprint stays the same.
impostor_trials = sa.Table(
    "impostor_trials",
    metadata,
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
    declare_voice_column("measurements", bound_to=("test_name", "claimed_name")),
    sa.UniqueConstraint("test_name", "claimed_name"),
    sqlite_autoincrement=True,
)
group_members = sa.Table(
    "group_members",
    metadata,
    sa.Column("group_name", sa.String(200), primary_key=True),
    sa.Column(
        "name",
        sa.String(200),
        sa.ForeignKey("speakers.name", ondelete="CASCADE"),
        primary_key=True,
        index=True,
    ),
)
# The audio fingerprint of the service's latest accepted answers. The enrollment's is in the voiceprint.
answer_fingerprints = sa.Table(
    "answer_fingerprints",
    metadata,
    sa.Column("name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), primary_key=True),
    declare_voice_column("content", bound_to=("name",)),
)
challenges = sa.Table(
    "challenges",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column(
        "name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), nullable=False, index=True
    ),
    sa.Column("prompt", sa.Text),  # NULL after the challenge is consumed
    sa.Column("expires_at", sa.Double, nullable=False, index=True),
)
lockouts = sa.Table(
    "lockouts",
    metadata,
    sa.Column("name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), primary_key=True),
    sa.Column("failures", sa.Integer, nullable=False),  # consecutive rejects
    sa.Column("failed_at", sa.Double, nullable=False),
)
audit = sa.Table(
    "audit",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Column("role", sa.String(16), nullable=False),
    sa.Column("action", sa.String(16), nullable=False),
    sa.Column("name", sa.String(200), index=True),
    sa.Column("decision", sa.String(16)),
    declare_voice_column("llr", bound_to=("at", "action")),
    sa.Column("reason", sa.Text),
    sa.Column("key_name", sa.String(64)),
    info={"batch_size": 500},
)
# The rest of a stream's result is its audit entry, which is updated when the decision changes.
streams = sa.Table(
    "streams",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column(
        "audit_id",
        sa.BigInteger().with_variant(sa.Integer, "sqlite"),
        sa.ForeignKey("audit.id", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    sa.Column("mode", sa.String(16), nullable=False),
    sa.Column("reason_code", sa.String(64), nullable=False),
    sa.Column("ended", sa.Boolean, nullable=False),
)
api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("digest", sa.String(64), primary_key=True),
    sa.Column("name", sa.String(64), nullable=False),
    sa.Column("scopes", sa.Text, nullable=False),  # separated by spaces
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
)
# The keys that stored values may have. It is empty in a store that was never encrypted.
encryption_keys = sa.Table(
    "encryption_keys",
    metadata,
    sa.Column("key_id", sa.String(16), primary_key=True),
    sa.Column("is_active", sa.Boolean, nullable=False),  # whether new values get this key
)
# What a restore must not bring back: `speakers.id` of each deleted speaker, and `AUDIT_PURGE_ID`.
deletions = sa.Table(
    "deletions",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
)
AUDIT_PURGE_ID = "audit"  # its `at` is the time before which the audit log was purged


def list_voice_tables() -> list[sa.Table]:
    return [table for table in metadata.sorted_tables if list_voice_columns(table)]


def list_speaker_columns(table: sa.Table) -> list[sa.Column[Any]]:
    return [column for column in table.columns if column.references(speakers.c.name)]


def list_speaker_data_tables() -> list[sa.Table]:
    """Return the tables that reference speakers, and that an export or a restore copies row by row."""
    excluded_tables = (voiceprints, impostor_trials, challenges, lockouts)
    return [
        table
        for table in metadata.sorted_tables
        if list_speaker_columns(table) and table not in excluded_tables
    ]
