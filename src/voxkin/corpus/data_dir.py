"""Reader for DATA: a Kaldi data directory, or a directory with a subdirectory of audio for each speaker."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from voxkin.corpus.dataset import Dataset, Utterance
from voxkin.corpus.id_matching import AUDIO_EXTENSIONS
from voxkin.corpus.tables import Row, read_keyed_rows
from voxkin.corpus.wav_scp import Recording, parse_wav_scp_entry
from voxkin.errors import InputError, raise_problems
from voxkin.files import PathLike
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions, read_audio_info

AUDIO_FILE_PATTERN = re.compile(rf"^[^.]*$|\.({AUDIO_EXTENSIONS})$", re.IGNORECASE)
NON_AUDIO_FILE_PATTERN = re.compile(
    r"\.(txt|lab|phn|wrd|trn|textgrid|eaf|ctm|srt|vtt|json|jsonl|xml|csv|tsv|ya?ml|toml|ini|db|md|md5|pdf|"
    r"docx?|xlsx?|html?|log|jpe?g|png|npy|npz|zip|m3u8?|cue|py|sh|voxkin|ark|scp|htk)$"
    r"|^(readme|licen[cs]e|copying|prompts|scores)$|^\.|~$",
    re.IGNORECASE,
)
ESCAPED_PATTERN = re.compile(r"[\s%\udc80-\udcff]")
LHOTSE_MISSING_VALUE = "None"  # its Kaldi export writes this for a missing text or speaker
SEGMENT_CHANNELS = {"A": "0", "B": "1"}

log = logging.getLogger(__name__)


def read_dataset(
    directory: PathLike, options: ReadOptions = DEFAULT_READ_OPTIONS, *, require_speakers: bool = True
) -> Dataset:
    """List the utterances of `directory` without decoding any audio.

    If `require_speakers` is false, `utt2spk` is not read, and audio files may be at the top level.
    """
    directory = Path(directory)
    if not directory.is_dir():
        raise InputError(
            f"{directory}: not a directory. "
            "Specify a Kaldi data directory, or a directory with a subdirectory for each speaker."
        )
    problems: list[str] = []
    transcript_rows = {}
    if (directory / "text").is_file():
        transcript_rows = read_keyed_rows(directory / "text", "utterance [words...]", problems)
    read_utterances = _read_kaldi_directory if (directory / "wav.scp").exists() else _read_speaker_directories
    utterances = []
    for utterance in read_utterances(directory, options, require_speakers, problems):
        if utterance.id in transcript_rows:
            text = "".join(transcript_rows[utterance.id].fields[1:])
            utterance = replace(utterance, text=None if text == LHOTSE_MISSING_VALUE else text)
        utterances.append(utterance)
    raise_problems(problems)
    if not utterances:
        raise InputError(
            f"{directory}: no utterances. It needs a wav.scp, or a subdirectory of audio for each speaker."
        )
    return Dataset.from_utterances(directory, utterances)


def _read_kaldi_directory(
    directory: Path, options: ReadOptions, require_speakers: bool, problems: list[str]
) -> Iterator[Utterance]:
    recording_rows = read_keyed_rows(directory / "wav.scp", "recording path...", problems)
    recordings = {}
    for recording_id, row in recording_rows.items():
        try:
            recording = parse_wav_scp_entry(row.fields[1], options)
            recordings[recording_id] = replace(recording, path=resolve_audio_path(recording.path, directory))
        except InputError as error:
            problems.append(f"{row.source_location}: {error}")

    has_segments = (directory / "segments").exists()
    utterance_rows = recording_rows
    if has_segments:
        columns = "utterance recording start end [channel]"
        utterance_rows = read_keyed_rows(directory / "segments", columns, problems)
    speaker_rows = {}
    if require_speakers:
        speaker_rows = read_keyed_rows(directory / "utt2spk", "utterance speaker", problems)
    for utterance_id, row in speaker_rows.items():
        if utterance_id not in utterance_rows:
            list_name = "segments" if has_segments else "wav.scp"
            problems.append(
                f"{row.source_location}: {utterance_id} is not in {list_name}. "
                "Add it there or remove this line."
            )

    for utterance_id, row in utterance_rows.items():
        location = row.source_location
        recording_id = row.fields[1] if has_segments else utterance_id
        if require_speakers and not _has_speaker(speaker_rows, utterance_id):
            problems.append(f"{location}: {utterance_id} has no speaker. Add it to utt2spk.")
        elif recording_id not in recording_rows:
            problems.append(f"{location}: recording {recording_id} is not in wav.scp. Add it there.")
        elif recording_id in recordings:
            speaker = speaker_rows[utterance_id].fields[1] if require_speakers else utterance_id
            utterance = Utterance(utterance_id, speaker, recordings[recording_id], location)
            try:
                yield _apply_segment(utterance, row) if has_segments else utterance
            except InputError as error:
                problems.append(f"{location}: {error}")


def _has_speaker(speaker_rows: dict[str, Row], utterance_id: str) -> bool:
    return utterance_id in speaker_rows and speaker_rows[utterance_id].fields[1] != LHOTSE_MISSING_VALUE


def _apply_segment(utterance: Utterance, row: Row) -> Utterance:
    """Restrict `utterance` to a row of `segments`.

    As in Kaldi, an end of −1 is the end of the recording, and the optional channel is zero-based.
    """
    start_text, end_text = row.fields[2:4]
    try:
        start = float(start_text.replace(",", "."))
        end = float(end_text.replace(",", "."))
        time_range = ReadOptions(start=start, end=None if end == -1 else end)
    except ValueError:
        raise InputError(
            f"expected a start and a later end in seconds, found {start_text!r} and {end_text!r}. "
            "Correct the line."
        ) from None
    recording = utterance.recording
    for channel in row.fields[4:]:
        try:
            channel_index = int(SEGMENT_CHANNELS.get(channel.upper(), channel))
            recording = recording.with_channel(channel_index + 1)
        except ValueError:
            raise InputError(
                f"its recording has no channel {channel}. Use a zero-based index, or A or B."
            ) from None
    return replace(utterance, recording=recording, start=time_range.start, end=time_range.end)


def resolve_audio_path(path: Path, data_directory: Path) -> Path:
    """Resolve a relative `path` against `data_directory` or, as in Kaldi, the working directory."""
    if path.is_absolute():
        return path
    path = Path(os.path.expanduser(str(path).replace("\\", "/")))  # noqa: PTH111  Path.expanduser can raise
    path_in_directory = data_directory / path
    if not os.path.exists(path):  # noqa: PTH110
        return path_in_directory
    if path_in_directory.exists() and not path_in_directory.samefile(path):
        raise InputError(
            f"{path} exists both in {data_directory} and in the working directory. Use an absolute path."
        )
    return path


def list_audio_files(directory: Path, options: ReadOptions) -> list[Path]:
    """Return the audio files in `directory` and its subdirectories, sorted."""
    problems: list[str] = []
    paths = sorted(
        item.recording.path for item in _read_speaker_directories(directory, options, False, problems)
    )
    raise_problems(problems)
    return paths


def _read_speaker_directories(
    directory: Path, options: ReadOptions, require_speakers: bool, problems: list[str]
) -> Iterator[Utterance]:
    def record_error(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}. Check its permissions.")

    if (directory / "segments").is_file():
        problems.append(
            f"{directory / 'segments'}: it needs a wav.scp in the same directory. Add one, or remove it."
        )
    for parent_name, subdirectories, file_names in os.walk(directory, onerror=record_error, followlinks=True):
        parent = Path(parent_name)
        is_top_level = parent == directory
        subdirectories[:] = [name for name in subdirectories if _should_descend(parent, name)]
        parent_ids = [escape_id(part) for part in parent.relative_to(directory).parts]
        for file_name in file_names:
            path = parent / file_name
            if (is_top_level and not path.suffix) or not _is_audio_file(path, options):
                continue
            if require_speakers and is_top_level:
                problems.append(f"{path}: not in a speaker's directory. Move it into one.")
                continue
            id_parts = [*parent_ids, escape_id(file_name)]
            yield Utterance("/".join(id_parts), id_parts[0], Recording(path, options))


def _should_descend(parent: Path, name: str) -> bool:
    """Exclude hidden directories, and symbolic links that would form a cycle."""
    if name.startswith((".", "__MACOSX")):
        return False
    return not parent.resolve().is_relative_to((parent / name).resolve())


def _is_audio_file(path: Path, options: ReadOptions) -> bool:
    """Decide by the file name if possible, so that a corrupt audio file is reported and not skipped."""
    if NON_AUDIO_FILE_PATTERN.search(path.name):
        return False
    if AUDIO_FILE_PATTERN.search(path.name):
        return True
    try:
        read_audio_info(path, options)
    except InputError as error:
        log.warning("Skipped %s", error)
        return False
    return True


def escape_id(name: str) -> str:
    """Percent-encode white space and non-UTF-8 bytes, since ids are fields of UTF-8 text tables."""
    return ESCAPED_PATTERN.sub(lambda match: quote(os.fsencode(match[0])), name)
