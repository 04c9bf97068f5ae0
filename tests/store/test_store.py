"""The store's schema, privacy, error handling, export and import."""

import stat
import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.verification import build_calibrated_models, execute_sql, synthesize_audio
from voxkin import InputError, Speakers, Verifier
from voxkin.store.schema import metadata
from voxkin.store.store import Store


@pytest.fixture(scope="module")
def models(build_once, corpus):
    return build_calibrated_models(build_once, corpus)


def test_migrations_create_current_schema(store_location):
    with Store(store_location).database.begin_transaction() as connection:
        assert (
            compare_metadata(
                MigrationContext.configure(connection, opts={"version_table": "voxkin_version"}), metadata
            )
            == []
        )
        assert connection.scalar(sa.text("SELECT count(*) FROM speakers")) == 0


def test_sqlite_file_is_private_and_purge_overwrites_data(models, tmp_path, monkeypatch):
    store_path = tmp_path / "voices.db"
    verifier = Verifier(models.new, store_path)
    verifier.enroll("somebody", synthesize_audio(100, 0))
    _, voiceprint = verifier.speakers.store.read_voiceprint("somebody")
    voiceprint_fragment = voiceprint[-200:-150]
    assert stat.S_IMODE(store_path.stat().st_mode) == 0o600
    assert voiceprint_fragment in store_path.read_bytes()

    ten_days_later = time.time() + 10 * 86_400
    monkeypatch.setattr(time, "time", lambda: ten_days_later)
    verifier.enroll("other", synthesize_audio(101, 0))
    assert verifier.speakers.purge(11) == []
    assert verifier.speakers.purge(9) == ["somebody"]
    for path in tmp_path.iterdir():
        assert voiceprint_fragment not in path.read_bytes()
        assert b"somebody" not in path.read_bytes()
    with pytest.raises(InputError, match="no speaker named"):
        verifier.verify("somebody", synthesize_audio(100, 1))


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("UPDATE voiceprints SET content = substr(content, 2)", "voiceprint of 'a' is damaged"),
        ("UPDATE voxkin_version SET version_num = '9999'", "newer Voxkin"),
        ("DROP TABLE voxkin_version", "another program's database"),
        ("DROP TABLE voiceprints", "the store can't be used"),
    ],
)
def test_damaged_store_raises_input_error(models, tmp_path, statement, expected_message):
    store_path = tmp_path / "voices.db"
    Verifier(models.new, store_path).enroll("a", synthesize_audio(100, 0))
    execute_sql(store_path, statement)
    with pytest.raises(InputError, match=expected_message):
        Verifier(models.new, store_path).verify("a", synthesize_audio(100, 1))


def test_export_and_import_copy_speakers_with_their_model(models, store_location, tmp_path, run_cli):
    source_path = tmp_path / "source.db"
    export_path = tmp_path / "backup.db"
    source = Verifier(models.old, source_path)
    source.enroll("a", synthesize_audio(100, 0), consent="form 7")
    source.enroll("b", synthesize_audio(101, 0), consent="form 7")
    exit_code, _, _ = run_cli("speakers", "export", export_path, "--store", source_path)
    assert exit_code == 0
    assert stat.S_IMODE(export_path.stat().st_mode) == 0o600
    _, _, stderr = run_cli("speakers", "export", export_path, "--store", source_path)
    assert "already exists" in stderr

    destination = Verifier(models.new, store_location)
    destination.enroll("b", synthesize_audio(106, 0))
    with pytest.raises(InputError, match="'b' already has another voiceprint"):
        destination.speakers.import_from(export_path)
    assert [speaker.name for speaker in destination.speakers.all()] == ["b"]

    exit_code, _, _ = run_cli("speakers", "import", export_path, "--replace", "--store", store_location)
    assert exit_code == 0
    assert destination.speakers.import_from(export_path) == []
    assert destination.speakers.all() == source.speakers.all()
    test_audio = synthesize_audio(101, 9)
    assert destination.verify("b", test_audio) == source.verify("b", test_audio)


@pytest.mark.parametrize(
    ("table", "expected_message"), [("voiceprints", "'a' is damaged"), ("models", "or damaged")]
)
def test_import_of_damaged_export_writes_nothing(models, tmp_path, table, expected_message):
    export_path = tmp_path / "backup.db"
    destination_path = tmp_path / "destination.db"
    Verifier(models.new, export_path).enroll("a", synthesize_audio(100, 0))
    execute_sql(export_path, f"UPDATE {table} SET content = substr(content, 2)")
    with pytest.raises(InputError, match=expected_message):
        Speakers(destination_path).import_from(export_path)
    assert Speakers(destination_path).all() == []
