"""`calibrate`, and the calibration that `train` fits."""

import json
import shutil
from operator import itemgetter

import numpy as np
import pytest

import voxkin

pytestmark = pytest.mark.usefixtures("small_simulations")


def test_calibrate_target_far_matches_evaluate_and_keeps_fingerprint(run_cli, corpus, model_path, tmp_path):
    protocol = corpus / "protocol"
    output_path = tmp_path / "calibrated"
    exit_code, stdout, stderr = run_cli(
        "calibrate", protocol, "--model", model_path, "--out", output_path, "--false-accepts", 0.05, "--json"
    )
    summary = json.loads(stdout)
    assert exit_code == 0
    assert "extrapolated" in stderr
    assert voxkin.load_model(output_path).fingerprint == voxkin.load_model(model_path).fingerprint

    _, stdout, stderr = run_cli("evaluate", protocol, "--model", output_path, "--out", tmp_path, "--json")
    metrics = json.loads(stdout)
    assert metrics["false_accepts"] == pytest.approx(summary["false_accepts"])
    assert metrics["cllr"] == pytest.approx(summary["cllr"])
    assert metrics["undecided"] == 0
    assert len(metrics["known_speakers"]) == 8
    assert "trained or calibrated on these speakers" in stderr


def test_calibrate_prior_and_per_speaker_matches_evaluate(run_cli, corpus, model_path, tmp_path):
    protocol = corpus / "protocol"
    output_path = tmp_path / "calibrated"
    shutil.copy(model_path, output_path)  # an existing model is replaced
    options = ["--model", model_path, "--out", output_path, "--prior", 0.2, "--per-speaker", "--json"]
    _, stdout, _ = run_cli("calibrate", protocol, *options)
    summary = json.loads(stdout)
    metrics = voxkin.evaluate(protocol, output_path, tmp_path)
    assert summary["threshold"] == pytest.approx(np.log(4))
    assert metrics.false_rejects == pytest.approx(summary["false_rejects"])
    assert voxkin.load_model(output_path, ["top_terms=0"]).calibration is None


def test_train_without_protocol_holds_out_speakers_and_warns_of_single_sessions(run_cli, corpus, tmp_path):
    command = ["train", corpus / "background", "--set", "terms=8", "--out", tmp_path / "model", "--json"]
    _, stdout, stderr = run_cli(*command)
    summary = json.loads(stdout)
    assert summary["speakers"] == 12
    assert summary["calibration"]["target_trials"] == 16
    assert "one session each" in stderr

    _, stdout, _ = run_cli(*command, "--no-calibration")
    assert json.loads(stdout)["calibration"] is None
    _, stdout, _ = run_cli(*command, "--calibrate-on", corpus / "protocol")
    assert json.loads(stdout)["speakers"] == 20


@pytest.mark.parametrize(
    ("target_count", "message", "has_checkpoints"),
    [(0, "needs 10 target and 50", False), (40, "no higher", True)],
)
def test_train_invalid_calibration_protocol_keeps_model_and_checkpoints(
    run_cli, corpus, model_path, tmp_path, monkeypatch, target_count, message, has_checkpoints
):
    monkeypatch.setenv("VOXKIN_CACHE", str(tmp_path))
    protocol = shutil.copytree(corpus / "protocol", tmp_path / "protocol")
    trials = [line.split() for line in (protocol / "trials").read_text().splitlines()]
    trials.sort(key=itemgetter(2))  # the true targets come last
    labels = ["target"] * target_count + ["nontarget"] * (len(trials) - target_count)
    lines = [
        f"{model_id} {test_id} {label}\n"
        for (model_id, test_id, _), label in zip(trials, labels, strict=True)
    ]
    (protocol / "trials").write_text("".join(lines))
    output_path = tmp_path / "model"
    shutil.copy(model_path, output_path)

    exit_code, _, stderr = run_cli(
        "train", corpus / "background", "--set", "terms=8", "--calibrate-on", protocol, "--out", output_path
    )
    assert exit_code == 2
    assert message in stderr
    assert output_path.read_bytes() == model_path.read_bytes()
    assert any(tmp_path.glob("training-checkpoints/*")) == has_checkpoints


def test_calibrate_wideband_model_decides_telephone_trials_only_after_calibration(
    run_cli, speech_directory, tmp_path
):
    wideband_protocol = speech_directory / "words"
    telephone_protocol = speech_directory / "digits"
    model_path = tmp_path / "wideband"
    recipe = voxkin.load_recipe("gmm-ubm", ["terms=32"])
    voxkin.train(speech_directory / "spelled" / "enroll", recipe, model_path, calibrate_on=wideband_protocol)
    _, stdout, stderr = run_cli(
        "evaluate", telephone_protocol, "--model", model_path, "--out", tmp_path, "--json"
    )
    assert json.loads(stdout)["undecided"] == 1
    assert "720 of 720 trials are of a band or mode that the model is not calibrated for" in stderr

    recalibrated_path = tmp_path / "recalibrated"
    voxkin.calibrate([wideband_protocol, telephone_protocol], model_path, recalibrated_path)
    metrics = voxkin.evaluate(telephone_protocol, recalibrated_path, tmp_path)
    assert metrics.undecided == 0
    assert metrics.false_accepts < 0.02
    assert metrics.false_rejects < 0.5
