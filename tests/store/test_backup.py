"""Backup, restore and check, and the erasure that they must preserve."""

import hashlib
import json
import sqlite3
import stat
import time
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.support.stores import (
    KEY_VARIABLE,
    NEW_KEY,
    OLD_KEY,
    TARGET_AUDIO,
    copy_release_store,
    populate_store,
    read_voice_data,
    run_sql,
)
from voxkin import InputError, Speakers
from voxkin.service.api_keys import create_api_key, find_stored_key, revoke_api_key
from voxkin.store import rows, schema
from voxkin.store.audit import AuditRecord, Caller, build_enrollment_record
from voxkin.store.columns import declare_voice_column
from voxkin.store.migration import migrate_schema
from voxkin.workflows.store_maintenance import back_up_store, check_store, encrypt_store, restore_store

CALLER = Caller("admin", "operator")


def add_enrollment_entry(store, name):
    store.add_audit_record(build_enrollment_record(CALLER, name, 1, force=False, consent=f"note of {name}"))


def test_restore_into_new_store_reproduces_backup(store_location, tmp_path, run_cli):
    source_path = tmp_path / "source.db"
    backup_path = tmp_path / "backup.db"
    store = populate_store(source_path).speakers.store
    create_api_key(store.database, "app", ["verify"])
    for name in ("alice", "bob", "carol"):
        add_enrollment_entry(store, name)
    store.delete_speaker("carol", CALLER)
    run_sql(source_path, "DELETE FROM audit WHERE id = 1")
    run_sql(source_path, "INSERT INTO lockouts VALUES ('bob', 5, 100)")
    assert run_cli("store", "backup", backup_path, "--store", source_path)[0] == 0
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    assert "already exists" in run_cli("store", "backup", backup_path, "--store", source_path)[2]

    for _ in range(2):
        _, stdout, _ = run_cli("store", "restore", backup_path, "--json", "--store", store_location)
        assert json.loads(stdout) == {"restored": 2, "deleted": 0, "kept": 0, "erased": 0}
        assert read_voice_data(store_location) == read_voice_data(source_path)
        assert Speakers(store_location).store.list_speakers() == store.list_speakers()
        for table in ("audit", "api_keys", "lockouts", "deletions"):
            assert set(run_sql(store_location, f"SELECT * FROM {table}")) == set(
                run_sql(source_path, f"SELECT * FROM {table}")
            )
    add_enrollment_entry(Speakers(store_location).store, "bob")
    assert run_sql(store_location, "SELECT max(id) FROM audit") == [(5,)]


def test_check_store_malformed_voiceprint_with_valid_checksum_is_reported(tmp_path):
    verifier = populate_store(tmp_path / "voices.db")
    content = b"not a voiceprint"
    content += hashlib.sha256(content + verifier.model.fingerprint.encode()).digest()
    with verifier.speakers.store.database.begin_transaction(write=True) as connection:
        rows.upsert_row(connection, schema.voiceprints, {"name": "alice", "content": content})
    with pytest.raises(InputError, match="voiceprint of 'alice' is malformed"):
        check_store(tmp_path / "voices.db")
    assert {candidate.name for candidate in verifier.identify(TARGET_AUDIO).ranked} == {"bob", "carol"}


def test_export_few_speakers_from_large_file_takes_no_snapshot(tmp_path, monkeypatch):
    speakers = populate_store(tmp_path / "voices.db").speakers
    speakers.add_to_group("staff", ["alice", "carol"])
    speakers.export(tmp_path / "expected.db", ["alice", "bob"])
    with monkeypatch.context() as patch:
        patch.setattr("voxkin.workflows.speakers.MAX_SMALL_EXPORT_SNAPSHOT_BYTES", 0)
        patch.delattr("voxkin.store.sqlite.SqliteFile.create_snapshot_engine")
        speakers.export(tmp_path / "actual.db", ["alice", "bob"])
    assert read_voice_data(tmp_path / "actual.db") == read_voice_data(tmp_path / "expected.db")
    assert run_sql(tmp_path / "actual.db", "SELECT * FROM group_members") == [("staff", "alice")]


def test_restore_over_store_revives_no_deleted_speaker_or_revoked_key(store_location, tmp_path):
    backup_path = tmp_path / "backup.db"
    verifier = populate_store(store_location)
    store = verifier.speakers.store
    revoked_key = create_api_key(store.database, "app", ["verify"])
    for name in ("alice", "bob", "carol"):
        add_enrollment_entry(store, name)
    backup_alice = store.read_voiceprint("alice")
    back_up_store(store_location, backup_path)

    revoke_api_key(store.database, "app")
    new_key = create_api_key(store.database, "app", ["verify"])
    verifier.speakers.delete("bob")
    verifier.speakers.delete("carol")
    verifier.enroll("carol", TARGET_AUDIO)  # another person, under the same name
    new_carol = store.read_voiceprint("carol")
    run_sql(store_location, "UPDATE voiceprints SET content = substr(content, 2) WHERE name = 'alice'")
    run_sql(store_location, "UPDATE models SET content = substr(content, 2)")
    run_sql(store_location, "DELETE FROM audit WHERE id = 2")

    summary = restore_store(store_location, backup_path)
    assert (summary.restored, summary.deleted, summary.kept) == (1, 2, 1)
    assert [store.read_voiceprint(name) for name in ("alice", "bob", "carol")] == [
        backup_alice,
        None,
        new_carol,
    ]
    assert check_store(store_location).speakers == 2
    assert find_stored_key(store.database, revoked_key, {}) is None
    assert find_stored_key(store.database, new_key, {})
    entries = run_sql(store_location, "SELECT name, reason FROM audit")
    assert len(entries) == 3
    assert "bob" not in str(entries)
    assert "carol" not in str(entries)


