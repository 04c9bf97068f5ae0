"""Stores that are replaced, read-only or locked, and processes that are killed."""

import sqlite3
import subprocess
import sys

import pytest
import sqlalchemy as sa

from tests.support.environment import REPOSITORY_ROOT
from tests.support.stores import (
    ENROLLMENT_AUDIO,
    TARGET_AUDIO,
    copy_release_store,
    open_verifier,
    populate_store,
    run_sql,
)
from voxkin import InputError, Speakers
from voxkin.store import rows, schema
from voxkin.store.audit import Caller
from voxkin.store.database import Database


def make_read_only(location):
    if "://" in str(location):
        [(name,)] = run_sql(location, "SELECT current_database()")
        run_sql(location, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        return
    # Root ignores file modes. SQLite treats a file with an unknown write version (byte 18) as read-only.
    with location.open("r+b") as stream:
        stream.seek(18)
        stream.write(b"\x03")


def test_read_only_store_verifies_and_backs_up_and_refuses_writes(store_location, tmp_path, run_cli):
    populate_store(store_location).speakers.store.database.close()
    run_sql(store_location, "UPDATE speakers SET last_used_at = 0")
    make_read_only(store_location)
    verifier = open_verifier(store_location)
    assert verifier.verify("alice", TARGET_AUDIO)
    assert run_cli("store", "backup", tmp_path / "backup.db", "--store", store_location)[0] == 0
    with pytest.raises(InputError, match="the store is read-only"):
        verifier.speakers.delete("alice")
    with pytest.raises(InputError, match="the store is read-only"):
        verifier.speakers.store.database.verify_writable()


def test_read_only_release_store_gives_clear_error(tmp_path):
    store_path = copy_release_store(tmp_path)
    make_read_only(store_path)
    with pytest.raises(InputError, match=r"read-only.*upgrade of its schema"):
        Speakers(store_path)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_sqlite_file_replaced_while_open_raises(tmp_path, is_deleted):
    store_path = tmp_path / "voices.db"
    speakers = Speakers(store_path)
    store_path.unlink()
    if not is_deleted:
        copy_release_store(tmp_path).rename(store_path)
    with pytest.raises(InputError, match="replaced or deleted"):
        speakers.all()
    assert store_path.exists() != is_deleted


def test_sqlite_before_3_35_gets_no_returning_clause(tmp_path, monkeypatch):
    statements = []

    def record_statement(_connection, _cursor, statement, *_):
        statements.append(statement)

    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 31, 1))
    sa.event.listen(sa.Engine, "before_cursor_execute", record_statement)
    try:
        speakers = populate_store(copy_release_store(tmp_path)).speakers
        speakers.store.delete_speaker("bob", Caller("admin", None))
        assert speakers.purge(1e-12) == ["alice", "carol"]
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record_statement)
    assert statements
    assert not [
        statement for statement in statements if "RETURNING" in statement or "DROP COLUMN" in statement
    ]


def test_enroll_nul_in_consent_raises_and_stores_nothing(store_location):
    verifier = open_verifier(store_location)
    with pytest.raises(InputError, match=r"consent must .* printable"):
        verifier.enroll("alice", ENROLLMENT_AUDIO, consent="form\x007")
    assert verifier.speakers.all() == []


def test_audit_failure_rolls_back_enrollment_and_deletion(tmp_path):
    store_path = copy_release_store(tmp_path)
    verifier = open_verifier(store_path)
    run_sql(store_path, "CREATE TRIGGER fail BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'full'); END")
    with pytest.raises(InputError, match="full"):
        verifier.enroll("dave", ENROLLMENT_AUDIO, caller=Caller("admin", None))
    with pytest.raises(InputError, match="full"):
        verifier.speakers.store.delete_speaker("bob", Caller("admin", None))
    assert [speaker.name for speaker in verifier.speakers.all()] == ["alice", "bob", "carol"]


def test_postgres_default_isolation_level_is_overridden(postgres_server, tmp_path):
    url = postgres_server.create_database() + "&options=-cdefault_transaction_isolation%3Dserializable"
    assert run_sql(url, "SHOW transaction_isolation") == [("serializable",)]
    with Database(url).begin_transaction(write=True) as connection:
        assert connection.exec_driver_sql("SHOW transaction_isolation").scalar() == "read committed"


def test_postgres_write_lock_held_elsewhere_times_out(postgres_server):
    url = postgres_server.create_database()
    database = Database(url)
    database.set_server_timeout(1)
    with Database(url).begin_transaction(write=True), pytest.raises(InputError, match=r"timeout|no response"):
        database.verify_writable()
    database.verify_writable()


def test_postgres_timeout_is_extended_only_while_transferring_model(postgres_server):
    database = Database(postgres_server.create_database())
    database.set_server_timeout(2)
    timeouts = []
    for table in (schema.models, schema.voiceprints):
        with database.begin_transaction() as connection:
            rows.select_rows(connection, table, table.select())
            timeouts.append(connection.connection.driver_connection.timeout_seconds)
    assert timeouts == [60, 2]


def test_kills_during_enrollment_rotation_and_backup_lose_nothing(store_location):
    command = [sys.executable, "-m", "tests.support.store_kills", "2", store_location]
    stdout = subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True)
    assert [line.partition(":")[0] for line in stdout.splitlines()] == [
        "enrollment",
        "key rotation",
        "backup",
    ]
