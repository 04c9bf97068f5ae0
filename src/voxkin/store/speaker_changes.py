"""The version of the set of speakers, and the queries with which a search index follows it."""

import time
from collections.abc import Collection, Iterator

import sqlalchemy as sa

from voxkin.store import rows
from voxkin.store.schema import speakers, speakers_version

ROWS_PER_BATCH = 4096
CHECKSUM_MODULUS = 2**31 - 1  # the sum of whole versions would overflow 64 bits

_VERSION_QUERY = sa.select(speakers_version.c.version)


def read_version(connection: sa.Connection) -> int:
    """Return a number that increases whenever any process writes or deletes a speaker."""
    return connection.scalar(_VERSION_QUERY) or 0


def increase_version(connection: sa.Connection) -> int:
    """Return the new version. Write transactions are serialized, so versions are committed in order."""
    # With a plain counter, a database that was rolled back to an earlier time would repeat its versions.
    version = max(read_version(connection) + 1, time.time_ns() // 1000)
    rows.upsert_row(connection, speakers_version, {"id": 0, "version": version})
    return version


def count_speakers(connection: sa.Connection) -> dict[str, int]:
    """Return the number of speakers of each model fingerprint that has any."""
    query = sa.select(speakers.c.fingerprint, sa.func.count()).group_by(speakers.c.fingerprint)
    return dict(connection.execute(query).all())


def list_names(connection: sa.Connection, fingerprint: str) -> list[str]:
    return list(
        connection.scalars(sa.select(speakers.c.name).where(speakers.c.fingerprint == fingerprint)).all()
    )


def read_speaker_versions(connection: sa.Connection, fingerprint: str) -> dict[str, int]:
    """Return the version of the latest write of each of the model's speakers, by name."""
    query = sa.select(speakers.c.name, speakers.c.version).where(speakers.c.fingerprint == fingerprint)
    return dict(connection.execute(query).all())


def read_version_checksum(connection: sa.Connection, fingerprint: str) -> int:
    """Return `compute_version_checksum` of the model's speakers, without transferring their rows."""
    # With 1 added, a migrated speaker at version 0 changes the checksum too.
    query = sa.select(sa.func.sum(speakers.c.version % CHECKSUM_MODULUS + 1))
    return int(connection.scalar(query.where(speakers.c.fingerprint == fingerprint)) or 0) % CHECKSUM_MODULUS


def compute_version_checksum(versions: Collection[int]) -> int:
    return (sum(versions) + len(versions)) % CHECKSUM_MODULUS


def read_search_embeddings(
    connection: sa.Connection, fingerprint: str, after_version: int
) -> Iterator[list[rows.Row]]:
    """Yield batches of `name`, `sketch` and `version` of the model's speakers after `after_version`."""
    query = sa.select(speakers.c.name, speakers.c.sketch, speakers.c.version).where(
        speakers.c.fingerprint == fingerprint, speakers.c.version > after_version
    )
    keyring = rows.get_keyring(connection)
    with connection.execute(query.execution_options(yield_per=ROWS_PER_BATCH)) as result:
        for partition in result.partitions():
            batch = [
                {"name": name, "sketch": sketch, "version": version} for name, sketch, version in partition
            ]
            rows.decrypt_rows(keyring, speakers, batch, allow_damaged=True)
            yield batch