def test_restore_over_active_speaker_keeps_last_use_and_consent(tmp_path):
    store_path = copy_release_store(tmp_path)
    run_sql(store_path, "UPDATE speakers SET last_used_at = 100, consent = 'old form'")
    back_up_store(store_path, tmp_path / "backup.db")
    run_sql(store_path, f"UPDATE speakers SET last_used_at = {time.time()}, consent = 'new form'")
    restore_store(store_path, tmp_path / "backup.db")
    speakers = Speakers(store_path)
    assert speakers.purge(30) == []
    assert speakers.show("bob").consent == "new form"


def test_restore_over_store_keeps_newer_groups_and_answers(tmp_path, monkeypatch):
    store_path = copy_release_store(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    encrypt_store(store_path)
    speakers = Speakers(store_path)

    def write_answers(content):
        with speakers.store.database.begin_transaction(write=True) as connection:
            for name in ("alice", "bob"):
                rows.upsert_row(connection, schema.answer_fingerprints, {"name": name, "content": content})

    def read_answers(path):
        return {key[2]: value for key, value in read_voice_data(path).items() if "answer_fingerprints" in key}

    speakers.add_to_group("staff", ["alice", "bob"])
    write_answers(b"old answer")
    back_up_store(store_path, tmp_path / "backup.db")
    speakers.export(tmp_path / "export.db")
    speakers.remove_from_group("staff", "alice")
    write_answers(b"new answer")
    run_sql(store_path, "UPDATE answer_fingerprints SET content = substr(content, 1, 40) WHERE name = 'bob'")

    for path in (store_path, tmp_path / "new.db"):
        restore_store(path, tmp_path / "backup.db")
    assert speakers.list_groups()[0].speakers == ["bob"]
    assert read_answers(store_path) == {"alice": b"new answer"}
    for path in (tmp_path / "new.db", tmp_path / "export.db"):
        assert Speakers(path).list_groups()[0].speakers == ["alice", "bob"]
        assert read_answers(path) == {"alice": b"old answer", "bob": b"old answer"}
        assert b"old answer" not in path.read_bytes()
    speakers.delete("bob")
    assert b"staff" not in store_path.read_bytes()


def test_restore_of_newer_backup_erases_its_deleted_speakers(tmp_path):
    source_path = copy_release_store(tmp_path)
    run_sql(source_path, "UPDATE speakers SET last_used_at = 100")
    speakers = Speakers(source_path)
    back_up_store(source_path, tmp_path / "monday.db")
    speakers.delete("alice")
    speakers.add_to_group("staff", "bob")
    run_sql(source_path, "UPDATE speakers SET last_used_at = 200")
    back_up_store(source_path, tmp_path / "tuesday.db")

    store_path = tmp_path / "standby.db"
    days = ("monday", "tuesday", "monday")
    assert [restore_store(store_path, tmp_path / f"{day}.db").erased for day in days] == [0, 1, 0]
    assert Speakers(store_path).list_groups() == speakers.list_groups()
    assert b"alice" not in store_path.read_bytes()

    assert speakers.import_from(tmp_path / "monday.db") == ["alice"]
    assert restore_store(source_path, tmp_path / "tuesday.db").kept == 1


def test_restore_after_replacing_import_and_deletion_revives_no_speaker(tmp_path):
    store_path = copy_release_store(tmp_path)
    speakers = Speakers(store_path)
    back_up_store(store_path, tmp_path / "backup.db")
    speakers.export(tmp_path / "other.db", "alice")
    run_sql(tmp_path / "other.db", "UPDATE speakers SET id = 'other', revision = 'other'")
    speakers.import_from(tmp_path / "other.db", replace=True)
    speakers.delete("alice")
    restore_store(store_path, tmp_path / "backup.db")
    assert [speaker.name for speaker in speakers.all()] == ["bob", "carol"]


def test_restore_after_purge_revives_no_audit_entry(tmp_path):
    store_path = copy_release_store(tmp_path)
    speakers = Speakers(store_path)
    speakers.store.add_audit_record(AuditRecord(CALLER, "compare", None, at=time.time() - 10**9))
    back_up_store(store_path, tmp_path / "backup.db")
    speakers.purge(10_000)
    restore_store(store_path, tmp_path / "backup.db")
    assert run_sql(store_path, "SELECT * FROM audit") == []


def test_backup_during_deletions_holds_one_consistent_state(store_location, tmp_path):
    speakers = populate_store(store_location).speakers
    expected_data = read_voice_data(store_location)

    def delete_one_speaker(*_):
        for speaker in speakers.all(limit=1):
            speakers.delete(speaker.name)

    back_up_store(store_location, tmp_path / "backup.db", delete_one_speaker)
    assert speakers.all() == []
    assert read_voice_data(tmp_path / "backup.db") == expected_data


def test_backup_of_encrypted_store_needs_no_key(tmp_path, monkeypatch):
    store_path = copy_release_store(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    encrypt_store(store_path)
    monkeypatch.delenv(KEY_VARIABLE)
    back_up_store(store_path, tmp_path / "backup.db")
    with pytest.raises(InputError, match="is not set"):
        restore_store(tmp_path / "new.db", tmp_path / "backup.db")
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    assert read_voice_data(tmp_path / "backup.db") == read_voice_data(store_path)


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("UPDATE voiceprints SET content = substr(content, 2) WHERE name = 'bob'", "'bob' is damaged"),
        ("DELETE FROM voiceprints WHERE name = 'bob'", "'bob' is damaged"),
        ("UPDATE models SET content = substr(content, 2)", "or damaged"),
        ("DELETE FROM models", "reference a missing row"),
        (None, "malformed"),
    ],
)
def test_check_and_restore_of_damaged_backup_report_cause(tmp_path, run_cli, statement, expected_message):
    backup_path = copy_release_store(tmp_path)
    if statement:
        run_sql(backup_path, statement)
    else:
        backup_path.write_bytes(backup_path.read_bytes()[:-20_000])
    store_path = tmp_path / "voices.db"
    for arguments in (["check", "--store", backup_path], ["restore", backup_path, "--store", store_path]):
        exit_code, _, stderr = run_cli("store", *arguments)
        assert exit_code == 2
        assert expected_message in stderr
        assert str(backup_path) in stderr
    assert not store_path.exists()


