"""Enrolling a protocol's models, and scoring each of its tests against them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import check_utterances, map_audio, map_utterance_groups
from voxkin.corpus.no_speech import warn_no_speech
from voxkin.corpus.protocol import Protocol
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.quality import Quality
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery, Probe, Voiceprint
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback

AudioTransform: TypeAlias = Callable[[Utterance, Audio], Audio]

# Enrolling a recording for telephone tests takes about ten times as long as measuring a test's bandwidth.
MAX_MEASURED_TESTS_PER_ENROLLMENT = 4


@dataclass(frozen=True)
class TrialResults:
    trials: NDArray[Any]  # one row for each trial, in file order
    target_wrong_trials: NDArray[Any]  # the target speaker with a wrong prompt; empty unless text is used
    models_without_speech: list[str]
    tests_without_speech: list[str]


def enroll_speakers(
    model: Model,
    utterances: Mapping[str, Sequence[Utterance]],
    workers: Workers,
    progress: ProgressCallback,
    *,
    transform: AudioTransform | None = None,
    test_qualities: Collection[Quality] = (),
) -> dict[str, Voiceprint]:
    """Return a voiceprint for each key of `utterances`. Any `transform` is applied to their audio.

    With `test_qualities`, the voiceprints are valid only for tests that have the bandwidth of one of them.
    """

    def enroll_speaker(recordings: list[tuple[Utterance, Audio]]) -> Voiceprint:
        probes = []
        for utterance, audio in recordings:
            if transform:
                audio = transform(utterance, audio)
            probes.append(model.prepare(audio, utterance.text))
        test_probes = [replace(probes[0], quality=quality) for quality in test_qualities]
        return model.enroll(probes, test_probes=test_probes)

    voiceprints = map_utterance_groups(
        enroll_speaker, list(utterances.values()), workers, progress, "Enrolling"
    )
    return dict(zip(utterances, voiceprints, strict=True))


def run_trials(
    protocol: Protocol,
    model: Model,
    score_probe: Callable[[Probe, Gallery, NDArray[np.intp]], ArrayLike],
    workers: Workers,
    progress: ProgressCallback,
    *,
    ignore_text: bool = False,
    transform_enrollment: AudioTransform | None = None,
    transform_test: AudioTransform | None = None,
    voiceprints: Mapping[str, Voiceprint] | None = None,
) -> TrialResults:
    """Run `score_probe(probe, gallery, rows)`, which returns an array with one row for each, on every trial.

    Each test's probe is extracted once for all of its trials, and is released when they are scored.
    `voiceprints`, by model id, skips enrollment. The two transforms simulate channels.
    """
    trials = protocol.trials
    wrong_trials = protocol.target_wrong_trials if model.is_text_dependent and not ignore_text else []
    model_ids = list(dict.fromkeys([*trials.models, *(trial.model for trial in wrong_trials)]))
    trial_indices = trials.group_by_test()
    wrong_trial_indices: dict[str, list[int]] = {}
    for index, trial in enumerate(wrong_trials):
        wrong_trial_indices.setdefault(trial.test, []).append(index)

    enrollments = _select_enrollments(protocol, model_ids, ignore_text)
    tests = [
        _apply_text_option(test, ignore_text)
        for test in protocol.test.utterances
        if test.id in trial_indices or test.id in wrong_trial_indices
    ]
    enrollment_utterances = [utterance for utterances in enrollments.values() for utterance in utterances]
    is_simulated = transform_test is not None  # then the recordings have been checked and reported already
    if not is_simulated:
        check_utterances(
            [*enrollment_utterances, *tests], model.recipe.required_bandwidth_hz, workers, progress
        )

    has_few_tests = len(tests) <= MAX_MEASURED_TESTS_PER_ENROLLMENT * len(enrollment_utterances)
    if not voiceprints:
        test_qualities: Collection[Quality] = ()
        if has_few_tests and {"wide", "narrow"} <= set(model.bandwidths.values()):
            test_qualities = _measure_wideband_qualities(tests, transform_test, workers, progress)
        voiceprints = enroll_speakers(
            model,
            enrollments,
            workers,
            progress,
            transform=transform_enrollment,
            test_qualities=test_qualities,
        )
    gallery = model.gather([voiceprints[model_id] for model_id in model_ids], model_ids)
    if has_few_tests and workers.local_executor is workers:  # then nearly every enrolled subsystem is scored
        _build_subsystem_galleries(model, gallery, workers)
    model_rows = {model_id: row for row, model_id in enumerate(model_ids)}
    claimed_rows = {test_id: trials.model_index[indices] for test_id, indices in trial_indices.items()}
    handsets = protocol.test.read_labels("handset", use_speaker_labels=False)

    def score_test(test: Utterance, audio: Audio) -> tuple[bool, list[NDArray[Any]]]:
        if transform_test:
            audio = transform_test(test, audio)
        probe = model.prepare(audio, test.text, handsets.get(test.id))
        blocks = []
        if test.id in claimed_rows:
            blocks.append(np.asarray(score_probe(probe, gallery, claimed_rows[test.id].astype(np.intp))))
        for index in wrong_trial_indices.get(test.id, ()):
            trial = wrong_trials[index]
            rows = np.array([model_rows[trial.model]], np.intp)
            blocks.append(np.asarray(score_probe(probe.with_transcript(trial.prompt), gallery, rows)))
        return bool(probe.quality.speech_seconds), blocks

    results: NDArray[Any] = np.zeros(0)  # the trials, then the target-wrong trials
    tests_without_speech = []
    for test, (has_speech, blocks) in map_audio(score_test, tests, workers, progress, "Scoring"):
        if not has_speech:
            tests_without_speech.append(test.id)
        if not len(results):
            results = np.zeros((len(trials) + len(wrong_trials), *blocks[0].shape[1:]), blocks[0].dtype)
        if test.id in trial_indices:
            results[trial_indices[test.id]] = blocks.pop(0)
        for index, block in zip(wrong_trial_indices.get(test.id, ()), blocks, strict=True):
            results[[len(trials) + index]] = block

    models_without_speech = [model_id for model_id in model_ids if not voiceprints[model_id].speech_seconds]
    if not is_simulated:
        warn_no_speech(models_without_speech, "Models that score zero")
        warn_no_speech(tests_without_speech, "Tests that score zero")
    return TrialResults(
        results[: len(trials)], results[len(trials) :], models_without_speech, tests_without_speech
    )


def _build_subsystem_galleries(model: Model, gallery: Gallery, workers: Workers) -> None:
    """Share the work among the threads. On first use, each thread would build its own copy of all of them."""
    names = [name for name in model.subsystems if name in model.fused_names]
    names = [name for name in names if (gallery.subsystem_rows[name] >= 0).any()]
    list(workers.map(lambda name: gallery.get_subsystem_gallery(name, model.subsystems[name]), names))


def _measure_wideband_qualities(
    tests: Sequence[Utterance], transform: AudioTransform | None, workers: Workers, progress: ProgressCallback
) -> list[Quality]:
    """Return the quality of one test of each bandwidth, or nothing as soon as a test is narrowband."""

    def measure_quality(test: Utterance, audio: Audio) -> Quality:
        return Analysis(transform(test, audio) if transform else audio).quality

    qualities = {}
    for _, quality in map_audio(measure_quality, tests, workers, progress, "Checking bandwidths"):
        if not quality.speech_seconds:
            continue
        if not quality.is_wideband:
            return []
        qualities[quality.is_full_band] = quality
    return list(qualities.values())


def _select_enrollments(
    protocol: Protocol, model_ids: Sequence[str], ignore_text: bool
) -> dict[str, list[Utterance]]:
    enrollments: dict[str, list[Utterance]] = {model_id: [] for model_id in model_ids}
    for utterance in protocol.enroll.utterances:
        if utterance.speaker in enrollments:
            enrollments[utterance.speaker].append(_apply_text_option(utterance, ignore_text))
    return enrollments


def _apply_text_option(utterance: Utterance, ignore_text: bool) -> Utterance:
    return replace(utterance, text=None) if ignore_text else utterance
