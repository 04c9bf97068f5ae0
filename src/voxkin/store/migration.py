"""Reading and upgrading the schema revision of a database."""

import threading
from pathlib import Path

import sqlalchemy as sa

from voxkin.errors import StoreError, format_name_list
from voxkin.store.schema import metadata

MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
# These revisions were recorded in Alembic's default table, which another application may use too.
LEGACY_REVISIONS = ("0001", "0002", "0003")

version_table = sa.Table(
    "voxkin_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)
_legacy_version_table = sa.table("alembic_version", sa.column("version_num"))
_alembic_lock = threading.Lock()  # Alembic keeps the context of a migration in module variables


def read_schema_revision(connection: sa.Connection) -> str | None:
    """Return the revision, or None if the database holds no store."""
    inspector = sa.inspect(connection)
    if inspector.has_table(version_table.name):
        current_revision: str | None = connection.scalar(version_table.select())
        return current_revision
    if not (inspector.has_table(_legacy_version_table.name) and inspector.has_table("voiceprints")):
        return None
    revision = _legacy_version_table.c.version_num
    legacy_revision: str | None = connection.scalar(sa.select(revision).where(revision.in_(LEGACY_REVISIONS)))
    return legacy_revision


def migrate_schema(connection: sa.Connection) -> None:
    """Create or upgrade the tables, within the caller's write transaction."""
    from alembic import command, config, util  # slow to import, and seldom needed

    revision = read_schema_revision(connection)
    if revision is None:
        _verify_no_foreign_tables(connection)
    elif not sa.inspect(connection).has_table(version_table.name):
        _move_legacy_revision(connection, revision)
    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    try:
        with _alembic_lock:
            command.upgrade(alembic_config, "head")
    except util.CommandError:
        raise StoreError(
            f"unknown schema revision {revision!r}, written by a newer Voxkin. Upgrade Voxkin."
        ) from None


def _verify_no_foreign_tables(connection: sa.Connection) -> None:
    table_names = sa.inspect(connection).get_table_names()
    if table_names and connection.dialect.name == "sqlite":
        raise StoreError("it is another program's database. Choose a new file.")
    conflicting_names = sorted(set(table_names) & set(metadata.tables))
    if conflicting_names:
        raise StoreError(
            f"another program has tables named {format_name_list(conflicting_names)}. Run "
            "'CREATE SCHEMA voxkin', and add '?options=-csearch_path%3Dvoxkin' to the store's URL."
        )


def _move_legacy_revision(connection: sa.Connection, revision: str) -> None:
    version_table.create(connection)
    connection.execute(version_table.insert().values(version_num=revision))
    connection.execute(_legacy_version_table.delete().where(_legacy_version_table.c.version_num == revision))
    if not connection.execute(_legacy_version_table.select()).all():
        connection.exec_driver_sql(f"DROP TABLE {_legacy_version_table.name}")
