"""Listing, grouping, deleting, exporting and importing the speakers of a store. None of this scores audio."""

import math
import time
import unicodedata
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from voxkin.errors import InputError, UnknownSpeakerError
from voxkin.files import PathLike, create_new_file
from voxkin.progress import ProgressCallback, ignore_progress, track_progress
from voxkin.store import groups
from voxkin.store.audit import AuditRecord, Caller, add_audit_record
from voxkin.store.store import SpeakerRecord, Store
from voxkin.store.transfer import SPEAKERS_PER_BATCH, ConflictPolicy, Validators, copy_speakers

MAX_NAME_LENGTH = 200
MAX_SMALL_EXPORT_SNAPSHOT_BYTES = 500e6
SECONDS_PER_DAY = 86_400
# Control, surrogate and format characters, and line and paragraph separators.
INVISIBLE_CATEGORIES = ("Cc", "Cs", "Cf", "Zl", "Zp")


@dataclass(frozen=True)
class SpeakerInfo:
    """The public record of an enrolled speaker.

    Attributes
    ----------
    name
        The name that the speaker was enrolled under.
    speech_seconds
        The total duration of the enrolled speech.
    consent
        The latest note of consent, or None.
    enrolled_at
        The time of the first enrollment, in ISO 8601 format.
    last_used_at
        The time of the latest enrollment or accept, in ISO 8601 format.
    model
        The fingerprint of the model that made the voiceprint.
    """

    name: str
    speech_seconds: float
    consent: str | None
    enrolled_at: str
    last_used_at: str
    model: str

    @classmethod
    def from_record(cls, record: SpeakerRecord) -> "SpeakerInfo":
        return cls(
            name=record.name,
            speech_seconds=round(record.speech_seconds, 2),
            consent=record.consent,
            enrolled_at=format_timestamp(record.enrolled_at),
            last_used_at=format_timestamp(record.last_used_at),
            model=record.fingerprint,
        )


@dataclass(frozen=True)
class Group:
    """A group's name, and the sorted names of its speakers."""

    name: str
    speakers: list[str]


def format_timestamp(unix_seconds: float) -> str:
    """Format a Unix time as ISO 8601 in UTC, truncated to whole seconds."""
    return datetime.fromtimestamp(int(unix_seconds), UTC).isoformat()


def normalize_speaker_name(name: str) -> str:
    """Return `name` in Unicode NFC without surrounding whitespace, or raise `InputError` if it is invalid."""
    return _normalize_name(name, "speaker")


def normalize_group_name(group: str) -> str:
    """A group name follows the rules for a speaker name, and is one segment of a URL path."""
    normalized = _normalize_name(group, "group")
    if "/" in normalized:
        raise InputError(f"the group name {normalized!r} has a slash. Choose another name.")
    return normalized


def _normalize_speaker_names(names: str | Sequence[str]) -> list[str]:
    """Return the distinct names, in their order."""
    return list(dict.fromkeys(map(normalize_speaker_name, [names] if isinstance(names, str) else names)))


def _normalize_name(name: str, kind: str) -> str:
    normalized = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    # Some scripts need the zero-width joiner and non-joiner, so those are allowed.
    without_joiners = normalized.replace("\u200c", "").replace("\u200d", "")
    has_invisible = any(
        unicodedata.category(character) in INVISIBLE_CATEGORIES for character in without_joiners
    )
    if not without_joiners or len(normalized) > MAX_NAME_LENGTH or has_invisible:
        raise InputError(
            f"a {kind} name must have 1 to {MAX_NAME_LENGTH} characters, "
            "and no control or invisible characters."
        )
    # Decoders turn all invalid bytes into U+FFFD, so different names would collide.
    if "\ufffd" in normalized:
        raise InputError(f"the {kind} name is not valid UTF-8. Encode it as UTF-8.")
    if normalized in (".", ".."):
        raise InputError(f"the {kind} name {normalized!r} can't be part of a URL path. Choose another name.")
    return normalized


