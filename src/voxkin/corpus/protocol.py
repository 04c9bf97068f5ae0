"""Evaluation protocols: enrollment data, test data and the trials that pair them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import GENDERS, Dataset
from voxkin.corpus.tables import read_blocks, read_keyed_rows, read_rows
from voxkin.corpus.trial_lists import read_trials
from voxkin.errors import InputError, raise_problems
from voxkin.files import PathLike
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.trials import Trials


class TargetWrongTrial(NamedTuple):
    """A line of the file `replays`: the target speaker says something other than the prompt."""

    model: str
    test: str
    prompt: str


@dataclass(frozen=True)
class Protocol:
    """In `enroll`, the speaker of an utterance is its model id."""

    enroll: Dataset
    test: Dataset
    trials: Trials
    target_wrong_trials: list[TargetWrongTrial]


def read_protocol(directory: PathLike, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Protocol:
    """Read `enroll/`, `test/`, `trials` and the optional `replays`.

    The speakers of test utterances are stored only in `Protocol.trials`, for reports.
    """
    directory = Path(directory)
    missing_names = [name for name in ("enroll", "test", "trials") if not (directory / name).exists()]
    if missing_names:
        raise InputError(
            f"{directory}: no {' or '.join(missing_names)}. A protocol has enroll/, test/ and trials."
        )
    enroll = read_dataset(directory / "enroll", options)
    test = read_dataset(directory / "test", options, require_speakers=False)
    target_wrong_trials = []
    if (directory / "replays").exists():
        target_wrong_trials = _read_target_wrong_trials(directory / "replays", enroll, test)
    trials = _read_protocol_trials(directory / "trials", enroll, test)
    return Protocol(enroll, test, trials, target_wrong_trials)


def _read_target_wrong_trials(path: Path, enroll: Dataset, test: Dataset) -> list[TargetWrongTrial]:
    model_ids = {utterance.speaker for utterance in enroll.utterances}
    test_ids = {utterance.id for utterance in test.utterances}
    trials = []
    problems: list[str] = []
    for row in read_rows(path, "model utterance prompt...", problems):
        trial = TargetWrongTrial(*row.fields)
        trials.append(trial)
        if trial.model not in model_ids or trial.test not in test_ids:
            problems.append(
                f"{row.source_location}: model {trial.model} or utterance {trial.test} is not in the "
                "protocol. Check their spelling."
            )
    raise_problems(problems)
    return trials


def _read_protocol_trials(path: Path, enroll: Dataset, test: Dataset) -> Trials:
    problems: list[str] = []
    trials = read_trials(path, problems)
    model_ids = {utterance.speaker for utterance in enroll.utterances}
    test_ids = {utterance.id for utterance in test.utterances}
    unknown_ids = [(name, "model", enroll) for name in trials.models if name not in model_ids]
    unknown_ids += [(name, "utterance", test) for name in trials.tests if name not in test_ids]
    if unknown_ids:
        locations = _locate_fields(path)
        for name, id_type, dataset in unknown_ids:
            location = locations.get(name, path)
            problems.append(
                f"{location}: {id_type} {name} is not in {dataset.directory}. Check its spelling."
            )
    raise_problems(problems)
    return attach_speaker_metadata(trials, path.parent)


def _locate_fields(path: Path) -> dict[str, str]:
    """Return the `file:line` of one occurrence of each distinct field of a table."""
    locations = {}
    for block in read_blocks(path):
        for column in block.columns:
            for row_index, field in enumerate(column):
                locations[field] = block.get_source_location(row_index)
    return locations


def attach_speaker_metadata(trials: Trials, directory: Path) -> Trials:
    """Add the speakers and genders of the models and tests, from the optional lists of a protocol."""
    problems: list[str] = []
    model_speakers = _read_optional_mapping(directory / "enroll/model2spk", problems)
    test_speakers = _read_optional_mapping(directory / "test/utt2spk", problems)
    model_labels = _read_optional_mapping(directory / "enroll/spk2gender", problems)
    labels = {model_speakers.get(model, model): label for model, label in model_labels.items()}
    labels |= _read_optional_mapping(directory / "test/spk2gender", problems)
    raise_problems(problems)
    genders = {
        speaker: GENDERS[label.lower()] for speaker, label in labels.items() if label.lower() in GENDERS
    }
    # If the two sides share no speaker id, test speakers are better inferred from the target trials.
    enrolled_speakers = {model_speakers.get(model, model) for model in trials.models}
    if enrolled_speakers.isdisjoint(test_speakers.values()):
        test_speakers = {}
    return replace(trials, model_speakers=model_speakers, test_speakers=test_speakers, genders=genders)


def _read_optional_mapping(path: Path, problems: list[str]) -> dict[str, str]:
    if not path.is_file():
        return {}
    rows = read_keyed_rows(path, "id [value]", problems)
    return {key: row.fields[1] for key, row in rows.items() if len(row.fields) > 1}
