"""Encryption keys, named API keys, records of deletions, and an audit log without deleted speakers."""

import hashlib
import secrets
import time
from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "encryption_keys",
        sa.Column("key_id", sa.String(16), primary_key=True),
        sa.Column("is_active", sa.Boolean, nullable=False),
    )
    op.create_table(
        "deletions",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
    )
    op.add_column("speakers", sa.Column("id", sa.String(32), nullable=False, server_default=""))
    op.add_column("audit", sa.Column("key_name", sa.String(64)))
    op.create_index("ix_audit_name", "audit", ["name"])
    _assign_speaker_ids(op.get_bind())
    _name_api_keys(op.get_bind())
    _anonymize_deleted_speakers(op.get_bind())


def _assign_speaker_ids(connection: sa.Connection) -> None:
    """Derive each id from the enrollment time, so that a store and its earlier copies get the same ids."""
    speakers = sa.table("speakers", sa.column("id"), sa.column("name"), sa.column("enrolled_at"))
    time_counts: Counter[float] = Counter()
    for name, enrolled_at in sorted(connection.execute(sa.select(speakers.c.name, speakers.c.enrolled_at))):
        time_counts[enrolled_at] += 1
        speaker_id = hashlib.sha256(f"{enrolled_at!r} {time_counts[enrolled_at]}".encode()).hexdigest()[:32]
        connection.execute(speakers.update().where(speakers.c.name == name).values(id=speaker_id))


def _name_api_keys(connection: sa.Connection) -> None:
    old_rows = connection.exec_driver_sql("SELECT role, digest FROM api_keys").all()
    op.drop_table("api_keys")
    api_keys = op.create_table(
        "api_keys",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("name", sa.String(64), nullable=False),
        sa.Column("scopes", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )
    for role, digest in old_rows:
        row = {"digest": digest, "name": f"default-{role}", "scopes": role, "created_at": time.time()}
        connection.execute(api_keys.insert(), row)


def _anonymize_deleted_speakers(connection: sa.Connection) -> None:
    audit = sa.table("audit", *map(sa.column, ["id", "action", "name", "reason"]))
    enrolled_names = set(connection.exec_driver_sql("SELECT name FROM speakers").scalars())
    last_ids = sa.select(audit.c.name, sa.func.max(audit.c.id)).where(audit.c.name.is_not(None))
    last_ids = last_ids.group_by(audit.c.name)
    # A name that was enrolled again keeps the entries after its last deletion.
    last_erased_ids = dict(connection.execute(last_ids.where(audit.c.action == "delete")).all())
    for name, last_id in connection.execute(last_ids):
        if name not in enrolled_names:
            last_erased_ids[name] = last_id

    for name, last_id in last_erased_ids.items():
        is_erased = (audit.c.name == name) & (audit.c.id <= last_id)
        enrollments = sa.select(audit.c.id, audit.c.reason).where(is_erased, audit.c.action == "enroll")
        for entry_id, reason in connection.execute(enrollments).all():
            without_consent = reason and reason.partition("; consent: ")[0]
            connection.execute(audit.update().where(audit.c.id == entry_id).values(reason=without_consent))
        connection.execute(audit.update().where(is_erased).values(name=f"deleted-{secrets.token_hex(8)}"))
