"""The enrollment flag `goat`, with the built-in model."""

from dataclasses import replace

import numpy as np
import pytest

import voxkin
from voxkin.corpus.data_dir import read_dataset
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY
from voxkin.workflows.false_reject_risk import has_high_false_reject_risk

SAMPLE_RATE = 16000


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


def read_demo_audio(name):
    return voxkin.read_audio(DEMO_AUDIO_DIRECTORY / f"{name}.opus").resample(SAMPLE_RATE)


def split_into_probes(model, samples, utterance_seconds):
    utterance_count = max(1, round(len(samples) / SAMPLE_RATE / utterance_seconds))
    chunks = np.array_split(samples, utterance_count)
    return [model.prepare(voxkin.Audio(chunk, SAMPLE_RATE)) for chunk in chunks]


@pytest.fixture(scope="module")
def enrollment_probes(model):
    return [model.prepare(read_demo_audio(f"enrol-{number}")) for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def voiceprint(model, enrollment_probes):
    return model.enroll(enrollment_probes)


@pytest.mark.parametrize("utterance_seconds", [0.8, 10])
@pytest.mark.parametrize(("name", "expected"), [("owner", False), ("impostor", True)])
def test_false_reject_risk_any_utterance_length_gives_same_result(
    model, voiceprint, name, expected, utterance_seconds
):
    probes = split_into_probes(model, read_demo_audio(name).samples, utterance_seconds)
    assert has_high_false_reject_risk(model, probes, voiceprint) is expected


@pytest.mark.parametrize("threshold", [0, 1000])
@pytest.mark.parametrize(("name", "expected"), [("owner", False), ("impostor", True)])
def test_false_reject_risk_any_threshold_gives_same_result(model, voiceprint, name, expected, threshold):
    recalibrated = model.with_calibration(replace(model.calibration, threshold=threshold))
    probes = [model.prepare(read_demo_audio(name))]
    assert has_high_false_reject_risk(recalibrated, probes, voiceprint) is expected


def test_false_reject_risk_one_outlier_within_one_call_is_false(model, enrollment_probes):
    outlier = model.prepare(read_demo_audio("impostor"))
    assert not has_high_false_reject_risk(model, [*enrollment_probes, outlier], None)
    assert not has_high_false_reject_risk(model, [outlier, *enrollment_probes], None)


def test_false_reject_risk_mismatch_at_both_ends_of_one_call_is_true(
    model, enrollment_probes, speech_directory
):
    utterance = read_dataset(speech_directory / "read" / "enroll").utterances[0]
    first = model.prepare(utterance.recording.read().slice_seconds(0, 4))
    last = model.prepare(read_demo_audio("impostor"))
    assert has_high_false_reject_risk(model, [first, *enrollment_probes, last], None)


def test_false_reject_risk_mixed_sample_rates_are_concatenated(model, voiceprint):
    audio = read_demo_audio("owner")
    midpoint = audio.duration / 2
    halves = [audio.slice_seconds(0, midpoint).resample(48000), audio.slice_seconds(midpoint, None)]
    assert not has_high_false_reject_risk(model, [model.prepare(half) for half in halves], voiceprint)


def test_false_reject_risk_too_little_speech_is_false(model, enrollment_probes, voiceprint):
    impostor = read_demo_audio("impostor")
    assert not has_high_false_reject_risk(model, [], voiceprint)
    assert not has_high_false_reject_risk(model, [model.prepare(impostor.slice_seconds(0, 1.5))], voiceprint)
    short_reference = model.prepare(enrollment_probes[0].audio.slice_seconds(0, 4))
    assert not has_high_false_reject_risk(model, [short_reference, model.prepare(impostor)], None)


def test_false_reject_risk_real_speech_in_random_short_utterances_is_false(model, speech_directory):
    generator = np.random.default_rng(0)
    utterances = read_dataset(speech_directory / "read" / "enroll").utterances
    for session in generator.choice(
        sorted({utterance.speaker for utterance in utterances}), 3, replace=False
    ):
        recordings = [utterance.recording.read() for utterance in utterances if utterance.speaker == session]
        samples = np.concatenate([audio.samples for audio in recordings])[: 18 * SAMPLE_RATE]
        probes = split_into_probes(model, samples, generator.uniform(0.7, 2.5))
        assert not has_high_false_reject_risk(model, probes, None), session
