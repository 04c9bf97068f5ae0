"""Conversion of a corpus from its distributed layout to data directories and protocols."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.layouts import LAYOUT_READERS, Corpus
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.splitting import split_holdout
from voxkin.corpus.writing import write_data_dir, write_protocol
from voxkin.errors import InputError, raise_problems
from voxkin.files import PathLike, make_output_directory

MIN_SPEAKERS_FOR_DEFAULT_PROTOCOL = 10
FILE_OR_DIRECTORY_LAYOUTS = ("commonvoice", "lhotse")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportSummary:
    utterances: int
    speakers: int
    written: list[str]  # the names of the directories written under `dest`


def import_corpus(
    layout: str, source: PathLike, dest: PathLike, *, test_speakers: int | None = None
) -> ImportSummary:
    """Write `dest/data` with all utterances, the protocols, and `dest/train` with the remaining speakers.

    `test_speakers` speakers are held out for a new protocol. The default is a fifth of the speakers if the
    corpus has at least ten and no official protocol, and otherwise none.
    """
    source = Path(source)
    dest = Path(dest)
    read_corpus = LAYOUT_READERS.get(layout.lower())
    if read_corpus is None:
        raise InputError(f"unknown corpus format {layout!r}. Use one of {', '.join(LAYOUT_READERS)}.")
    if layout.lower() == "csv":
        if not source.is_file():
            raise InputError(f"{source}: no such file. Check the path.")
    elif not source.is_dir() and not (layout.lower() in FILE_OR_DIRECTORY_LAYOUTS and source.is_file()):
        raise InputError(f"{source}: no such directory. Check the path.")
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise InputError(f"{dest}: it exists and is not an empty directory. Choose a new one.")
    corpus = read_corpus(source)
    if not corpus.utterances:
        raise InputError(f"{source}: no audio in the {layout} layout. Check the format and the path.")
    _check_unique_ids(corpus.utterances)
    speaker_count = len({utterance.speaker for utterance in corpus.utterances})
    if test_speakers is None:
        needs_protocol = not corpus.protocols and speaker_count >= MIN_SPEAKERS_FOR_DEFAULT_PROTOCOL
        test_speakers = speaker_count // 5 if needs_protocol else 0
    make_output_directory(dest)
    with tempfile.TemporaryDirectory(dir=dest) as temporary_name:  # a failure leaves no partial output
        staging_directory = Path(temporary_name)
        _write_corpus(staging_directory, corpus, test_speakers)
        directory_names = sorted(path.name for path in staging_directory.iterdir())
        for name in directory_names:
            shutil.move(staging_directory / name, dest / name)
    return ImportSummary(len(corpus.utterances), speaker_count, directory_names)


def _check_unique_ids(utterances: Sequence[Utterance]) -> None:
    utterances_by_id: dict[str, Utterance] = {}
    problems = []
    for utterance in utterances:
        first = utterances_by_id.setdefault(utterance.id, utterance)
        if first is not utterance:
            problems.append(
                f"{utterance.source_location}: it has the same id as {first.source_location}. Keep one."
            )
    raise_problems(problems)


def _write_corpus(directory: Path, corpus: Corpus, test_speaker_count: int) -> None:
    write_data_dir(directory / "data", corpus.utterances, corpus.genders, corpus.sessions)
    protocols = dict(corpus.protocols)
    if test_speaker_count:
        protocols["protocol"] = _build_holdout_protocol(directory / "data", test_speaker_count)
    for name, protocol in protocols.items():
        write_protocol(directory / name, protocol, corpus.sessions)
    test_speakers = corpus.test_speakers | _collect_speakers(protocols.values())
    _write_remaining_speakers(directory / "train", corpus, test_speakers)
    if corpus.protocols and not (directory / "train").exists():
        log.warning("Every speaker is in a protocol, so there is no train directory.")
    # Toledano's YOHO experiments exclude the cohort from one protocol only, and train on another corpus.
    protocols_without_cohort = [protocol for name, protocol in protocols.items() if "cohort" in name]
    _write_remaining_speakers(directory / "cohort", corpus, _collect_speakers(protocols_without_cohort))


def _build_holdout_protocol(data_directory: Path, test_speaker_count: int) -> Protocol:
    remaining_data, protocol, is_cross_session = split_holdout(
        read_dataset(data_directory), test_speaker_count
    )
    model_count = len(protocol.trials.models)
    if model_count < 2:
        raise InputError("a protocol needs two speakers with two utterances each. Use --test-speakers 0.")
    if model_count < test_speaker_count:
        log.warning("Only %d speakers have the two utterances that a protocol needs.", model_count)
    if not remaining_data.utterances:
        log.warning("Every speaker is in the protocol, so none is left for train.")
    if not is_cross_session:
        log.warning(
            "Most of the protocol's speakers have one session, so its error rates will be optimistic."
        )
    return protocol


def _collect_speakers(protocols: Iterable[Protocol]) -> set[str]:
    speakers: set[str] = set()
    for protocol in protocols:
        speakers.update(protocol.trials.model_speakers.values())
        speakers.update(utterance.speaker for utterance in protocol.test.utterances)
    return speakers


def _write_remaining_speakers(directory: Path, corpus: Corpus, excluded_speakers: set[str]) -> None:
    """Write the speakers that are not in `excluded_speakers`, unless either group is empty."""
    utterances = [utterance for utterance in corpus.utterances if utterance.speaker not in excluded_speakers]
    if excluded_speakers and utterances:
        write_data_dir(directory, utterances, corpus.genders, corpus.sessions)