def build_unknown_speaker_error(name: str) -> UnknownSpeakerError:
    return UnknownSpeakerError(f"no speaker named {name!r} is enrolled. Check the name and the store.")


class Speakers:
    """Manages the speakers of a store. Every `Verifier` has one, as `verifier.speakers`.

    Parameters
    ----------
    store
        An SQLite file path or a `postgresql://` URL. It defaults to the environment variable
        `VOXKIN_STORE`, or else to a file in the user's data directory.
    create
        Whether to create a store that does not exist. If false, a missing store raises `InputError`.
    """

    def __init__(self, store: PathLike | None = None, *, create: bool = True) -> None:
        self.store = Store(store, create=create)

    def all(self, *, after: str | None = None, limit: int | None = None) -> list[SpeakerInfo]:
        """List the enrolled speakers, sorted by name.

        Parameters
        ----------
        after
            For pagination: list only the names that sort after this one.
        limit
            The maximum number of speakers to list. By default there is no limit.
        """
        if after:
            after = normalize_speaker_name(after)
        return [SpeakerInfo.from_record(record) for record in self.store.list_speakers(after, limit)]

    def show(self, name: str) -> SpeakerInfo:
        """Return the record of the speaker `name`. Raises `InputError` if that name is not enrolled."""
        record = self.store.find_speaker(normalize_speaker_name(name))
        if record is None:
            raise build_unknown_speaker_error(name)
        return SpeakerInfo.from_record(record)

    def delete(self, name: str) -> None:
        """Delete the speaker `name`, the voiceprint and every score between that speaker and another.

        The speaker's audit entries get a random id instead of the name, and lose their consent notes.
        Raises `InputError` if that name is not enrolled.
        """
        if not self.store.delete_speaker(normalize_speaker_name(name)):
            raise build_unknown_speaker_error(name)

    def purge(self, days: float) -> list[str]:
        """Delete the speakers with no enrollment or accept in the last `days` days, and return their names.

        Audit log entries older than `days` days are deleted too.
        """
        if not 0 < days < math.inf:
            raise InputError(
                f"days is {days:g}, but the retention period must be finite and more than 0 days."
            )
        return self.store.delete_unused_since(time.time() - days * SECONDS_PER_DAY)

    def add_to_group(
        self, group: str, names: str | Sequence[str], *, caller: Caller | None = None
    ) -> list[str]:
        """Add the speakers `names` to `group`, which is created if it is new, and return their names.

        If one is not enrolled, it raises `InputError` and adds none. The service sets `caller`, to audit it.
        """
        group = normalize_group_name(group)
        names = _normalize_speaker_names(names)
        with self.store.database.begin_transaction(write=True) as connection:
            unknown_name = groups.find_unknown_name(connection, names)
            if unknown_name is not None:
                raise build_unknown_speaker_error(unknown_name)
            groups.add_members(connection, group, names)
            if caller:
                for name in names:
                    add_audit_record(connection, AuditRecord(caller, "group_add", name, reason=group))
        return names

    def remove_from_group(
        self, group: str, names: str | Sequence[str], *, caller: Caller | None = None
    ) -> list[str]:
        """Remove the speakers `names` from `group`, and return their names. They stay enrolled.

        If one is not a member, it raises `InputError` and removes none. `caller` is as for `add_to_group`.
        """
        group = normalize_group_name(group)
        names = _normalize_speaker_names(names)
        with self.store.database.begin_transaction(write=True) as connection:
            for name in names:
                if not groups.remove_member(connection, group, name):
                    raise UnknownSpeakerError(
                        f"the group {group!r} has no speaker named {name!r}. Check both names."
                    )
                if caller:
                    add_audit_record(connection, AuditRecord(caller, "group_remove", name, reason=group))
        return names

    def list_groups(self) -> list[Group]:
        """List the groups, sorted by name. A group exists while it has a speaker."""
        with self.store.database.begin_transaction() as connection:
            return [Group(group, names) for group, names in groups.list_members(connection).items()]

    def export(
        self,
        path: PathLike,
        names: str | Sequence[str] | None = None,
        *,
        progress: ProgressCallback = ignore_progress,
    ) -> list[str]:
        """Write speakers and their models to a new SQLite store, and return the exported names.

        Parameters
        ----------
        path
            The file to create, which must not exist. It contains biometric data, and only its owner can
            read it. It is encrypted if the store is.
        names
            The speakers to export. By default, all of them.
        progress
            Called as `progress(stage, done, total)`.
        """
        if names is None:
            selected_names = self.store.list_names()
        else:
            selected_names = [self.show(name).name for name in _normalize_speaker_names(names)]
        # Writers wait while SQLite is read, so copy the file only if that is the shorter read.
        is_large_file = self.store.database.get_file_bytes() > MAX_SMALL_EXPORT_SNAPSHOT_BYTES
        needs_snapshot = len(selected_names) > SPEAKERS_PER_BATCH or not is_large_file
        with create_new_file(Path(path)) as temporary_path:
            source = Store(self.store.database.location, create=False, snapshot=needs_snapshot)
            destination = Store(temporary_path)
            with closing(source.database), closing(destination.database):
                return _copy_speakers(source, destination, selected_names, progress, "refuse")

    def import_from(
        self, path: PathLike, *, replace: bool = False, progress: ProgressCallback = ignore_progress
    ) -> list[str]:
        """Add the speakers of an exported file in one transaction, and return the names that were written.

        A speaker whose voiceprint is already in this store is skipped.

        Parameters
        ----------
        path
            A file that `export` wrote.
        replace
            Whether to overwrite a speaker that has the same name and another voiceprint. If false, such a
            conflict raises `InputError` and nothing is imported.
        progress
            Called as `progress(stage, done, total)`.
        """
        input_path = Path(path)
        if not input_path.is_file() or not input_path.stat().st_size:
            raise InputError(
                f"{path}: no such file, or it is empty. Create one with 'voxkin speakers export'."
            )
        source = Store(input_path.absolute(), create=False, snapshot=True)
        try:
            names = source.list_names()
            return _copy_speakers(source, self.store, names, progress, "replace" if replace else "refuse")
        finally:
            source.database.close()


