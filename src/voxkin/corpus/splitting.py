"""Construction of a protocol from the held-out speakers of any dataset."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from voxkin.corpus.dataset import Dataset, Utterance
from voxkin.corpus.protocol import Protocol
from voxkin.trials import Trials

MAX_ENROLLMENTS_PER_SPEAKER = 10
MAX_TESTS_PER_SPEAKER = 40
MAX_IMPOSTOR_MODELS_PER_TEST = 100
MIN_PREFERRED_UTTERANCE_COUNT = 4


def group_by_speaker(utterances: Iterable[Utterance]) -> dict[str, list[Utterance]]:
    groups: dict[str, list[Utterance]] = {}
    for utterance in utterances:
        groups.setdefault(utterance.speaker, []).append(utterance)
    return groups


def sort_by_hash(names: Iterable[str]) -> list[str]:
    """Return `names` in a pseudo-random order that depends only on the names."""
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())


def interleave_speakers(utterances: Iterable[Utterance], strata: Mapping[str, str]) -> list[Utterance]:
    """Order `utterances` so that every prefix is balanced over the strata, and within each over its speakers.

    `strata` has a label, such as the corpus, by utterance id. It may be empty.
    """
    groups = group_by_speaker(utterances)
    groups_by_stratum: dict[str | None, list[list[Utterance]]] = {}
    for speaker in sort_by_hash(groups):
        groups_by_stratum.setdefault(strata.get(groups[speaker][0].id), []).append(groups[speaker])
    return _interleave([_interleave(stratum) for stratum in groups_by_stratum.values()])


def _interleave(groups: Sequence[Sequence[Utterance]]) -> list[Utterance]:
    ranked = [(rank, utterance) for group in groups for rank, utterance in enumerate(group)]
    return [utterance for _, utterance in sorted(ranked, key=lambda pair: pair[0])]


def split_holdout(dataset: Dataset, speaker_count: int) -> tuple[Dataset, Protocol, bool]:
    """Hold out up to `speaker_count` speakers that have at least two utterances.

    Speakers with several sessions (`utt2session`) are preferred. They enroll on one session and are tested
    on the others. Any other speaker enrolls on half of their utterances.

    Returns the remaining data, the protocol, and whether most of its speakers have several sessions.
    """
    sessions = dataset.read_labels("session")
    utterances_by_speaker = group_by_speaker(dataset.utterances)

    def has_several_sessions(speaker: str) -> bool:
        return len({sessions.get(utterance.id) for utterance in utterances_by_speaker[speaker]}) > 1

    def rank_speaker(speaker: str) -> tuple[bool, bool]:
        has_few_utterances = len(utterances_by_speaker[speaker]) < MIN_PREFERRED_UTTERANCE_COUNT
        return not has_several_sessions(speaker), has_few_utterances

    candidates = [speaker for speaker, utterances in utterances_by_speaker.items() if len(utterances) > 1]
    held_out_speakers = sorted(sort_by_hash(candidates), key=rank_speaker)[:speaker_count]
    enrollment_utterances = []
    test_utterances = []
    for speaker in held_out_speakers:
        if has_several_sessions(speaker):
            enrollments, tests = _split_by_session(utterances_by_speaker[speaker], sessions)
        else:
            enrollments, tests = _split_in_half(utterances_by_speaker[speaker])
        enrollment_utterances += enrollments[:MAX_ENROLLMENTS_PER_SPEAKER]
        test_stride = math.ceil(len(tests) / MAX_TESTS_PER_SPEAKER)
        test_utterances += tests[::test_stride]

    # Impostors from another corpus differ by microphone, which would make the threshold too low.
    genders = read_speaker_genders(dataset)
    corpora = dataset.read_labels("corpus")
    conditions = {
        speaker: (genders.get(speaker), corpora.get(utterances_by_speaker[speaker][0].id))
        for speaker in held_out_speakers
    }
    pairs = _generate_trial_pairs(conditions, test_utterances)
    protocol = build_protocol(dataset.directory, enrollment_utterances, test_utterances, genders, pairs)
    multi_session_count = sum(has_several_sessions(speaker) for speaker in held_out_speakers)
    is_cross_session = multi_session_count > len(held_out_speakers) / 2
    return dataset.exclude_speakers(set(held_out_speakers)), protocol, is_cross_session


def _split_by_session(
    utterances: Sequence[Utterance], sessions: Mapping[str, str]
) -> tuple[list[Utterance], list[Utterance]]:
    first_session = sessions.get(utterances[0].id)
    enrollments = [utterance for utterance in utterances if sessions.get(utterance.id) == first_session]
    tests = [utterance for utterance in utterances if sessions.get(utterance.id) != first_session]
    return enrollments, tests


def _split_in_half(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """Shuffle first, so that both halves have similar content even if the ids are sorted by transcript."""
    utterances_by_id = {utterance.id: utterance for utterance in utterances}
    shuffled = [utterances_by_id[utterance_id] for utterance_id in sort_by_hash(utterances_by_id)]
    middle = len(shuffled) // 2
    return shuffled[:middle], shuffled[middle:]


def _generate_trial_pairs(
    conditions: Mapping[str, object], tests: Sequence[Utterance]
) -> Iterator[tuple[str, Utterance]]:
    """Pair each test with its target model, and with other speakers that have the same condition."""
    speakers_by_condition: dict[object, list[str]] = {}
    for speaker, condition in conditions.items():
        speakers_by_condition.setdefault(condition, []).append(speaker)
    for test_index, test in enumerate(tests):
        impostors = _select_impostor_models(speakers_by_condition[conditions[test.speaker]], test_index)
        for model in dict.fromkeys([test.speaker, *impostors]):
            yield model, test


def _select_impostor_models(models: list[str], test_index: int) -> list[str]:
    """Select round-robin, so that every model gets about the same number of trials."""
    start = test_index * MAX_IMPOSTOR_MODELS_PER_TEST
    count = min(MAX_IMPOSTOR_MODELS_PER_TEST, len(models))
    return [models[(start + offset) % len(models)] for offset in range(count)]


def read_speaker_genders(dataset: Dataset) -> dict[str, str]:
    labels = dataset.read_labels("gender")
    return {
        utterance.speaker: labels[utterance.id] for utterance in dataset.utterances if utterance.id in labels
    }


def build_protocol(
    directory: Path,
    enrollments: Sequence[Utterance],
    tests: Sequence[Utterance],
    genders: Mapping[str, str],
    pairs: Iterable[tuple[str, Utterance]],
) -> Protocol:
    """Build a protocol with one trial for each (model id, test utterance) of `pairs`."""
    model_ids = list(dict.fromkeys(utterance.speaker for utterance in enrollments))
    model_indices = {model: index for index, model in enumerate(model_ids)}
    test_indices = {test.id: index for index, test in enumerate(tests)}
    rows = [(model_indices[model], test_indices[test.id], model == test.speaker) for model, test in pairs]
    model_index, test_index, is_target = np.array(rows, np.int32).reshape(-1, 3).T
    trials = Trials(
        models=model_ids,
        tests=list(test_indices),
        model_index=model_index,
        test_index=test_index,
        is_target=is_target.astype(bool),
        model_speakers={model: model for model in model_ids},
        test_speakers={test.id: test.speaker for test in tests},
        genders=genders,
    )
    return Protocol(
        enroll=Dataset.from_utterances(directory, enrollments, is_complete=False),
        test=Dataset.from_utterances(directory, tests, is_complete=False),
        trials=trials,
        target_wrong_trials=[],
    )
