"""Stores of earlier schema revisions, and databases that are shared with another application."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from tests.support.stores import (
    ENROLLMENT_AUDIO,
    KEY_VARIABLE,
    OLD_KEY,
    TARGET_AUDIO,
    copy_release_store,
    create_raw_engine,
    open_verifier,
    run_sql,
)
from voxkin import InputError, Speakers
from voxkin.service.api_keys import compute_key_digest, find_stored_key
from voxkin.store.audit import list_audit_records
from voxkin.store.database import Database
from voxkin.store.migration import MIGRATIONS_DIRECTORY
from voxkin.store.schema import metadata
from voxkin.workflows.store_maintenance import back_up_store, encrypt_store, restore_store

AUDIT_COLUMNS = "at, role, action, name, reason"
SERVICE_STATEMENTS = [
    "INSERT INTO lockouts VALUES ('bob', 3, 100)",
    "INSERT INTO challenges VALUES ('c1', 'bob', '1 2 3', 200)",
    f"INSERT INTO api_keys VALUES ('verify', '{compute_key_digest('old key')}')",
    f"INSERT INTO audit ({AUDIT_COLUMNS}) VALUES (1, 'admin', 'enroll', 'alice', '1 added; consent: form 7')",
]
IMPOSTOR_STATEMENT = (
    "INSERT INTO impostor_trials (test_name, claimed_name, fingerprint, sampling_key, layout, measurements) "
    "SELECT 'bob', 'carol', fingerprint, 1, 'other', sketch FROM speakers WHERE name = 'alice'"
)
STATEMENTS_BY_REVISION = {
    "0001": [],
    "0002": SERVICE_STATEMENTS,
    "0003": [*SERVICE_STATEMENTS, IMPOSTOR_STATEMENT],
}


def create_legacy_store(location, revision, directory):
    """Build the schema of `revision`, with the rows of the release's store and one in each other table."""
    if "://" not in str(location):
        location.parent.mkdir()
    release_engine = create_raw_engine(copy_release_store(directory))
    with create_raw_engine(location).begin() as connection, release_engine.connect() as release_connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(config, revision)
        connection.exec_driver_sql("ALTER TABLE voxkin_version RENAME TO alembic_version")
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("ALTER INDEX voxkin_version_pkc RENAME TO alembic_version_pkc")
        for name in ("models", "speakers", "voiceprints"):
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            for row in release_connection.execute(table.select()):
                connection.execute(table.insert(), row._asdict())
        for statement in STATEMENTS_BY_REVISION[revision]:
            connection.exec_driver_sql(statement)


def select_unchanged_columns(table):
    return sa.table(table.name, *(sa.column(column.name) for column in table.columns if column.name != "llr"))


def read_rows(location, tables):
    with create_raw_engine(location).connect() as connection:
        return {table.name: set(connection.execute(table.select())) for table in tables}


@pytest.mark.parametrize("revision", ["0001", "0002", "0003"])
def test_migration_of_legacy_store_keeps_every_row(revision, store_location, tmp_path):
    create_legacy_store(store_location, revision, tmp_path)
    legacy_metadata = sa.MetaData()
    legacy_metadata.reflect(create_raw_engine(store_location))
    tables = [
        table for table in legacy_metadata.sorted_tables if table.name not in ("api_keys", "alembic_version")
    ]
    tables = [select_unchanged_columns(table) for table in tables]
    expected_rows = read_rows(store_location, tables)
    assert all(expected_rows.values())

    verifier = open_verifier(store_location)
    assert read_rows(store_location, tables) == expected_rows
    if revision != "0001":
        assert find_stored_key(verifier.speakers.store.database, "old key", {}).scopes == ["verify"]
    with create_raw_engine(store_location).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "voxkin_version"})
        assert compare_metadata(context, metadata) == []
    verdict = verifier.verify("alice", TARGET_AUDIO)
    assert (verdict.decision, verdict.threshold) == ("accept", verifier.model.calibration.threshold)

    verifier.enroll("alice", ENROLLMENT_AUDIO)
    records = verifier.speakers.store.read_impostor_records()
    assert {record.names for record in records} >= {("alice", "bob"), ("alice", "carol")}


