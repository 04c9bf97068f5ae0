"""`verify(update_voiceprint=True)` with the built-in model, on real speech."""

from dataclasses import replace

import numpy as np
import pytest

import voxkin
from voxkin.serialization.voiceprint_io import pack_voiceprint, unpack_voiceprint
from voxkin.workflows.voiceprint_update import update_stored_voiceprint

SPEAKER = "am02"
IMPOSTOR = "am05"


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture
def list_paths(speech_directory):
    """`kind` is "e" for a speaker's 4 enrollment recordings, or "t" for the 10 tests."""
    return lambda speaker, kind: sorted(
        (speech_directory / "accented" / "wav").glob(f"{speaker}-{kind}*.wav")
    )


@pytest.fixture
def verifier(model, list_paths, tmp_path):
    verifier = voxkin.Verifier(model, tmp_path / "voices.db")
    verifier.enroll("a", list_paths(SPEAKER, "e"), consent="form 7")
    return verifier


def read_voiceprint(verifier):
    _, content = verifier.speakers.store.read_voiceprint("a")
    return unpack_voiceprint(content, verifier.model, "a")[0]


def test_update_true_speaker_adds_bounded_speech_and_keeps_baseline(verifier, list_paths, run_cli, tmp_path):
    *update_paths, last_path, held_out_path = list_paths(SPEAKER, "t")
    enrolled = read_voiceprint(verifier)
    assert not verifier.verify("a", update_paths[0]).voiceprint_updated
    command = ["verify", "a", update_paths[0], "--update-voiceprint", "--store", tmp_path / "voices.db"]
    assert "added to the voiceprint" in run_cli(*command)[1]
    assert verifier.verify("a", update_paths[0], update_voiceprint=True).reason_code == "reused_enrollment"

    added_seconds = 0
    for path in [*update_paths[1:], last_path]:
        verdict = verifier.verify("a", path, update_voiceprint=True)
        added_seconds += verdict.voiceprint_updated * verdict.speech_seconds
        voiceprint = read_voiceprint(verifier)
        assert enrolled.speech_seconds < voiceprint.speech_seconds <= 2 * enrolled.speech_seconds
        np.testing.assert_equal(voiceprint.baseline.to_state_dict(), enrolled.to_state_dict())
    assert added_seconds > enrolled.speech_seconds

    verifier.enroll("a", list_paths(SPEAKER, "e")[0], consent="form 8")  # adds no speech
    assert read_voiceprint(verifier).baseline is not None
    new_seconds = verifier.verify("a", held_out_path).speech_seconds
    enrollment = verifier.enroll("a", held_out_path)
    assert enrollment.speech_seconds == pytest.approx(enrolled.speech_seconds + new_seconds)
    assert read_voiceprint(verifier).baseline is None


def test_update_accepted_impostor_leaves_voiceprint_unchanged(verifier, list_paths, monkeypatch):
    """Even an impostor who is accepted every time adds nothing without a strong accept."""
    get_threshold = verifier._adaptive_threshold.get_threshold
    monkeypatch.setattr(
        verifier._adaptive_threshold,
        "get_threshold",
        lambda model, version, divisor: -100 if divisor == 1 else get_threshold(model, version, divisor),
    )
    _, expected_content = verifier.speakers.store.read_voiceprint("a")
    for path in list_paths(IMPOSTOR, "t")[:5]:
        verdict = verifier.verify("a", path, update_voiceprint=True)
        assert (verdict.decision, verdict.voiceprint_updated) == ("accept", False)
    assert verifier.speakers.store.read_voiceprint("a")[1] == expected_content


def test_update_poisoned_voiceprint_admits_no_further_impostor_speech(verifier, model, list_paths):
    """Start from the worst case, in which impostor speech is already half of the voiceprint."""
    baseline = read_voiceprint(verifier)
    poisoned = model.enroll([model.prepare(path) for path in list_paths(IMPOSTOR, "e")], baseline)
    store = verifier.speakers.store

    def write_voiceprint(voiceprint):
        assert store.write_voiceprint(
            "a",
            store.find_speaker("a"),
            pack_voiceprint(voiceprint, model, []),
            fingerprint=model.fingerprint,
            get_model_bytes=pytest.fail,
            speech_seconds=voiceprint.speech_seconds,
            search_embedding=b"",
            consent=None,
        )

    def count_updates():
        paths = list_paths(IMPOSTOR, "t")[:4]
        return sum(verifier.verify("a", path, update_voiceprint=True).voiceprint_updated for path in paths)

    write_voiceprint(replace(poisoned, baseline=baseline))
    assert count_updates() == 0
    write_voiceprint(poisoned)  # the control: without the baseline, the drift continues
    assert count_updates() > 0


def test_update_after_concurrent_change_writes_nothing(verifier, model, list_paths):
    store = verifier.speakers.store
    stale_speaker = store.find_speaker("a")
    first_path, second_path, *_ = list_paths(SPEAKER, "t")
    verifier.enroll("a", first_path)
    probe = model.prepare(second_path)
    assert not update_stored_voiceprint(store, model, stale_speaker, probe, 0)
    verifier.speakers.delete("a")
    assert not update_stored_voiceprint(store, model, stale_speaker, probe, 0)
    assert verifier.speakers.all() == []
