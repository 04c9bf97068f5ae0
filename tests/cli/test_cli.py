"""The help, and the commands train, evaluate and features."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import kaldi_native_io
import numpy as np
import pytest
import soundfile
import typer
from numpy.testing import assert_array_equal
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.support.environment import REPOSITORY_ROOT
from voxkin.cli.main import build_app
from voxkin.frontend.features import extract_features

HTK_HEADER = struct.Struct(">iihh")
HTK_USER_KIND = 9


def read_rows(path):
    return [line.split() for line in path.read_text().splitlines()]


@pytest.fixture
def protocol(corpus, tmp_path):
    """A writable copy of the synthetic protocol."""
    return shutil.copytree(corpus / "protocol", tmp_path / "protocol")


def test_quickstart_example_reaches_low_eer(tmp_path):
    subprocess.run([sys.executable, REPOSITORY_ROOT / "examples" / "quickstart.py"], cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "quickstart" / "results" / "metrics.json").read_text())
    assert metrics["eer"] < 0.1


def test_cli_import_loads_no_slow_package():
    slow_packages = {"numpy", "numba", "pydantic", "sqlalchemy", "fastapi"}
    program = (
        "import sys; from voxkin.cli.main import build_app; build_app(); "
        f"print({slow_packages} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_every_command_and_parameter_has_help_text():
    """The CLI reference is generated from these texts."""
    pending_commands = [typer.main.get_command(build_app())]
    while pending_commands:
        command = pending_commands.pop()
        assert command.help, command.name
        for parameter in command.params:
            assert parameter.help, (command.name, parameter.name)
        pending_commands += getattr(command, "commands", {}).values()


@pytest.mark.parametrize(
    ("recipe", "expected_ubm_names"), [("gmm-ubm", ["ubm all"]), ("neiberg2001", ["ubm f", "ubm m"])]
)
def test_train_output_is_independent_of_thread_count(run_cli, corpus, tmp_path, recipe, expected_ubm_names):
    data_directory = shutil.copytree(corpus / "background", tmp_path / "data")
    (data_directory / "spk2gender").write_text(
        "".join(f"s{index} {'mf'[index % 2]}\n" for index in range(10))
    )
    for thread_count in (1, 3):
        options = ["--recipe", recipe, "--set", "terms=16", "--threads", thread_count, "--json"]
        output_path = tmp_path / "new" / str(thread_count)
        exit_code, stdout, _ = run_cli("train", data_directory, "--out", output_path, *options)
        assert exit_code == 0
    assert list(json.loads(stdout)["log_likelihoods"]) == expected_ubm_names
    assert (tmp_path / "new" / "1").read_bytes() == (tmp_path / "new" / "3").read_bytes()


def test_evaluate_scores_trials_in_order_and_matches_library(run_cli, protocol, model_path, tmp_path):
    exit_code, stdout, _ = run_cli("evaluate", protocol, "--model", model_path, "--out", tmp_path, "--json")
    assert exit_code == 0
    assert json.loads(stdout) == json.loads((tmp_path / "metrics.json").read_text())
    score_rows = read_rows(tmp_path / "scores")
    assert [row[:2] for row in score_rows] == [row[:2] for row in read_rows(protocol / "trials")]
    assert {row[3] for row in score_rows} == {"undecided"}

    speaker_id, test_id, score, _ = score_rows[40]
    model = voxkin.load_model(model_path)
    enrollment_paths = sorted((protocol / "enroll" / speaker_id).iterdir())
    voiceprint = model.enroll([model.prepare(path) for path in enrollment_paths])
    [verdict] = model.judge(model.prepare(protocol / "test" / test_id), model.gather([voiceprint]))
    assert verdict.llr == pytest.approx(float(score), abs=1e-6)


def test_evaluate_score_is_independent_of_other_trials_and_labels(run_cli, protocol, model_path, tmp_path):
    run_cli("evaluate", protocol, "--model", model_path, "--out", tmp_path / "all")
    selected_trials = read_rows(protocol / "trials")[::-17]
    csv_lines = [f"{speaker_id},{test_id},TARGET\n" for speaker_id, test_id, _ in selected_trials]
    (protocol / "trials").write_text("model,utterance,label\n" + "".join(csv_lines))
    exit_code, stdout, _ = run_cli("evaluate", protocol, "--model", model_path, "--out", tmp_path / "subset")
    assert exit_code == 0
    assert stdout.startswith("No EER")
    assert read_rows(tmp_path / "subset" / "scores") == read_rows(tmp_path / "all" / "scores")[::-17]


def test_evaluate_silent_test_scores_zero_and_is_reported(run_cli, protocol, model_path, tmp_path):
    soundfile.write(protocol / "test" / "s100" / "3.wav", np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    _, stdout, stderr = run_cli("evaluate", protocol, "--model", model_path, "--out", tmp_path, "--json")
    assert json.loads(stdout)["tests_without_speech"] == ["s100/3.wav"]
    assert "no speech: s100/3.wav" in stderr
    assert {float(row[2]) for row in read_rows(tmp_path / "scores") if row[1] == "s100/3.wav"} == {0}


def test_evaluate_invalid_trials_lists_all_and_writes_nothing(run_cli, protocol, model_path, tmp_path):
    (protocol / "trials").write_text("s100 s100/3.wav target\nnobody s100/3.wav target\ns100 gone maybe\n")
    exit_code, stdout, stderr = run_cli(
        "evaluate", protocol, "--model", model_path, "--out", tmp_path / "out"
    )
    assert (exit_code, stdout) == (2, "")
    for expected_message in ("trials:2: model nobody", "trials:3: utterance gone", "trials:3: 'maybe'"):
        assert expected_message in stderr
    assert not (tmp_path / "out").exists()


def test_invalid_usage_exits_2_with_message(run_cli, corpus, model_path, tmp_path):
    data_directory = corpus / "background"
    missing_path = tmp_path / "missing"
    output_path = tmp_path / "model.voxkin"
    for arguments, expected_message in [
        (["train", missing_path, "--out", output_path], "not a directory"),
        (["train", tmp_path, "--out", output_path], "no utterances"),
        (["train", data_directory, "--out", tmp_path], "a model is one file"),
        (["train", data_directory, "--out", model_path / "child"], "cannot create the directory"),
        (["train", data_directory, "--out", output_path, "--recipe", "best"], "no such recipe"),
        (["train", data_directory, "--out", output_path, "--set", "terms=16000"], "too few"),
        (["features", data_directory, "--out", tmp_path, "--coding", "mp9"], "unknown coding"),
        (["evaluate", data_directory, "--model", model_path, "--out", tmp_path], "A protocol has"),
        (["evaluate", data_directory, "--model", output_path, "--out", tmp_path], "no such model"),
    ]:
        exit_code, stdout, stderr = run_cli(*arguments)
        assert (exit_code, stdout) == (2, "")
        assert expected_message in stderr


def read_kaldi_features(directory):
    with kaldi_native_io.SequentialFloatMatrixReader(f"scp:{directory / 'feats.scp'}") as reader:
        return {utterance_id: np.array(matrix) for utterance_id, matrix in reader}


def read_htk_features(directory):
    features = {}
    for utterance_id, path in read_rows(directory / "feats.scp"):
        content = Path(path).read_bytes()
        frame_count, frame_shift, frame_bytes, parameter_kind = HTK_HEADER.unpack_from(content)
        assert frame_shift == 100_000  # 10 ms, in units of 100 ns
        assert parameter_kind == HTK_USER_KIND
        values = np.frombuffer(content[HTK_HEADER.size :], ">f4")
        features[utterance_id] = values.reshape(frame_count, frame_bytes // 4)
    return features


def read_npy_features(directory):
    return {utterance_id: np.load(path) for utterance_id, path in read_rows(directory / "feats.scp")}


@pytest.mark.parametrize(
    ("archive_format", "read_features"),
    [("kaldi", read_kaldi_features), ("htk", read_htk_features), ("npy", read_npy_features)],
)
def test_features_round_trip_and_stay_in_output_directory(run_cli, tmp_path, archive_format, read_features):
    samples_by_id = {
        "../a": synthesize_utterance(0),
        "b": synthesize_utterance(1),
        "silent": np.zeros(SAMPLE_RATE),
    }
    scp_lines = []
    for index, (utterance_id, samples) in enumerate(samples_by_id.items()):
        samples.astype("<f4").tofile(tmp_path / f"{index}.raw")
        scp_lines.append(f"{utterance_id} {index}.raw\n")
    (tmp_path / "wav.scp").write_text("".join(scp_lines))

    options = [
        "--format",
        archive_format,
        "--recipe",
        "neiberg2001",
        "--coding",
        "f32le",
        "--rate",
        SAMPLE_RATE,
    ]
    exit_code, _, _ = run_cli("features", tmp_path, "--out", tmp_path / "out", *options)
    assert exit_code == 0
    features = read_features(tmp_path / "out")
    assert list(features) == ["../a", "b"]
    feature_config = voxkin.load_recipe("neiberg2001").features
    for utterance_id, actual in features.items():
        audio = voxkin.Audio(samples_by_id[utterance_id], SAMPLE_RATE)
        assert_array_equal(actual, extract_features(audio, feature_config))
    assert not list(tmp_path.glob("a.*"))