def test_migration_of_new_stores_in_concurrent_threads_succeeds(tmp_path):
    store_paths = [tmp_path / f"{index}.db" for index in range(4)]
    with ThreadPoolExecutor(len(store_paths)) as executor:
        for database in executor.map(Database, store_paths):
            database.verify_writable()


def test_migration_keeps_audit_llrs_and_encrypt_hides_them(store_location, tmp_path, monkeypatch):
    create_legacy_store(store_location, "0002", tmp_path)
    run_sql(store_location, "INSERT INTO audit (at, role, action, llr) VALUES (2.1, '', 'compare', -3.1415)")
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    encrypt_store(store_location)
    back_up_store(store_location, tmp_path / "backup.db")
    restore_store(tmp_path / "restored.db", tmp_path / "backup.db")
    for location in (store_location, tmp_path / "restored.db"):
        with Database(location).begin_transaction() as connection:
            records = list_audit_records(connection, None, 5)
        assert [record.llr for record in records.values()] == [-3.1415, None]
    for path in tmp_path.rglob("*.db"):
        assert struct.pack(">d", -3.1415) not in path.read_bytes()


def test_migration_anonymizes_audit_entries_of_deleted_speakers(tmp_path):
    store_path = copy_release_store(tmp_path)
    for name, action, reason in [
        ("mallory", "enroll", "1 added; consent: secret note"),
        ("bob", "enroll", "2 added; consent: secret note"),
        ("bob", "delete", ""),
        ("bob", "enroll", "3 added; consent: current note"),
    ]:
        run_sql(
            store_path,
            f"INSERT INTO audit ({AUDIT_COLUMNS}) VALUES (1, '', '{action}', '{name}', '{reason}')",
        )
    Database(store_path)
    names, reasons = zip(*run_sql(store_path, "SELECT name, reason FROM audit ORDER BY id"), strict=True)
    assert reasons == ("1 added", "2 added", "", "3 added; consent: current note")
    assert names[0] != names[1] == names[2] != names[3] == "bob"
    assert b"mallory" not in store_path.read_bytes()
    assert b"secret note" not in store_path.read_bytes()


def test_restore_of_release_copy_keeps_speaker_deleted_after_migration(tmp_path, run_cli):
    backup_path = copy_release_store(tmp_path).rename(tmp_path / "backup.db")
    backup_bytes = backup_path.read_bytes()
    store_path = copy_release_store(tmp_path)
    Speakers(store_path).delete("bob")
    assert run_cli("store", "restore", backup_path, "--store", store_path)[0] == 0
    assert [speaker.name for speaker in Speakers(store_path).all()] == ["alice", "carol"]
    assert backup_path.read_bytes() == backup_bytes


@pytest.mark.parametrize("application_revision", ["0002", "ae1027a6acf"])
def test_shared_database_keeps_application_revision(postgres_server, application_revision):
    url = postgres_server.create_database()
    run_sql(url, "CREATE TABLE alembic_version (version_num varchar(32) PRIMARY KEY)")
    run_sql(url, f"INSERT INTO alembic_version VALUES ('{application_revision}')")
    Database(url).close()
    assert Speakers(url, create=False).all() == []
    assert run_sql(url, "SELECT * FROM alembic_version") == [(application_revision,)]


def test_shared_database_with_conflicting_table_works_in_suggested_schema(postgres_server):
    url = postgres_server.create_database()
    run_sql(url, "CREATE TABLE audit (note text)")
    with pytest.raises(InputError, match=r"tables named audit.*options=-csearch_path%3Dvoxkin"):
        Database(url)
    run_sql(url, "CREATE SCHEMA voxkin")
    assert Speakers(f"{url}&options=-csearch_path%3Dvoxkin").all() == []
