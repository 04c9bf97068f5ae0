"""Small stores from the release's fixtures, and access to their rows without Voxkin's validation."""

import shutil
from functools import cache
from pathlib import Path

import sqlalchemy as sa

import voxkin
from voxkin.store import rows
from voxkin.store.columns import list_voice_columns
from voxkin.store.schema import list_voice_tables
from voxkin.store.store import Store

RELEASE_FIXTURES = Path(__file__).parents[1] / "compatibility" / "fixtures"
ENROLLMENT_AUDIO = RELEASE_FIXTURES / "enrollment.flac"
TARGET_AUDIO = RELEASE_FIXTURES / "target.flac"  # of alice
KEY_VARIABLE = "VOXKIN_ENCRYPTION_KEY"
OLD_KEY = "01" * 32
NEW_KEY = "02" * 32


@cache
def load_small_model():
    return voxkin.load_model(RELEASE_FIXTURES / "fusion.voxkin")


def open_verifier(location):
    return voxkin.Verifier(load_small_model(), location)


def copy_release_store(directory):
    return Path(shutil.copyfile(RELEASE_FIXTURES / "store.db", directory / "release.db"))


def populate_store(location):
    """Add alice, bob and carol, and impostor trials between them. Return a verifier of the store."""
    verifier = open_verifier(location)
    verifier.speakers.import_from(RELEASE_FIXTURES / "store.db")
    verifier.enroll("alice", ENROLLMENT_AUDIO, consent="form 7")
    return verifier


def read_voice_data(location):
    """Return the plaintext of every voice column, keyed by table, column and row."""
    database = Store(location, create=False, snapshot=True).database
    values = {}
    with database.begin_transaction() as connection:
        for table in list_voice_tables():
            for row in rows.select_rows(connection, table, table.select()):
                for column in list_voice_columns(table):
                    row_identity = [row[name] for name in column.info["bound_to"]]
                    values[table.name, column.name, *row_identity] = row[column.name]
    database.close()
    return values


def create_raw_engine(location):
    url = str(location).replace("postgresql:", "postgresql+psycopg:")
    return sa.create_engine(url if "://" in url else f"sqlite:///{url}", poolclass=sa.NullPool)


def run_sql(location, statement):
    """Commit `statement`, and return any rows as tuples."""
    with create_raw_engine(location).begin() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None
