"""The selection and enrollment of an impostor cohort from the training data."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import TypeAlias

import numpy as np

from voxkin.arrays import (
    Seconds,
    StateDict,
)
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import map_utterance_groups
from voxkin.corpus.training_data import TrainingData
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.systems.cohort import Cohort
from voxkin.systems.handsets import get_handset_labels, train_handset_detector
from voxkin.systems.system import AnySystem, ScoreNormConfig

MIN_SPEECH_FRACTION = 0.5  # of the requested seconds, for a speaker to be a preferred cohort member
MIN_SEGMENTS_PER_HANDSET = 3
MAX_SEGMENT_RATIO = 1.5  # an utterance longer than this times `segment_seconds` is truncated

LoadedUtterances: TypeAlias = list[tuple[Utterance, Audio]]


def train_cohort(system: AnySystem, data: TrainingData, config: ScoreNormConfig) -> Cohort:
    """Build the parts of a cohort that `config.method` needs. The cohort is empty for "none"."""
    utterances = data.dataset.utterances
    genders = data.dataset.read_labels("gender") if config.method != "none" else {}
    detector = train_handset_detector(data) if config.method == "h" else None
    strata = data.dataset.read_labels(config.spread_over) if config.spread_over else {}
    durations = data.utterance_durations
    select_speakers = partial(_select_stratified, strata=strata, durations=durations, genders=genders)

    speaker_groups: list[list[Utterance]] = []
    if config.needs_speakers:
        speaker_groups = select_speakers(utterances, config.speakers, config.speaker_seconds)

    segments: list[Utterance] = []
    handset_indices: list[int] = []
    if config.needs_segments:
        handset_labels = get_handset_labels(data) if detector else {}
        for handset_index, label in enumerate(detector.gmms if detector else [None]):
            candidates = [utterance for utterance in utterances if handset_labels.get(utterance.id) == label]
            for group in select_speakers(candidates, config.segments, config.segment_seconds):
                segments.append(max(group, key=lambda utterance: durations[utterance.id]))
                handset_indices.append(handset_index)

    has_too_few_segments = bool(segments) and np.bincount(handset_indices).min() < MIN_SEGMENTS_PER_HANDSET
    if len(speaker_groups) == 1 or has_too_few_segments:
        raise InputError(
            f"the cohort for norm.method={config.method} needs three speakers or more. "
            "Add speakers, or use --set norm.method=none."
        )

    # The jobs may be sent to cluster workers, so they must not refer to `data`.
    enrollment_job = partial(_enroll_cohort_speaker, system, data.augmentation)
    segment_job = partial(_extract_cohort_probe, system, data.augmentation, config.segment_seconds)
    speaker_indices = {group[0].speaker: index * config.copies for index, group in enumerate(speaker_groups)}
    probe_speaker_indices = np.array([speaker_indices.get(item.speaker, -1) for item in segments], np.int32)
    segment_groups = [[segment] for segment in segments]
    return Cohort(
        voiceprints=_run_job(enrollment_job, speaker_groups, config.copies, data, "Cohort speakers"),
        genders=[genders.get(group[0].id, "?") for group in speaker_groups for _ in range(config.copies)],
        probes=_run_job(segment_job, segment_groups, config.copies, data, "Cohort segments"),
        probe_speaker_indices=probe_speaker_indices.repeat(config.copies),
        handsets=np.array(handset_indices, np.int32).repeat(config.copies),
        detector=detector,
    )


def select_cohort_speakers(
    utterances: Sequence[Utterance],
    durations: Mapping[str, Seconds],
    genders: Mapping[str, str],
    speaker_count: int,
    seconds_per_speaker: Seconds,
) -> list[list[Utterance]]:
    """Return about `seconds_per_speaker` of utterances for each of `speaker_count` speakers.

    The speakers are balanced by gender and evenly spaced over the data. Those with little speech or no
    gender label are used only to reach `speaker_count`. `durations` and `genders` are keyed by utterance ID.
    """
    groups: dict[str, list[Utterance]] = {}
    total_seconds: dict[str, Seconds] = {}
    for utterance in utterances:
        seconds_so_far = total_seconds.get(utterance.speaker, 0)
        if utterance.id in durations and seconds_so_far < seconds_per_speaker:
            groups.setdefault(utterance.speaker, []).append(utterance)
            total_seconds[utterance.speaker] = seconds_so_far + durations[utterance.id]
    min_seconds = MIN_SPEECH_FRACTION * seconds_per_speaker
    preferred_speakers = [speaker for speaker in groups if total_seconds[speaker] >= min_seconds]

    def sample_evenly(gender: str | None, count: int) -> list[str]:
        candidates = [
            speaker for speaker in preferred_speakers if genders.get(groups[speaker][0].id) == gender
        ]
        indices = np.linspace(0, len(candidates), min(count, len(candidates)), endpoint=False, dtype=int)
        return [candidates[index] for index in indices]

    count_per_gender = math.ceil(speaker_count / 2)
    pairs = zip_longest(sample_evenly("f", count_per_gender), sample_evenly("m", count_per_gender))
    ranking = [speaker for speaker in chain.from_iterable(pairs) if speaker]
    ranking += sample_evenly(None, max(speaker_count - len(ranking), 0))
    ranking += sorted(groups, key=lambda speaker: -total_seconds[speaker])
    unique_speakers = list(dict.fromkeys(ranking))
    return [groups[speaker] for speaker in unique_speakers[:speaker_count]]


def _select_stratified(
    utterances: Sequence[Utterance],
    speaker_count: int,
    seconds_per_speaker: Seconds,
    *,
    strata: Mapping[str, str],
    durations: Mapping[str, Seconds],
    genders: Mapping[str, str],
) -> list[list[Utterance]]:
    """Apply `select_cohort_speakers` to each value of `strata`, and merge the results round-robin."""
    utterances_by_stratum: dict[str | None, list[Utterance]] = {}
    for utterance in utterances:
        utterances_by_stratum.setdefault(strata.get(utterance.id), []).append(utterance)
    if not utterances_by_stratum:
        return []

    equal_quota = math.ceil(speaker_count / len(utterances_by_stratum))
    groups_by_speaker: dict[str, list[Utterance]] = {}
    for quota in (equal_quota, speaker_count):  # the second pass compensates for strata with few speakers
        selections = [
            select_cohort_speakers(stratum, durations, genders, quota, seconds_per_speaker)
            for stratum in utterances_by_stratum.values()
        ]
        for group in chain.from_iterable(zip_longest(*selections)):
            if group:
                groups_by_speaker.setdefault(group[0].speaker, group)
    return list(groups_by_speaker.values())[:speaker_count]


def _run_job(
    job: Callable[[LoadedUtterances, int], StateDict],
    groups: list[list[Utterance]],
    copy_count: int,
    data: TrainingData,
    stage: str,
) -> list[StateDict]:
    if not groups:
        return []
    copies_job = partial(_run_copies, job, copy_count)
    return list(
        chain.from_iterable(map_utterance_groups(copies_job, groups, data.workers, data.progress, stage))
    )


def _run_copies(
    job: Callable[[LoadedUtterances, int], StateDict], copy_count: int, utterances: LoadedUtterances
) -> list[StateDict]:
    return [job(utterances, copy_index) for copy_index in range(copy_count)]


def _enroll_cohort_speaker(
    system: AnySystem, augmentation: AugmentationConfig, utterances: LoadedUtterances, copy_index: int
) -> StateDict:
    probes = []
    for utterance, audio in utterances:
        # Seeded by the speaker, so that all utterances share one channel, as in a real enrollment.
        augmented_audio = augment_audio(audio, augmentation, utterance.speaker, copy_index)
        probes.append(system.extract_probe(Analysis(augmented_audio), utterance.text))
    state: StateDict = system.enroll_speaker(probes).to_state_dict()
    return state


def _extract_cohort_probe(
    system: AnySystem,
    augmentation: AugmentationConfig,
    segment_seconds: Seconds,
    utterances: LoadedUtterances,
    copy_index: int,
) -> StateDict:
    [(utterance, audio)] = utterances
    audio = augment_audio(audio, augmentation, utterance.id, copy_index)
    text = utterance.text
    if audio.duration > MAX_SEGMENT_RATIO * segment_seconds:
        audio = audio.slice_seconds(0, segment_seconds)
        text = None  # the transcript does not match the truncated audio
    return dict(system.extract_probe(Analysis(audio), text).to_state_dict())
