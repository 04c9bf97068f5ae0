"""Finding damage in a store."""

from collections import Counter
from collections.abc import Iterator

import sqlalchemy as sa

from voxkin.errors import InputError
from voxkin.progress import ProgressCallback, track_progress
from voxkin.store import rows, store
from voxkin.store.columns import list_voice_columns
from voxkin.store.encryption import DamagedValueError, get_key_id
from voxkin.store.key_rotation import read_key_ids
from voxkin.store.schema import list_voice_tables, metadata, models, speakers
from voxkin.store.speaker_data import read_stored_batches
from voxkin.store.transfer import SPEAKERS_PER_BATCH, Validators


def find_problems(connection: sa.Connection, validators: Validators, progress: ProgressCallback) -> list[str]:
    """Return a message for each problem in the file, the ciphertexts, the models and the voiceprints."""
    problems = list(_find_structure_problems(connection))
    if problems:  # further queries may fail
        return problems
    for table in list_voice_tables():
        problems += _find_encryption_problems(connection, table)
    for fingerprint in connection.scalars(sa.select(models.c.fingerprint)).all():
        try:
            validators.validate_model(store.read_model(connection, fingerprint))
        except InputError as error:
            problems.append(str(error))
    names = connection.scalars(sa.select(speakers.c.name).order_by(speakers.c.name)).all()
    starts = range(0, len(names), SPEAKERS_PER_BATCH)
    for start in track_progress(starts, progress, "Checking", len(starts)):
        for entry in store.read_voiceprints(connection, names[start : start + SPEAKERS_PER_BATCH]):
            try:
                validators.validate_voiceprint(*entry)
            except InputError as error:
                problems.append(str(error))
    return problems


def _find_structure_problems(connection: sa.Connection) -> Iterator[str]:
    for name in sorted(set(metadata.tables) - set(sa.inspect(connection).get_table_names())):
        yield f"the table {name} is missing."
    if connection.dialect.name != "sqlite":
        return
    for message in connection.exec_driver_sql("PRAGMA integrity_check").scalars():
        if message != "ok":
            yield f"the file is damaged: {message}"
    orphan_counts = Counter(connection.exec_driver_sql("PRAGMA foreign_key_check").scalars())
    for name, row_count in orphan_counts.items():
        yield f"{row_count} rows of the table {name} reference a missing row."


def _find_encryption_problems(connection: sa.Connection, table: sa.Table) -> Iterator[str]:
    keyring = rows.get_keyring(connection)
    key_ids = read_key_ids(connection)
    for batch in read_stored_batches(connection, table):
        for row in batch:
            for column in list_voice_columns(table):
                row_identity = ", ".join(repr(row[name]) for name in column.info["bound_to"])
                label = f"{table.name}.{column.name} of {row_identity}"
                if get_key_id(row[column.name].content) not in key_ids:
                    yield f"{label} is not encrypted with a key of this store."
                    continue
                try:
                    rows.decrypt_column(keyring, column, row)
                except DamagedValueError:
                    yield f"{label} can't be decrypted, because it is damaged."
