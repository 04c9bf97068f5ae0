"""Enrollment refuses each sound class other than speech, and reports the cause."""

from types import SimpleNamespace

import pytest

import voxkin
from tests.support.verification import build_calibrated_models, synthesize_recordings
from voxkin.errors import UnusableSpeechError
from voxkin.frontend.quality import SoundClass


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("sound_class", "expected_cause"),
    [
        (SoundClass.NON_SPEECH, "not speech"),
        (SoundClass.TOO_SLOW, "sample rate is set too low"),
        (SoundClass.TOO_FAST, "sample rate is set too high"),
    ],
)
def test_enroll_unusable_sound_class_raises_with_cause_and_stores_nothing(
    build_once, corpus, tmp_path, sound_class, expected_cause, force
):
    model = voxkin.load_model(build_calibrated_models(build_once, corpus).new)
    sound_classes = iter([SoundClass.SPEECH, sound_class])
    model.speech_classifier = SimpleNamespace(classify_recording=lambda _analysis: next(sound_classes))
    verifier = voxkin.Verifier(model, tmp_path / "voices.db")
    with pytest.raises(UnusableSpeechError, match=f"^recording 2: .*{expected_cause}"):
        verifier.enroll("a", synthesize_recordings(100, 2), force=force)
    assert verifier.speakers.all() == []
