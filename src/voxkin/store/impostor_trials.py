"""A bounded sample of the trials between different speakers, from which the threshold is adapted."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import sqlalchemy as sa

from voxkin.store import rows
from voxkin.store.schema import impostor_trials

MAX_PAIRS_PER_MODEL = 1024
SAMPLING_KEY_BYTES = 7  # fits a signed 64-bit column

# The row count and the highest id change with the content: rows are never updated, nor their ids reused.
ImpostorVersion: TypeAlias = tuple[int, int | None]
_VERSION_QUERY = sa.select(sa.func.count(), sa.func.max(impostor_trials.c.id))


class ImpostorRecord(NamedTuple):
    """One speaker's enrollment speech against another speaker's voiceprint. The fields are column names."""

    test_name: str
    claimed_name: str
    fingerprint: str  # of the model that made the claimed speaker's voiceprint
    layout: str  # identifies the columns of `measurements`
    measurements: bytes  # one fixed-width row for each segment of speech

    @property
    def names(self) -> tuple[str, str]:
        return self.test_name, self.claimed_name


def compute_sampling_key(first_name: str, second_name: str) -> int:
    """Return a pseudorandom integer. The pairs with the lowest keys are a uniform sample of all pairs."""
    pair = "\n".join(sorted([first_name, second_name]))
    return int.from_bytes(hashlib.blake2b(pair.encode(), digest_size=SAMPLING_KEY_BYTES).digest())


def sample_records(records: Iterable[ImpostorRecord]) -> list[ImpostorRecord]:
    """Return those of one model's `records` that `write_records` would keep."""
    return sorted(records, key=lambda record: compute_sampling_key(*record.names))[:MAX_PAIRS_PER_MODEL]


def read_version(connection: sa.Connection) -> ImpostorVersion:
    row_count, max_id = connection.execute(_VERSION_QUERY).one()
    return row_count, max_id


def read_records(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[ImpostorRecord]:
    columns = [impostor_trials.c[name] for name in ImpostorRecord._fields]
    query = sa.select(*columns).where(*conditions).order_by(impostor_trials.c.id)
    return [ImpostorRecord(**row) for row in rows.select_rows(connection, impostor_trials, query)]


def append_records(
    connection: sa.Connection, records: Sequence[ImpostorRecord], max_measurement_bytes: int
) -> None:
    """Append to each pair's stored measurements, and keep the last `max_measurement_bytes` of them."""
    merged_records = []
    for record in records:
        content = record.measurements
        for stored in read_records(connection, _match_pair(record)):
            if (stored.fingerprint, stored.layout) == (record.fingerprint, record.layout):
                content = stored.measurements + content
        merged_records.append(record._replace(measurements=content[-max_measurement_bytes:]))
    write_records(connection, merged_records)


def write_records(connection: sa.Connection, records: Iterable[ImpostorRecord]) -> None:
    """Replace each pair's row, then keep each model's `MAX_PAIRS_PER_MODEL` rows with the lowest keys."""
    fingerprints = set()
    for record in records:
        sampling_key = compute_sampling_key(*record.names)
        connection.execute(impostor_trials.delete().where(_match_pair(record)))
        rows.insert_rows(connection, impostor_trials, [{**record._asdict(), "sampling_key": sampling_key}])
        fingerprints.add(record.fingerprint)
    for fingerprint in fingerprints:
        excess_ids = (
            sa.select(impostor_trials.c.id)
            .where(impostor_trials.c.fingerprint == fingerprint)
            .order_by(impostor_trials.c.sampling_key, impostor_trials.c.id)
            .offset(MAX_PAIRS_PER_MODEL)
        )
        connection.execute(impostor_trials.delete().where(impostor_trials.c.id.in_(excess_ids)))


def delete_records_of_other_models(connection: sa.Connection, claimed_name: str, fingerprint: str) -> None:
    """Delete the trials against any voiceprint of `claimed_name` that the model `fingerprint` replaced."""
    columns = impostor_trials.c
    connection.execute(
        impostor_trials.delete().where(
            columns.claimed_name == claimed_name, columns.fingerprint != fingerprint
        )
    )


def _match_pair(record: ImpostorRecord) -> sa.ColumnElement[bool]:
    columns = impostor_trials.c
    return (columns.test_name == record.test_name) & (columns.claimed_name == record.claimed_name)