@pytest.mark.parametrize("is_large", [False, True])
def test_delete_erases_stale_copies_at_once_or_at_next_purge(tmp_path, monkeypatch, caplog, is_large):
    store_path = copy_release_store(tmp_path)
    speakers = Speakers(store_path)
    if is_large:
        monkeypatch.setattr("voxkin.store.store.MAX_REWRITTEN_BYTES", 0)
    # Page splits leave such copies only rarely, so make one in a free page.
    with closing(sqlite3.connect(store_path)) as connection:
        connection.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE stale AS SELECT * FROM speakers; DROP TABLE stale"
        )
    speakers.delete("alice")
    assert (b"alice" in store_path.read_bytes()) == is_large
    assert ("was not rewritten" in caplog.text) == is_large
    assert speakers.purge(1e6) == []
    assert b"alice" not in store_path.read_bytes()


def test_add_audit_record_after_deletion_stores_no_name(tmp_path):
    store_path = tmp_path / "voices.db"
    add_enrollment_entry(Speakers(store_path).store, "mallory")
    assert b"mallory" not in store_path.read_bytes()


@pytest.fixture
def samples_table(monkeypatch):
    """The table of the example in CONTRIBUTING.md, which every migrated store gets."""
    table = sa.Table(
        "samples",
        schema.metadata,
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("name", sa.String(200), sa.ForeignKey("speakers.name", ondelete="CASCADE"), nullable=False),
        declare_voice_column("content", bound_to=("id", "name")),
    )

    def migrate_with_table(connection):
        migrate_schema(connection)
        table.create(connection)

    monkeypatch.setattr("voxkin.store.database.migrate_schema", migrate_with_table)
    yield table
    schema.metadata.remove(table)


def test_declared_table_is_encrypted_rotated_copied_and_erased(samples_table, tmp_path, monkeypatch):
    store_path = copy_release_store(tmp_path)
    with Speakers(store_path).store.database.begin_transaction(write=True) as connection:
        rows.insert_rows(connection, samples_table, [{"id": "1", "name": "bob", "content": b"plain sample"}])
    for keys in (OLD_KEY, f"{NEW_KEY},{OLD_KEY}"):
        monkeypatch.setenv(KEY_VARIABLE, keys)
        encrypt_store(store_path)
    monkeypatch.setenv(KEY_VARIABLE, NEW_KEY)
    speakers = Speakers(store_path)
    back_up_store(store_path, tmp_path / "backup.db")
    speakers.export(tmp_path / "export.db", "bob")
    restore_store(tmp_path / "restored.db", tmp_path / "backup.db")
    restore_store(store_path, tmp_path / "backup.db")
    Speakers(tmp_path / "imported.db").import_from(tmp_path / "export.db")
    for path in tmp_path.iterdir():
        assert read_voice_data(path)["samples", "content", "1", "bob"] == b"plain sample"
        assert b"plain sample" not in path.read_bytes()
    speakers.delete("bob")
    assert run_sql(store_path, "SELECT * FROM samples") == []
