"""The bulk path of `evaluate`, against the verdicts of `Model.judge`."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile

import voxkin
from voxkin.checks import registry
from voxkin.checks.base import PASSED, CheckResult
from voxkin.corpus.protocol import read_protocol
from voxkin.frontend.reader import read_audio
from voxkin.progress import ignore_progress
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY
from voxkin.workflows.error_analysis import tabulate_verdicts
from voxkin.workflows.trials import run_trials

SILENCE = voxkin.Audio(np.zeros(16000), 16000)


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def recordings():
    return {
        name: read_audio(DEMO_AUDIO_DIRECTORY / f"{name}.opus") for name in ("enrol-1", "owner", "impostor")
    }


def test_tabulate_verdicts_any_check_result_equals_judge(model, recordings, monkeypatch):
    def check_snr_marker(trial):
        return CheckResult("fail", "marked", "") if trial.voiceprint.snr_db == 33 else PASSED

    monkeypatch.setattr(registry, "CHECKS", (*registry.CHECKS, check_snr_marker))
    enrollment = model.prepare(recordings["enrol-1"])
    voiceprint = model.enroll([enrollment])
    voiceprints = [
        model.enroll([model.prepare(SILENCE)]),
        voiceprint,
        replace(voiceprint, snr_db=33),
        voiceprint.with_audio_fingerprint(None, [enrollment]),
    ]
    gallery = model.gather(voiceprints)
    rows = np.array([0, 3, 1, 2])
    impostor = model.prepare(recordings["impostor"])
    probes = [enrollment, enrollment.with_transcript("9 9 9 9 9 9"), impostor, model.prepare(SILENCE)]

    reason_codes = set()
    for probe in probes:
        table = tabulate_verdicts(model, None, probe, gallery, rows)
        verdicts = [model.judge(probe, gallery, [row])[0] for row in rows]
        assert table["decision"].tolist() == [verdict.decision for verdict in verdicts]
        assert table["reason_code"].tolist() == [verdict.reason_code for verdict in verdicts]
        assert table["score"] == pytest.approx([verdict.llr for verdict in verdicts])
        assert np.isnan(table["prompt_score"]).all() == (probe.text is None)
        reason_codes.update(table["reason_code"])
    assert reason_codes >= {"match", "marked", "reused_enrollment", "empty_voiceprint", "no_speech"}
    assert "prompt_mismatch" in reason_codes


@pytest.mark.parametrize("sample_rate", [16000, 8000])
def test_run_trials_enrolls_telephone_subsystems_only_for_narrowband_tests(
    model, recordings, tmp_path, sample_rate
):
    for name, source in {"enroll/a/0": "enrol-1", "test/0": "impostor", "test/1": "owner"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        audio = recordings[source].resample(sample_rate if source == "owner" else 16000)
        soundfile.write(tmp_path / f"{name}.wav", audio.samples, audio.rate)
    (tmp_path / "trials").write_text("a 0.wav nontarget\na 1.wav target\n")
    enrolled_names = set()

    def measure_trials(probe, gallery, rows):
        enrolled_names.update(gallery.voiceprints[0].subsystems)
        return model.compute_trial_measurements(probe, gallery, rows)

    results = run_trials(read_protocol(tmp_path), model, measure_trials, voxkin.Workers(1), ignore_progress)

    gallery = model.gather([model.enroll([model.prepare(tmp_path / "enroll/a/0.wav")])])
    for index, actual in enumerate(results.trials):
        [expected] = model.compute_trial_measurements(model.prepare(tmp_path / f"test/{index}.wav"), gallery)
        np.testing.assert_array_equal(actual, expected)
    assert ("narrow-hmm" in enrolled_names) == (sample_rate == 8000)
