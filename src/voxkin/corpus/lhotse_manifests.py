"""Reader for lhotse's JSON Lines manifests: recordings with supervisions, or cuts."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from voxkin.corpus.data_dir import escape_id, resolve_audio_path
from voxkin.corpus.dataset import GENDERS, Utterance
from voxkin.corpus.manifest import Manifest
from voxkin.corpus.tables import MAX_REPORTED_PROBLEMS
from voxkin.corpus.wav_scp import Recording, parse_wav_scp_entry
from voxkin.errors import InputError, raise_problems
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS

MAX_LINE_BYTES = 64 << 20


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class _Source(_Entry):
    type: str
    channels: list[int]
    source: str


class _Transform(_Entry):
    name: str
    kwargs: dict[str, Any] = {}


class _Recording(_Entry):
    id: str
    sources: list[_Source]
    sampling_rate: int = Field(ge=1000, le=768_000)
    duration: float
    transforms: list[_Transform] | None = None


class _Supervision(_Entry):
    id: str = Field(min_length=1)
    recording_id: str
    start: float
    duration: float = Field(gt=0)
    channel: int | list[int] = 0
    speaker: str = Field(min_length=1)
    text: str | None = None
    gender: str | None = None


class _Cut(_Entry):
    type: Literal["MonoCut", "MultiCut"]
    start: float
    recording: _Recording
    supervisions: list[_Supervision] = []


Entry = TypeVar("Entry", bound=_Entry)


def read_lhotse_manifests(source: Path) -> Manifest:
    """Read a directory of manifests, or one file of cuts or supervisions. A supervision is an utterance."""
    directory = source if source.is_dir() else source.parent
    utterances: dict[str, Utterance] = {}
    genders = {}
    problems = []
    for location, supervision, recording in _read_supervisions(source, directory):
        try:
            utterance = _build_utterance(supervision, recording, directory, location)
        except InputError as error:
            problems.append(f"{location}: {error}")
        else:
            first = utterances.setdefault(utterance.id, utterance)  # overlapping cuts repeat a supervision
            if replace(first, source_location=location) != utterance:
                problems.append(f"{location}: {first.id} is also at {first.source_location}. Keep one.")
            if gender := GENDERS.get((supervision.gender or "").lower()):
                genders[utterance.speaker] = gender
        if len(problems) >= MAX_REPORTED_PROBLEMS:
            break
    raise_problems(problems)
    return Manifest(list(utterances.values()), genders, {})


def _read_supervisions(source: Path, directory: Path) -> Iterator[tuple[str, _Supervision, _Recording]]:
    """Yield each supervision, with a start that is relative to its recording."""
    if source.is_dir():
        paths = _find_manifests(source, "supervisions") or _find_manifests(source, "cuts")
    else:
        paths = [source]
    if not paths:
        raise InputError(f"{source}: no *supervisions*.jsonl[.gz] or *cuts*.jsonl[.gz] file. Check the path.")
    for path in paths:
        if "supervisions" not in path.name:
            for location, cut in _read_entries(path, _Cut):
                for supervision in cut.supervisions:
                    supervision.start += cut.start
                    yield location, supervision, cut.recording
            continue
        # Parts of a corpus may reuse a recording id, so a part's own file is preferred.
        part_path = path.with_name(path.name.replace("supervisions", "recordings"))
        recording_paths = [part_path] if part_path.exists() else _find_manifests(directory, "recordings")
        recordings = {
            recording.id: recording
            for recording_path in recording_paths
            for _, recording in _read_entries(recording_path, _Recording)
        }
        for location, supervision in _read_entries(path, _Supervision):
            if supervision.recording_id not in recordings:
                raise InputError(
                    f"{location}: recording {supervision.recording_id[:200]} is in no recordings manifest. "
                    f"Add it to {part_path.name}."
                )
            yield location, supervision, recordings[supervision.recording_id]


def _find_manifests(directory: Path, manifest_type: str) -> list[Path]:
    paths = [*directory.glob(f"*{manifest_type}*.jsonl"), *directory.glob(f"*{manifest_type}*.jsonl.gz")]
    return sorted(path for path in paths if not path.name.startswith("."))


def _read_entries(path: Path, entry_type: type[Entry]) -> Iterator[tuple[str, Entry]]:
    location = str(path)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1):
                location = f"{path}:{line_number}"
                if line.strip():
                    yield location, entry_type.model_validate_json(line.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        detail = error.errors()[0]
        field_name = ".".join(map(str, detail["loc"])) or "line"
        raise InputError(
            f"{location}: not a supported lhotse {entry_type.__name__[1:].lower()} "
            f"({field_name}: {detail['msg']}). Correct or remove the line."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read ({error}). Copy it again.") from None


def _build_utterance(
    supervision: _Supervision, entry: _Recording, directory: Path, location: str
) -> Utterance:
    start = round(supervision.start, 6)
    end = round(supervision.start + supervision.duration, 6)
    if not 0 <= start < min(end, entry.duration):
        raise InputError(f"start={start:g} is outside the recording of {entry.duration:g} s. Correct it.")
    recording = _build_recording(entry, supervision.channel)
    return Utterance(
        id=escape_id(supervision.id),
        speaker=escape_id(supervision.speaker),
        recording=replace(recording, path=resolve_audio_path(recording.path, directory)),
        source_location=location,
        start=start,
        end=end if end < entry.duration else None,
        text=" ".join((supervision.text or "").split()) or None,
    )


def _build_recording(entry: _Recording, channel: int | list[int]) -> Recording:
    """Of several channels, the first is used."""
    first_channel = channel if isinstance(channel, int) else min(channel, default=0)
    source = next((source for source in entry.sources if first_channel in source.channels), None)
    if source is None:
        raise InputError(f"its recording has no channel {first_channel}. Correct the channel.")
    if source.type == "file":
        recording = Recording(Path(source.source), DEFAULT_READ_OPTIONS)
    elif source.type == "command":
        recording = parse_wav_scp_entry(f"{source.source} |", DEFAULT_READ_OPTIONS)
    else:
        raise InputError(f"the source type {source.type[:80]!r} is not supported. Save the audio as files.")
    if len(source.channels) > 1:
        if recording.is_channel_selected:
            raise InputError("its command writes one channel, but it lists several. Correct the source.")
        recording = recording.with_channel(source.channels.index(first_channel) + 1)
    for transform in entry.transforms or ():
        if transform.name != "Resample":
            raise InputError(
                f"the transform {transform.name[:80]} is not supported. "
                "Save the transformed audio with lhotse's save_audios, or use the original manifests."
            )
    if entry.transforms:
        recording = replace(recording, resample_rates=(*recording.resample_rates, entry.sampling_rate))
    return recording
