"""Reader for CSV and TSV manifests, including Common Voice's, which have one row for each utterance."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from voxkin.corpus.data_dir import escape_id, resolve_audio_path
from voxkin.corpus.dataset import GENDERS, MISSING_LABELS, UNMODELED_GENDERS, Utterance
from voxkin.corpus.delimiters import detect_delimiter
from voxkin.corpus.lexicon import normalize_spelling
from voxkin.corpus.manifest_rows import split_rows
from voxkin.corpus.wav_scp import Recording
from voxkin.errors import InputError, raise_problems
from voxkin.files import read_text
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions

COLUMN_PATTERNS = {
    "path": "path|file|filename|filepath|audio|audiofilepath|audiopath|audiofile|wav|wavpath|recording",
    "speaker": "speaker|speakerid|speakername|spk|spkid|clientid|person",
    "id": "id|utterance|utteranceid|utt|uttid",
    "text": "text|transcript|transcription|sentence|words|prompt",
    "gender": "gender|sex",
    "session": "session|sessionid",
    "start": "start|starttime|begin",
    "end": "end|endtime|stop",
}
HEADER_SEARCH_LINES = 20
MAX_HEADER_CHARACTERS = 10_000


class Manifest(NamedTuple):
    utterances: list[Utterance]
    genders: dict[str, str]  # by speaker id
    sessions: dict[str, str]  # by utterance id


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, skipping any rows above its header."""
    lines = io.StringIO(read_text(path)).readlines()
    header_index, delimiter, columns = _find_header(path, lines)
    utterances: dict[str, Utterance] = {}
    genders: dict[str, str] = {}
    sessions: dict[str, str] = {}
    speakers_by_spelling: dict[str, str] = {}
    problems = []
    # A Common Voice contributor can change their profile, so one speaker may have both labels.
    allows_gender_conflicts = lines[header_index].startswith("client_id\t")
    for line_number, cells in split_rows(path, lines, header_index, delimiter, columns.index("path")):
        location = f"{path}:{line_number}"
        row = {
            name: cell.strip() for name, cell in zip(columns, cells, strict=False) if name and cell.strip()
        }
        if not row:
            continue
        is_comment = cells[0].startswith("#") and len(row) < 2
        is_repeated_header = _identify_columns(cells) == columns
        if is_comment or is_repeated_header:
            continue
        try:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError("the row has more cells than the header. Quote text that has a delimiter.")
            utterance = _parse_utterance(row, path, location)
            _register_spelling(speakers_by_spelling, utterance.speaker, row["speaker"])
            _register_gender(
                genders, utterance.speaker, row.get("gender", "?").lower(), allows_gender_conflicts
            )
            _register_utterance(utterances, utterance)
            if "session" in row:
                sessions[utterance.id] = escape_id(row["session"])
        except InputError as error:
            problems.append(f"{location}: {error}")
    raise_problems(problems)
    known_genders = {speaker: gender for speaker, gender in genders.items() if gender in GENDERS}
    return Manifest(list(utterances.values()), known_genders, sessions)


def _register_spelling(speakers_by_spelling: dict[str, str], speaker: str, name: str) -> None:
    """Reject speaker names that differ only in case or trailing punctuation, which are probably typos."""
    spelling = re.sub(r"\W+$", "", normalize_spelling(name))
    first_speaker = speakers_by_spelling.setdefault(spelling, speaker)
    if first_speaker != speaker:
        raise InputError(
            f"the speaker names {first_speaker} and {speaker} are nearly identical. "
            "Use one spelling for one speaker, or clearly different names."
        )


def _register_gender(genders: dict[str, str], speaker: str, label: str, allows_conflicts: bool) -> None:
    if label in MISSING_LABELS or label in UNMODELED_GENDERS:
        return
    if label not in GENDERS:
        raise InputError(f"{label!r} is not a gender label. Use m or f, or leave it empty.")
    if genders.setdefault(speaker, GENDERS[label]) != GENDERS[label]:
        if not allows_conflicts:
            raise InputError(f"{speaker} has two gender labels. Keep one.")
        genders[speaker] = "?"


def _register_utterance(utterances: dict[str, Utterance], utterance: Utterance) -> None:
    first = utterances.setdefault(utterance.id, utterance)
    if (
        first.speaker != utterance.speaker
        or first.recording != utterance.recording
        or first.text != utterance.text
    ):
        raise InputError(f"{utterance.id} is also at {first.source_location}. Keep one of them.")


def _identify_columns(cells: list[str]) -> list[str | None]:
    """Return the key of `COLUMN_PATTERNS` that each header cell matches, or None."""
    columns = []
    for cell in cells:
        title = re.sub(r"\(.*\)|[\W_]", "", cell.lower())  # remove units and punctuation
        matches = (name for name, pattern in COLUMN_PATTERNS.items() if re.fullmatch(pattern, title))
        columns.append(next(matches, None))
    return columns


def _parse_header(line: str, delimiter: str) -> list[str | None]:
    cells = next(csv.reader([line[:MAX_HEADER_CHARACTERS].replace("\0", "?")], delimiter=delimiter), [])
    return _identify_columns(cells)


def _is_header(line: str, delimiter: str) -> bool:
    return {"path", "speaker"} <= set(_parse_header(line, delimiter))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str | None]]:
    """Return the header's line index, its delimiter and its columns."""
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        delimiter = detect_delimiter([line], ",;\t|", _is_header)
        if delimiter is None:
            continue
        columns = _parse_header(line, delimiter)
        duplicates = [name for name in COLUMN_PATTERNS if columns.count(name) > 1]
        if duplicates:
            raise InputError(f"{path}:{index + 1}: two columns could be the {duplicates[0]}. Rename one.")
        return index, delimiter, columns
    raise InputError(f"{path}: no header with the columns 'path' and 'speaker'. Add one, and save as UTF-8.")


def _find_audio_file(name: str, directory: Path) -> Path:
    """Common Voice's paths are relative to `clips/`, and its first releases omit the extension."""
    path = resolve_audio_path(Path(name), directory)
    for candidate in (path, directory / "clips" / name, directory / "clips" / f"{name}.mp3"):
        if os.path.isfile(candidate):  # noqa: PTH113  Path.is_file raises for a very long name
            return candidate
    raise InputError(f"{str(path)[:500]} is not a file. Check the path.")


def _parse_utterance(row: dict[str, str], manifest_path: Path, location: str) -> Utterance:
    if "path" not in row or "speaker" not in row:
        raise InputError("the row needs a path and a speaker. Add them, or remove the row.")
    audio_path = _find_audio_file(row["path"], manifest_path.parent)
    try:
        times = {name: float(row[name].replace(",", ".")) for name in ("start", "end") if name in row}
        time_range = ReadOptions(start=times.get("start", 0), end=times.get("end"))
    except ValueError:
        raise InputError(
            "expected a start and a later end in seconds, "
            f"found {row.get('start', '')!r} and {row.get('end', '')!r}. Correct the row."
        ) from None
    default_id = row["path"].replace("\\", "/")
    if time_range.start:
        default_id += f"-{time_range.start:g}"
    return Utterance(
        id=escape_id(row.get("id", default_id)),
        speaker=escape_id(unicodedata.normalize("NFC", row["speaker"])),
        recording=Recording(audio_path, DEFAULT_READ_OPTIONS),
        source_location=location,
        start=time_range.start,
        end=time_range.end,
        text=" ".join(row.get("text", "").split()) or None,
    )
