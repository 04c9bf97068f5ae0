"""Readers for the directory layouts of well-known corpora."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from voxkin.corpus.data_dir import AUDIO_FILE_PATTERN, escape_id, read_dataset
from voxkin.corpus.dataset import GENDERS, Dataset, Utterance
from voxkin.corpus.id_matching import split_id
from voxkin.corpus.lhotse_manifests import read_lhotse_manifests
from voxkin.corpus.manifest import read_manifest
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.splitting import build_protocol, group_by_speaker, read_speaker_genders, sort_by_hash
from voxkin.corpus.trial_lists import read_trials
from voxkin.corpus.wav_scp import Recording
from voxkin.errors import InputError
from voxkin.files import read_text
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS
from voxkin.trials import Trials

YOHO_ENROLLMENT_COUNTS = (6, 24, 96)
YOHO_COHORT_SIZE_PER_GENDER = 10
# The names under which VGG, OpenSLR and the toolkits distribute the trial lists.
VOXCELEB_ORIGINAL_LIST_PATTERN = r"(veri_test|voxceleb1?_test|vox1?[_-]o(?![a-z]))[\w-]*\.txt"
VOXCELEB_LIST_PATTERN = (
    rf"{VOXCELEB_ORIGINAL_LIST_PATTERN}|(list_test_|vox(celeb)?1?[_-][eh](?![a-z]))[\w-]*\.txt"
)

log = logging.getLogger(__name__)


@dataclass
class Corpus:
    utterances: list[Utterance] = field(default_factory=list)
    genders: dict[str, str] = field(default_factory=dict)  # by speaker id
    sessions: dict[str, str] = field(default_factory=dict)  # by utterance id
    protocols: dict[str, Protocol] = field(default_factory=dict)  # the official ones, by name
    test_speakers: set[str] = field(default_factory=set)  # excluded from training, even without a protocol

    def add_utterance(
        self, name: str, speaker: str, path: Path, text: str | None = None, session: str = ""
    ) -> Utterance:
        recording = Recording(path, DEFAULT_READ_OPTIONS)
        utterance = Utterance(escape_id(name), escape_id(speaker), recording, str(path), text=text)
        self.utterances.append(utterance)
        if session:
            self.sessions[utterance.id] = escape_id(session)
        return utterance


def _find_audio_files(source: Path, pattern: str) -> Iterator[tuple[Path, re.Match[str]]]:
    """Yield the audio files whose path, without its suffixes, ends in `pattern`, ignoring case."""
    seen_stems = set()
    for path in _walk_files(source):
        stem = path.parent / (path.name.partition(".")[0] or path.name)  # .DS_Store has an empty stem
        match = re.search(f"(?:^|/){pattern}$", stem.absolute().as_posix(), re.IGNORECASE)
        # Some distributions have each recording twice, as SA1.WAV and SA1.WAV.wav.
        if match and path.suffix and AUDIO_FILE_PATTERN.search(path.name) and stem not in seen_stems:
            seen_stems.add(stem)
            yield path, match


def _walk_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if not path.is_dir():
            yield path
        elif not directory.resolve().is_relative_to(path.resolve()):  # skip symbolic link cycles
            yield from _walk_files(path)


def _find_metadata_files(source: Path, name_pattern: str) -> list[Path]:
    """Search `source`, its immediate subdirectories and its parent."""
    paths = (*source.glob("*"), *source.glob("*/*"), *source.absolute().parent.glob("*"))
    return [path for path in dict.fromkeys(paths) if re.fullmatch(name_pattern, path.name, re.IGNORECASE)]


def _read_genders(source: Path, name_pattern: str, line_pattern: str) -> dict[str, str]:
    """Return genders by speaker id. The groups of `line_pattern` are the speaker and the gender."""
    genders = {}
    for path in _find_metadata_files(source, name_pattern):
        for speaker, gender in re.findall(line_pattern, read_text(path), re.MULTILINE | re.IGNORECASE):
            genders[speaker] = GENDERS[gender.lower()]
    return genders


def read_librispeech(source: Path) -> Corpus:
    """Read READER/CHAPTER/READER-CHAPTER-N.flac. The speaker is the reader, and a chapter is a session."""
    corpus = Corpus(genders=_read_genders(source, r"speakers\.txt", r"^(\d+) *\| *([mf]) *\|"))
    transcripts_by_file: dict[Path, dict[str, str]] = {}
    for path, match in _find_audio_files(source, r"(\d+)-(\d+)-\d+"):
        reader, chapter = match.groups()
        transcript_path = path.with_name(f"{reader}-{chapter}.trans.txt")
        if transcript_path not in transcripts_by_file:
            transcripts_by_file[transcript_path] = _read_librispeech_transcripts(transcript_path)
        text = transcripts_by_file[transcript_path].get(path.stem)
        corpus.add_utterance(path.stem, reader, path, text, session=chapter)
    return corpus


def _read_librispeech_transcripts(path: Path) -> dict[str, str]:
    transcripts = {}
    if path.exists():
        for line in read_text(path).splitlines():
            utterance_id, _, text = line.partition(" ")
            transcripts[utterance_id] = text
    return transcripts


def read_timit(source: Path) -> Corpus:
    """Read DIALECT/SPEAKER/SENTENCE.WAV, where a speaker id starts with F or M."""
    corpus = Corpus()
    for path, match in _find_audio_files(source, r"dr\d/([fm]\w{4})/(s[aix]\d+)"):
        speaker = match[1].lower()
        sentence = match[2]
        text = _read_timit_transcript(path.with_name(sentence))
        corpus.add_utterance(f"{speaker}-{sentence.lower()}", speaker, path, text)
        corpus.genders[speaker] = speaker[0]
    return corpus


def _read_timit_transcript(stem: Path) -> str | None:
    for suffix in (".TXT", ".txt"):
        path = stem.with_suffix(suffix)
        if path.exists():
            return re.sub(r"^\d+ \d+ ", "", read_text(path)).strip()  # the numbers are a sample range
    return None


def read_audiomnist(source: Path) -> Corpus:
    """Read SPEAKER/DIGIT_SPEAKER_TAKE.wav."""
    corpus = Corpus()
    for path, match in _find_audio_files(source, r"(\d)_(\d+)_(\d+)"):
        digit, speaker, take = match.groups()
        corpus.add_utterance(f"{speaker}-{digit}-{take}", speaker, path, text=digit)
    for path in _find_metadata_files(source, r"audiomnist_meta\.txt"):
        try:
            metadata = json.loads(read_text(path))
            corpus.genders = {speaker: GENDERS[entry["gender"]] for speaker, entry in metadata.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}: not valid AudioMNIST metadata. Copy it again, or remove it.") from None
    return corpus


def read_voxceleb(source: Path) -> Corpus:
    """Read SPEAKER/VIDEO/N.wav. A video is a session, and each official trial list becomes a protocol."""
    corpus = Corpus(genders=_read_genders(source, r"vox\d_meta\.csv", r"^(id\d+)\b.*?[\t,] *([mf]) *[\t,]"))
    utterances_by_stem = {}
    # Converting VoxCeleb2 leaves each recording as both M4A and WAV.
    audio_files = _find_audio_files(source, r"((id\d+)/([^/]+)/\d+)")
    for path, match in sorted(audio_files, key=lambda item: item[0].suffix.lower() != ".wav"):
        stem, speaker, video = match.groups()
        if stem not in utterances_by_stem:
            utterances_by_stem[stem] = corpus.add_utterance(f"{stem}.wav", speaker, path, session=video)
    for path in _find_metadata_files(source, r"vox\d_meta\.csv"):
        corpus.test_speakers.update(re.findall(r"^(id\d+)\b.*[\t,] *test\s*$", read_text(path), re.MULTILINE))

    speakers = {utterance.speaker for utterance in corpus.utterances}
    for path in _find_metadata_files(source, VOXCELEB_LIST_PATTERN):
        trials = read_trials(path)
        stems = {name: split_id(name).stem for name in (*trials.models, *trials.tests)}
        listed_speakers = {stem.partition("/")[0] for stem in stems.values()}
        if re.fullmatch(VOXCELEB_ORIGINAL_LIST_PATTERN, path.name, re.IGNORECASE):
            corpus.test_speakers |= listed_speakers
        if absent_speakers := listed_speakers - speakers:  # the list is for another part of the corpus
            log.warning(
                "%s is skipped: %d of its %d speakers, such as %s, are not under %s.",
                path,
                len(absent_speakers),
                len(listed_speakers),
                min(absent_speakers),
                source,
            )
            continue
        missing_ids = [name for name, stem in stems.items() if stem not in utterances_by_stem]
        if missing_ids:
            raise InputError(
                f"{path}: {missing_ids[0]} is not under {source}. Add the audio, or remove this trial list."
            )
        utterances = {name: utterances_by_stem[stem] for name, stem in stems.items()}
        corpus.protocols[path.stem] = _build_pair_protocol(source, trials, utterances, corpus.genders)
    return corpus


def _build_pair_protocol(
    source: Path, trials: Trials, utterances: Mapping[str, Utterance], genders: Mapping[str, str]
) -> Protocol:
    """Make each enrollment utterance a model of its own. `utterances` is keyed by the ids of `trials`."""
    enrollments = [utterances[name] for name in trials.models]
    tests = [utterances[name] for name in trials.tests]
    return Protocol(
        enroll=Dataset.from_utterances(source, [replace(item, speaker=item.id) for item in enrollments]),
        test=Dataset.from_utterances(source, tests),
        trials=replace(
            trials,
            models=[utterance.id for utterance in enrollments],
            tests=[utterance.id for utterance in tests],
            model_speakers={utterance.id: utterance.speaker for utterance in enrollments},
            genders=genders,
        ),
        target_wrong_trials=[],
    )


def read_yoho(source: Path) -> Corpus:
    """Read enroll|verify/SPEAKER/SESSION/62_31_53.wav, with the protocols of Toledano's section 4."""
    corpus = Corpus(genders=_read_genders(source, r"speakers?\.(doc|txt)", r"^ *(\d{3})\b.*?\b([mf])\b"))
    enrollment_utterances = []
    test_utterances = []
    for path, match in _find_audio_files(source, r"(enroll|verify)/(\d+)/(\d+)/(\d\d[_-]\d\d[_-]\d\d)"):
        subset, speaker, session_number, phrase = match.groups()
        session = f"{subset[0].lower()}{int(session_number):04}"
        text = phrase.replace("_", "-")
        utterance = corpus.add_utterance(f"{speaker}-{session}-{phrase}", speaker, path, text, session)
        if subset.lower() == "enroll":
            enrollment_utterances.append(utterance)
        else:
            test_utterances.append(utterance)
    enrollments = group_by_speaker(sorted(enrollment_utterances, key=lambda utterance: utterance.id))
    tests = group_by_speaker(test_utterances)
    speakers = [speaker for speaker in enrollments if speaker in tests]
    if not speakers:
        return corpus

    def build_yoho_protocol(enrollment_count: int, targets: Sequence[str]) -> Protocol:
        return build_protocol(
            source,
            [utterance for speaker in targets for utterance in enrollments[speaker][:enrollment_count]],
            [utterance for speaker in targets for utterance in tests[speaker]],
            corpus.genders,
            _list_yoho_trials(targets, tests),
        )

    for count in YOHO_ENROLLMENT_COUNTS:
        corpus.protocols[f"protocol-{count}"] = build_yoho_protocol(count, speakers)
    cohort = set()
    for gender in "fm":
        candidates = sort_by_hash(speaker for speaker in speakers if corpus.genders.get(speaker) == gender)
        cohort.update(candidates[:YOHO_COHORT_SIZE_PER_GENDER])
    non_cohort_speakers = [speaker for speaker in speakers if speaker not in cohort]
    if len(cohort) == 2 * YOHO_COHORT_SIZE_PER_GENDER and non_cohort_speakers:
        corpus.protocols["protocol-6-less-cohort"] = build_yoho_protocol(6, non_cohort_speakers)
    return corpus