def build_validators(store_name: str, *, decode_voiceprints: bool = False) -> Validators:
    """Without `decode_voiceprints`, or before its model is validated, a voiceprint's checksum is verified."""
    # These import NumPy and Numba, which would slow down listing and deleting.
    from voxkin.serialization.model_io import deserialize_model
    from voxkin.serialization.voiceprint_io import unpack_voiceprint, verify_checksum

    models = {}

    def validate_model(content: bytes) -> None:
        model = deserialize_model(content, f"the model in {store_name}")
        if decode_voiceprints:
            models[model.fingerprint] = model

    def validate_voiceprint(speaker: SpeakerRecord, content: bytes) -> None:
        if speaker.fingerprint in models:
            unpack_voiceprint(content, models[speaker.fingerprint], speaker.name)
        else:
            verify_checksum(content, speaker.fingerprint, speaker.name)

    return Validators(validate_voiceprint, validate_model)


def _copy_speakers(
    source: Store,
    destination: Store,
    names: Sequence[str],
    progress: ProgressCallback,
    policy: ConflictPolicy,
) -> list[str]:
    """Copy and validate speakers in one transaction, and return the names written."""
    validators = build_validators(source.database.name)
    with (
        source.database.begin_transaction() as source_connection,
        destination.database.begin_transaction(write=True) as destination_connection,
    ):
        tracked_names = track_progress(names, progress, "Speakers", len(names))
        return copy_speakers(source_connection, destination_connection, tracked_names, validators, policy)
