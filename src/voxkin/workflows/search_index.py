"""An in-memory index of a store's search embeddings, which follows the writes of every process."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from voxkin.inference.embedding_index import EmbeddingIndex
from voxkin.inference.model import Model
from voxkin.store import speaker_changes
from voxkin.store.store import Store

NO_VERSION = -1  # below that of any row


class _VersionedIndex(NamedTuple):
    embeddings: EmbeddingIndex
    speaker_versions: dict[str, int]  # of each speaker in `embeddings`
    version: int  # every write up to this version is in the index


class SearchIndex:
    """Each call reads the store's version, and if it changed, the speakers that did. It is thread-safe."""

    def __init__(self, store: Store) -> None:
        self._database = store.database
        # Taken after connecting, so that threads do not wait for an unreachable server in turn.
        self._lock = threading.Lock()
        self._version = NO_VERSION
        self._speaker_counts: dict[str, int] = {}
        self._indexes: dict[str, _VersionedIndex] = {}

    def count_speakers(self) -> Mapping[str, int]:
        """Return the number of speakers of each model fingerprint that has any."""
        with self._database.begin_transaction() as connection, self._lock:
            self._refresh_counts(connection)
            return self._speaker_counts

    def get_index(self, model: Model) -> EmbeddingIndex:
        """Return the index of the speakers of `model`."""
        with self._database.begin_transaction() as connection, self._lock:
            self._refresh_counts(connection)
            entry = self._indexes.pop(model.fingerprint, None)  # so that a failed update is discarded
            if entry is None or entry.version != self._version:
                entry = self._update_index(connection, model, entry)
            self._indexes[model.fingerprint] = entry
            return entry.embeddings

    def _refresh_counts(self, connection: sa.Connection) -> None:
        # On PostgreSQL, later statements can see later writes. Those are then read again by the next call.
        version = speaker_changes.read_version(connection)
        if version == self._version:
            return
        self._speaker_counts = speaker_changes.count_speakers(connection)
        self._indexes = {
            fingerprint: entry
            for fingerprint, entry in self._indexes.items()
            if fingerprint in self._speaker_counts
        }
        self._version = version

    def _update_index(
        self, connection: sa.Connection, model: Model, entry: _VersionedIndex | None
    ) -> _VersionedIndex:
        fingerprint = model.fingerprint
        speaker_count = self._speaker_counts.get(fingerprint, 0)
        index, speaker_versions, version = entry or (EmbeddingIndex(model, speaker_count), {}, NO_VERSION)
        for batch in speaker_changes.read_search_embeddings(connection, fingerprint, version):
            index = index.reserve_rows(len(batch))
            index.write_embeddings({row["name"]: row["sketch"] for row in batch})
            speaker_versions.update((row["name"], row["version"]) for row in batch)

        # A deletion or a rollback of the database leaves no row with a new version.
        checksum = speaker_changes.compute_version_checksum(speaker_versions.values())
        if entry and checksum != speaker_changes.read_version_checksum(connection, fingerprint):
            stored_versions = speaker_changes.read_speaker_versions(connection, fingerprint)
            is_rolled_back = any(
                speaker_versions.get(name) != stored_version and stored_version <= self._version
                for name, stored_version in stored_versions.items()
            )
            if is_rolled_back:
                return self._update_index(connection, model, None)
            deleted_names = [name for name in index.list_names() if name not in stored_versions]
            index.delete_names(deleted_names)
            for name in deleted_names:
                del speaker_versions[name]
        return _VersionedIndex(index, speaker_versions, self._version)
