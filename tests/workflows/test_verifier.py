"""Enrollment, verification, identification and comparison with `Verifier`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from synthetic_voices import SAMPLE_RATE

import voxkin
from tests.support import killed_enrollments
from tests.support.killed_enrollments import build_indexed_audio
from tests.support.verification import (
    build_calibrated_models,
    execute_sql,
    synthesize_audio,
    synthesize_recordings,
)
from voxkin import Audio, InputError, Verifier
from voxkin.errors import TooLongError
from voxkin.inference.decision_threshold import compute_threshold
from voxkin.serialization.voiceprint_io import unpack_voiceprint


@pytest.fixture(scope="module")
def models(build_once, corpus):
    return build_calibrated_models(build_once, corpus)


def test_enroll_accumulates_and_verify_gives_three_decisions(models, store_location):
    verifier = Verifier(models.new, store_location)
    # The two names differ only in Unicode normalization.
    first = verifier.enroll("Rene\u0301e'; --", synthesize_audio(100, 0), consent="form 7")
    second = verifier.enroll("Ren\u00e9e'; --", [synthesize_audio(100, index) for index in (0, 1, 1, 2)])
    assert (second.added, second.ignored) == (2, 2)
    assert second.more_seconds < first.more_seconds
    assert [(speaker.name, speaker.consent) for speaker in verifier.speakers.all()] == [
        (second.name, "form 7")
    ]

    target = synthesize_audio(100, 9)
    impostor = synthesize_audio(101, 9)
    noise = Audio(np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE), SAMPLE_RATE)
    reopened = Verifier(models.new, store_location)
    decisions = [reopened.verify(second.name, audio).decision for audio in (target, impostor, noise)]
    assert decisions == ["accept", "reject", "undecided"]
    with pytest.raises(InputError, match="can't check a prompt"):
        verifier.verify(second.name, target, prompt="1 2 3 4")


def test_enroll_with_invalid_recording_stores_nothing(models, tmp_path, monkeypatch):
    # Synthetic impostors score near zero.
    monkeypatch.setattr("voxkin.workflows.enrollment_validation.SPEAKER_MISMATCH_LLR", -1)
    verifier = Verifier(models.new, tmp_path / "voices.db")
    enrolled_seconds = verifier.enroll("a", synthesize_recordings(100, 2)).speech_seconds
    for invalid_audio, expected_message in [
        (synthesize_audio(101, 0), "recording 2: speaker mismatch"),
        (Audio(np.zeros(SAMPLE_RATE), SAMPLE_RATE), "no speech"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            verifier.enroll("a", [synthesize_audio(100, 2), invalid_audio])
    assert verifier.speakers.show("a").speech_seconds == enrolled_seconds
    assert verifier.enroll("a", synthesize_audio(101, 0), force=True).added == 1


def test_voiceprint_after_model_change_verifies_until_enroll_replaces_it(models, store_location):
    old_verifier = Verifier(models.old, store_location)
    new_verifier = Verifier(models.new, store_location)
    recordings = synthesize_recordings(100, 2)
    test_audio = synthesize_audio(100, 9)
    old_verifier.enroll("a", recordings)
    assert new_verifier.verify("a", test_audio) == old_verifier.verify("a", test_audio)
    assert new_verifier.enroll("a", recordings).restarted
    assert new_verifier.speakers.show("a").model == new_verifier.model.fingerprint
    assert new_verifier.speakers.store.read_model(old_verifier.model.fingerprint) == b""


def test_identify_accepts_enrolled_speaker_and_rejects_deleted_speaker(models, tmp_path):
    store_path = tmp_path / "voices.db"
    verifier = Verifier(models.new, store_path)
    for speaker_id in (100, 101, 106):
        verifier.enroll(str(speaker_id), synthesize_recordings(speaker_id, 3))
    test_audio = synthesize_audio(106, 9)
    accepted = verifier.identify(test_audio)
    assert (accepted.name, accepted.reason_code, bool(accepted)) == ("106", "match", True)
    undecided = verifier.identify(Audio(np.zeros(SAMPLE_RATE), SAMPLE_RATE))
    assert (undecided.decision, undecided.reason_code, bool(undecided)) == ("undecided", "no_speech", False)

    verifier.speakers.delete("106")
    result = Verifier(models.new, store_path, false_accepts=0.001).identify(test_audio)
    assert (result.decision, result.name) == ("reject", None)
    assert len(result.ranked) == 2
    assert not result
    assert result.reason_code == ("voice_mismatch" if result.ranked[0].llr < 0 else "insufficient_evidence")


def test_identify_in_empty_store_is_false_with_reason_code(models, tmp_path):
    result = Verifier(models.new, tmp_path / "voices.db").identify(synthesize_audio(106, 9))
    assert (result.decision, result.reason_code, bool(result)) == ("reject", "no_speakers_enrolled", False)


def test_compute_threshold_divides_far_by_speaker_count(models):
    model = voxkin.load_model(models.new)
    assert compute_threshold(model, 0.01, 100) == pytest.approx(compute_threshold(model, 0.0001))


def test_compare_is_symmetric_and_scores_same_speaker_higher(models, tmp_path):
    verifier = Verifier(models.new, tmp_path / "voices.db")
    first, second = synthesize_recordings(106, 2)
    verdict = verifier.compare(first, second)
    assert verdict == verifier.compare(second, first)
    assert verdict.llr > verifier.compare(first, synthesize_audio(101, 1)).llr


def test_enroll_from_concurrent_threads_keeps_every_recording(models, store_location):
    recordings = synthesize_recordings(100, 8)

    def enroll_recording(audio):
        return Verifier(models.new, store_location).enroll("a", audio, force=True).added

    with ThreadPoolExecutor(8) as executor:
        assert sum(executor.map(enroll_recording, recordings)) == 8
    assert Verifier(models.new, store_location).enroll("a", recordings).added == 0


def test_enroll_in_killed_processes_keeps_every_acknowledged_recording(models, store_location):
    """Eight processes enroll concurrently and each is killed at a random time, 104 times in total."""
    command = [sys.executable, killed_enrollments.__file__, models.new, store_location]
    acknowledgments = subprocess.check_output(command, text=True).split()
    assert len(acknowledgments) >= 100

    verifier = Verifier(models.new, store_location)
    seconds_per_recording = verifier.model.prepare(build_indexed_audio(0)).quality.speech_seconds
    for name in killed_enrollments.SPEAKER_NAMES:
        indices = [int(line.removeprefix(name)) for line in acknowledgments if line.startswith(name)]
        recordings = [build_indexed_audio(index) for index in indices]
        assert verifier.enroll(name, recordings, force=True).added == 0
        _, content = verifier.speakers.store.read_voiceprint(name)
        voiceprint, digests = unpack_voiceprint(content, verifier.model, name)
        assert voiceprint.speech_seconds == pytest.approx(seconds_per_recording * len(digests))


def test_missing_voiceprint_fails_only_its_speaker(models, tmp_path, caplog):
    store_path = tmp_path / "voices.db"
    verifier = Verifier(models.new, store_path)
    verifier.enroll("a", synthesize_recordings(106, 3))
    verifier.enroll("b", synthesize_recordings(101, 3))
    execute_sql(store_path, "DELETE FROM voiceprints WHERE name = 'b'")
    with pytest.raises(InputError, match="'b' is damaged"):
        verifier.enroll("b", synthesize_audio(101, 5))
    assert verifier.identify(synthesize_audio(106, 9)).name == "a"
    assert "'b' is damaged" in caplog.text
    assert verifier.speakers.export(tmp_path / "empty.db", []) == []
    assert verifier.speakers.export(tmp_path / "a.db", "a") == ["a"]


def test_enroll_with_recalibrated_model_updates_stored_model(models, corpus, tmp_path):
    store_path = tmp_path / "voices.db"
    strict_model_path = tmp_path / "strict.voxkin"
    Verifier(models.old, store_path).enroll("a", synthesize_audio(100, 0))
    calibration = voxkin.calibrate(
        corpus / "protocol", models.old, strict_model_path, operating_point=voxkin.Costs(prior=0.01)
    )
    Verifier(strict_model_path, store_path).enroll("b", synthesize_audio(101, 0))
    verdict = Verifier(models.new, store_path).verify("a", synthesize_audio(100, 1))
    assert verdict.threshold == pytest.approx(calibration.threshold)


def test_duration_limit_applies_with_custom_read_options(models, tmp_path):
    long_audio = Audio(np.zeros(3601 * 8000, np.float32), 8000)
    read_options = voxkin.ReadOptions(channel=1)
    with pytest.raises(TooLongError):
        Verifier(models.new, tmp_path / "voices.db", reading=read_options).identify(long_audio)
    with pytest.raises(TooLongError):
        voxkin.compare(long_audio, long_audio, models.new, reading=read_options)
