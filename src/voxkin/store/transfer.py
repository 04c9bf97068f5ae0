"""Copying speakers from one store to another, for export, import and restore."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TypeAlias

import sqlalchemy as sa

from voxkin.errors import InputError
from voxkin.store import impostor_trials, schema, store
from voxkin.store.speaker_data import copy_speaker_rows, delete_speaker_rows
from voxkin.store.store import SpeakerRecord

SPEAKERS_PER_BATCH = 128  # whose voiceprints are in memory at once

# What happens to a speaker that the destination has: "refuse" raises `InputError` at another revision,
# "replace" overwrites another revision, and "repair" overwrites the voiceprint at any revision but keeps
# the speaker's other data, such as group memberships, unless the source's speaker was used later.
ConflictPolicy: TypeAlias = Literal["refuse", "replace", "repair"]


@dataclass(frozen=True)
class Validators:
    """The store parses no content, so the caller supplies these. Each raises `InputError` on damage."""

    validate_voiceprint: Callable[[SpeakerRecord, bytes], object]
    validate_model: Callable[[bytes], object]


def copy_speakers(
    source: sa.Connection,
    destination: sa.Connection,
    names: Iterable[str],
    validators: Validators,
    conflict_policy: ConflictPolicy,
) -> list[str]:
    """Copy speakers with their models and all rows that reference them, and return the names written.

    A row that references several speakers is copied if all of them are in `names`.
    """

    def read_validated_model(fingerprint: str) -> bytes:
        content = store.read_model(source, fingerprint)
        validators.validate_model(content)
        return content

    source_names: set[str] = set()
    written_names = []
    cleared_names = set()  # for which the destination has no rows in the speaker data tables
    name_iterator = iter(names)
    while batch_names := list(islice(name_iterator, SPEAKERS_PER_BATCH)):
        stored_speakers = store.find_speakers(destination, batch_names)
        entries = []
        for speaker, voiceprint in store.read_voiceprints(source, batch_names):
            validators.validate_voiceprint(speaker, voiceprint)
            source_names.add(speaker.name)
            stored = stored_speakers.get(speaker.name)
            if stored and not _prepare_overwrite(destination, speaker, stored, conflict_policy):
                continue
            if conflict_policy == "repair" and stored and stored.last_used_at >= speaker.last_used_at:
                # With an older `last_used_at`, the next purge would delete an active speaker.
                merged_speaker = replace(speaker, last_used_at=stored.last_used_at, consent=stored.consent)
                entries.append((merged_speaker, voiceprint))
                continue
            if stored:
                _delete_speaker_data(destination, speaker.name)
            cleared_names.add(speaker.name)
            entries.append((speaker, voiceprint))
        store.write_speakers(destination, _cancel_deletions(destination, entries), read_validated_model)
        written_names += [speaker.name for speaker, _ in entries]

    records = store.select_new_records(impostor_trials.read_records(source), source_names, set(written_names))
    impostor_trials.write_records(destination, records)
    for table in schema.list_speaker_data_tables():
        copy_speaker_rows(source, destination, table, source_names, cleared_names)
    store.delete_unused_models(destination)
    return written_names


def _prepare_overwrite(
    destination: sa.Connection, speaker: SpeakerRecord, stored_speaker: SpeakerRecord, policy: ConflictPolicy
) -> bool:
    """Return whether `speaker` overwrites `stored_speaker`, and if so delete the trials that it outdates."""
    if stored_speaker.revision == speaker.revision:
        return policy == "repair"
    if policy == "refuse":
        raise InputError(
            f"{speaker.name!r} already has another voiceprint, so no speaker was imported. "
            "Delete that speaker, or pass replace=True (--replace)."
        )
    delete_speaker_rows(destination, schema.impostor_trials, speaker.name)
    if stored_speaker.id != speaker.id:  # another person, who counts as deleted
        store.record_deletion(destination, stored_speaker.id)
    return True


def _cancel_deletions(
    destination: sa.Connection, entries: Sequence[tuple[SpeakerRecord, bytes]]
) -> list[tuple[SpeakerRecord, bytes]]:
    """Remove the records of these speakers' deletions, and return `entries` with those speakers used now.

    Otherwise, restoring a backup with such a deletion would repeat it.
    """
    is_written = schema.deletions.c.id.in_([speaker.id for speaker, _ in entries])
    deleted_ids = set(destination.scalars(sa.select(schema.deletions.c.id).where(is_written)))
    destination.execute(schema.deletions.delete().where(is_written))
    return [
        (replace(speaker, last_used_at=time.time()) if speaker.id in deleted_ids else speaker, voiceprint)
        for speaker, voiceprint in entries
    ]


def _delete_speaker_data(connection: sa.Connection, name: str) -> None:
    for table in schema.list_speaker_data_tables():
        delete_speaker_rows(connection, table, name)