def _list_yoho_trials(
    speakers: Sequence[str], tests: Mapping[str, list[Utterance]]
) -> list[tuple[str, Utterance]]:
    """Pair each model with all its speaker's tests, and one pseudo-random test of every other speaker."""
    pairs = [(model, test) for model in speakers for test in tests[model]]
    for model in speakers:
        for impostor in speakers:
            if impostor != model:
                candidates = {f"{model}{test.id}": test for test in tests[impostor]}
                pairs.append((model, candidates[sort_by_hash(candidates)[0]]))
    return pairs


def read_data_directory(source: Path) -> Corpus:
    """Read speaker directories, or a Kaldi data directory."""
    dataset = read_dataset(source)
    return Corpus(list(dataset.utterances), read_speaker_genders(dataset), dataset.read_labels("session"))


def read_csv_corpus(source: Path) -> Corpus:
    return Corpus(*read_manifest(source))


def read_common_voice(source: Path) -> Corpus:
    """Read one TSV file, or the `validated.tsv` of the one language under `source`."""
    if source.is_file():
        return read_csv_corpus(source)
    paths = [path for prefix in ("", "*/", "*/*/") for path in source.glob(f"{prefix}validated.tsv")]
    if len(paths) != 1:
        raise InputError(
            f"{source}: expected one validated.tsv, found {len(paths)}. "
            "Give one language's directory, or a TSV file."
        )
    return read_csv_corpus(paths[0])


def read_lhotse_corpus(source: Path) -> Corpus:
    return Corpus(*read_lhotse_manifests(source))


LAYOUT_READERS: dict[str, Callable[[Path], Corpus]] = {
    "yoho": read_yoho,
    "timit": read_timit,
    "librispeech": read_librispeech,
    "voxceleb": read_voxceleb,
    "audiomnist": read_audiomnist,
    "commonvoice": read_common_voice,
    "lhotse": read_lhotse_corpus,
    "csv": read_csv_corpus,
    "folders": read_data_directory,
    "kaldi": read_data_directory,
}
