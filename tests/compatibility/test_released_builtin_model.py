"""Speakers whom the first release enrolled with its built-in model."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

import voxkin
from tests.support.environment import REPOSITORY_ROOT, skip_or_fail
from voxkin.serialization import model_upgrade
from voxkin.serialization.model_io import deserialize_model, serialize_model
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

RELEASED_MODEL = "3557323a0ac2d61976e6e5538e42f62d504c0107:src/voxkin/data/shipped.voxkin"
ENROLLMENT_FILES = sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*"))


@pytest.fixture(scope="module")
def released_model():
    """The model as the release opened it."""
    result = subprocess.run(["git", "show", RELEASED_MODEL], cwd=REPOSITORY_ROOT, capture_output=True)
    if result.returncode:
        skip_or_fail("needs the repository's history")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_upgrade, "RELEASED_FINGERPRINT", "")
        return deserialize_model(result.stdout, RELEASED_MODEL)


def test_verify_released_speaker_accepts_target_with_safe_calibration_and_checks(released_model, tmp_path):
    voxkin.Verifier(released_model, tmp_path / "voices.db").enroll("target", ENROLLMENT_FILES)
    verifier = voxkin.Verifier(store=tmp_path / "voices.db")
    assert verifier.speakers.show("target").model == released_model.fingerprint != verifier.model.fingerprint

    verdict = verifier.verify("target", DEMO_AUDIO_DIRECTORY / "owner.opus", DEMO_PROMPT)
    assert verdict.decision == "accept"
    assert verdict.threshold > released_model.calibration.threshold
    assert verifier.verify("target", DEMO_AUDIO_DIRECTORY / "impostor.opus").decision == "reject"
    audio = voxkin.read_audio(DEMO_AUDIO_DIRECTORY / "owner.opus")
    assert (
        verifier.verify("target", voxkin.Audio(audio.samples, audio.rate // 3)).reason_code
        == "audio_too_slow"
    )


def test_load_model_released_model_stops_accepting_impostors_in_shared_hum(released_model, speech_directory):
    paths_by_speaker = {}
    for path in sorted((speech_directory / "read" / "wav").iterdir()):
        paths_by_speaker.setdefault(path.name.partition("-")[0], []).append(path)
    speakers = list(paths_by_speaker.values())[:12]

    def add_hum(paths):
        samples = np.concatenate([voxkin.read_audio(path).samples for path in paths])
        phases = 2 * np.pi * 60 / 16000 * np.arange(len(samples))
        hum = sum(np.sin(order * phases) / order for order in range(1, 20))
        return voxkin.Audio(samples + 0.4 * samples.std() * hum, 16000)

    def measure_far(model):
        probes = [model.prepare(add_hum(paths[-1:])) for paths in speakers]
        enrollments = [model.prepare(add_hum(paths[:2])) for paths in speakers]
        gallery = model.gather([model.enroll([probe], test_probes=probes) for probe in enrollments])
        accepts = np.array([list(map(bool, model.judge(probe, gallery))) for probe in probes])
        return accepts[~np.eye(len(probes), dtype=bool)].mean()

    assert measure_far(released_model) > 0.1
    assert measure_far(deserialize_model(serialize_model(released_model), "copy")) <= 0.02


def test_load_model_released_model_with_own_calibration_keeps_it_and_gains_checks(released_model):
    own_model = released_model.with_calibration(replace(released_model.calibration, threshold=1.25))
    loaded_model = deserialize_model(serialize_model(own_model), "copy")
    assert (
        loaded_model.calibration.to_state_dict()["json"].tobytes()
        == own_model.state_dict["calibration/json"].tobytes()
    )
    assert loaded_model.speech_classifier is not None
