"""Encryption at rest, and key rotation."""

import base64
import hmac
import json

import pytest
import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stores import (
    ENROLLMENT_AUDIO,
    KEY_VARIABLE,
    NEW_KEY,
    OLD_KEY,
    TARGET_AUDIO,
    copy_release_store,
    open_verifier,
    populate_store,
    read_voice_data,
    run_sql,
)
from voxkin import InputError, Speakers
from voxkin.store import rows, schema
from voxkin.store.encryption import Keyring, load_keyring
from voxkin.workflows.store_maintenance import check_store, encrypt_store

FRAGMENT_BYTES = 16


def find_plaintexts(voice_data, content):
    """Return the tables of which `content` has a fragment. Runs of few distinct bytes match any file."""
    tables = set()
    for (table_name, *_), value in voice_data.items():
        for start in range(0, len(value), max(len(value) // 16, 1)):
            fragment = value[start : start + FRAGMENT_BYTES]
            if len(set(fragment)) > 8 and not fragment.isascii() and fragment in content:
                tables.add(table_name)
    return tables


def read_database_files(location):
    if "://" not in str(location):
        return b"".join(path.read_bytes() for path in location.parent.iterdir())
    run_sql(location, "CHECKPOINT")
    query = (
        "SELECT pg_read_binary_file(pg_relation_filepath(oid)) FROM pg_class "
        "WHERE oid >= 16384 AND relkind IN ('r', 't')"
    )
    return b"".join(content for (content,) in run_sql(location, query))


def test_encrypt_existing_store_leaves_no_plaintext_in_files(store_location, tmp_path, monkeypatch, run_cli):
    expected_verdict = populate_store(store_location).verify("alice", TARGET_AUDIO)
    voice_data = read_voice_data(store_location)
    table_names = {table_name for table_name, *_ in voice_data}
    assert table_names == {"models", "speakers", "voiceprints", "impostor_trials"}
    assert find_plaintexts(voice_data, read_database_files(store_location)) == table_names

    monkeypatch.setenv(KEY_VARIABLE, run_cli("store", "generate-key")[1])
    with pytest.raises(InputError, match=r"not encrypted.*voxkin store encrypt"):
        Speakers(store_location)
    for index, command in enumerate([("store", "backup"), ("store", "backup"), ("speakers", "export")]):
        assert run_cli(*command, tmp_path / f"{index}.db", "--store", store_location)[0] == 0
        assert not find_plaintexts(voice_data, (tmp_path / f"{index}.db").read_bytes())
        assert read_voice_data(tmp_path / f"{index}.db") == voice_data
        # After the first backup, which is of the unencrypted store.
        assert run_cli("store", "encrypt", "--store", store_location)[0] == 0
    assert not find_plaintexts(voice_data, read_database_files(store_location))
    assert open_verifier(store_location).verify("alice", TARGET_AUDIO) == expected_verdict


def test_enroll_with_key_writes_no_plaintext_to_file_or_journal(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    store_path = tmp_path / "voices.db"
    verifier = populate_store(store_path)
    voice_data = read_voice_data(store_path)
    with verifier.speakers.store.database.begin_transaction(write=True) as connection:
        connection.execute(schema.speakers.delete())
        journal = (tmp_path / "voices.db-journal").read_bytes()
        connection.rollback()
    assert b"alice" in journal
    assert not find_plaintexts(voice_data, journal + store_path.read_bytes())


def test_ciphertext_decrypts_with_documented_format(tmp_path, monkeypatch):
    store_path = copy_release_store(tmp_path)
    query = "SELECT content FROM voiceprints WHERE name = 'bob'"
    [(expected,)] = run_sql(store_path, query)
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    encrypt_store(store_path)
    [(content,)] = run_sql(store_path, query)
    key = hmac.digest(bytes.fromhex(OLD_KEY), b"encryption", "sha256")
    decryptor = Cipher(algorithms.AES(key), modes.GCM(content[16:28], content[-16:])).decryptor()
    decryptor.authenticate_additional_data(b'["voiceprints", "content", "bob"]')
    assert decryptor.update(content[28:-16]) + decryptor.finalize() == expected


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(plaintext=st.binary(max_size=64), position=st.integers(8, 1000))
def test_keyring_round_trips_and_detects_any_modified_byte(plaintext, position):
    keyring = Keyring([bytes(32)])
    content = bytearray(keyring.encrypt_value(plaintext, keyring.primary_key_id, b"row"))
    assert keyring.decrypt_value(bytes(content), b"row") == plaintext
    content[8 + position % (len(content) - 8)] ^= 1
    with pytest.raises(InputError):
        keyring.decrypt_value(bytes(content), b"row")


def test_load_keyring_accepts_hexadecimal_base64_and_line_ends(monkeypatch):
    key = bytes(range(224, 256))
    for text in (key.hex().upper(), base64.b64encode(key).decode(), base64.urlsafe_b64encode(key).decode()):
        monkeypatch.setenv(KEY_VARIABLE, f"{text}, {OLD_KEY}\r\n")
        assert load_keyring().key_ids == Keyring([key, bytes.fromhex(OLD_KEY)]).key_ids


@pytest.mark.parametrize(
    ("key", "expected_message"),
    [(None, "is not set"), (NEW_KEY, "wrong encryption key"), ("", "malformed"), ("hunter2", "malformed")],
)
def test_open_with_missing_or_wrong_key_gives_clear_error(
    tmp_path, monkeypatch, run_cli, key, expected_message
):
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    Speakers(tmp_path / "voices.db")
    monkeypatch.delenv(KEY_VARIABLE)
    if key is not None:
        monkeypatch.setenv(KEY_VARIABLE, key)
    exit_code, _, stderr = run_cli("speakers", "list", "--store", tmp_path / "voices.db")
    assert exit_code == 2
    assert expected_message in stderr
    assert not key or key not in stderr


def test_process_without_key_writes_nothing_after_store_is_encrypted(tmp_path, monkeypatch):
    store_path = tmp_path / "voices.db"
    verifier = open_verifier(store_path)
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    encrypt_store(store_path)
    with pytest.raises(InputError, match="is not set"):
        verifier.enroll("alice", ENROLLMENT_AUDIO)
    assert read_voice_data(store_path) == {}


def test_voiceprint_moved_to_another_row_is_reported_and_keeps_its_key(tmp_path, monkeypatch):
    store_path = copy_release_store(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    encrypt_store(store_path)
    run_sql(
        store_path, "UPDATE voiceprints SET content = (SELECT content FROM voiceprints WHERE name = 'alice')"
    )
    verifier = open_verifier(store_path)
    with pytest.raises(InputError, match="voiceprint of 'bob' is damaged"):
        verifier.verify("bob", TARGET_AUDIO)
    assert [candidate.name for candidate in verifier.identify(TARGET_AUDIO).ranked] == ["alice"]
    with pytest.raises(InputError, match="content of 'carol' can't be decrypted"):
        check_store(store_path)
    monkeypatch.setenv(KEY_VARIABLE, f"{NEW_KEY},{OLD_KEY}")
    with pytest.raises(InputError, match="2 damaged rows keep their old key"):
        encrypt_store(store_path)


def test_rotate_key_with_open_verifier_converts_store_and_old_backup_opens(
    store_location, tmp_path, monkeypatch, run_cli
):
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    populate_store(store_location)
    backup_data = read_voice_data(store_location)
    run_cli("store", "backup", tmp_path / "backup.db", "--store", store_location)
    assert "needs two keys" in run_cli("store", "rotate-key", "--store", store_location)[2]

    monkeypatch.setenv(KEY_VARIABLE, f"{OLD_KEY},{NEW_KEY}")  # the order matters only to the rotation
    verifier = open_verifier(store_location)
    monkeypatch.setenv(KEY_VARIABLE, f"{NEW_KEY},{OLD_KEY}")
    _, stdout, _ = run_cli("store", "rotate-key", "--json", "--store", store_location)
    assert json.loads(stdout)["converted_rows"] == len(backup_data)
    verifier.enroll("dave", TARGET_AUDIO)

    monkeypatch.setenv(KEY_VARIABLE, NEW_KEY)
    assert check_store(store_location).speakers == 4
    assert (
        "wrong encryption key"
        in run_cli("store", "restore", tmp_path / "backup.db", "--store", store_location)[2]
    )
    monkeypatch.setenv(KEY_VARIABLE, f"{NEW_KEY},{OLD_KEY}")
    assert run_cli("store", "restore", tmp_path / "backup.db", "--store", store_location)[0] == 0
    monkeypatch.setenv(KEY_VARIABLE, NEW_KEY)
    assert read_voice_data(store_location).items() >= backup_data.items()


def test_encrypt_interrupted_leaves_usable_store_and_resumes(tmp_path, monkeypatch, caplog):
    store_path = copy_release_store(tmp_path)
    voice_data = read_voice_data(store_path)
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)

    def interrupt_at_voiceprints(stage, _completed, _total):
        if "voiceprints" in stage:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encrypt_store(store_path, interrupt_at_voiceprints)
    assert open_verifier(store_path).verify("alice", TARGET_AUDIO)
    assert "'voxkin store encrypt' has not finished" in caplog.text
    assert encrypt_store(store_path).converted_rows == 3
    assert read_voice_data(store_path) == voice_data
    assert not find_plaintexts(voice_data, store_path.read_bytes())


def test_schema_binary_columns_are_voice_columns_and_refuse_plain_bytes(tmp_path):
    for table in schema.metadata.sorted_tables:
        assert not any(isinstance(column.type, sa.LargeBinary) for column in table.columns)
        for column in schema.list_speaker_columns(table):
            assert {key.ondelete for key in column.foreign_keys} == {"CASCADE"}
    row = {"fingerprint": "f", "content": b"plain"}
    with Speakers(tmp_path / "voices.db").store.database.begin_transaction(write=True) as connection:
        with pytest.raises(sa.exc.StatementError, match=r"voxkin.store.rows"):
            connection.execute(schema.models.insert(), row)
        rows.insert_rows(connection, schema.models, [row])
