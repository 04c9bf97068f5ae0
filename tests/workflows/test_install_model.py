"""`voxkin models`, with a minimal ONNX embedder and synthetic speech from a mock of OpenSLR."""

import hashlib
import json
import shutil
from importlib.util import find_spec

import pytest

import voxkin
from tests.embeddings.test_onnx import build_onnx_model
from tests.support.environment import skip_or_fail
from tests.support.mock_server import serve_files
from tests.support.serving import ADMIN_KEY, ENROLLMENT_FILES, build_auth_headers, encode_demo_wav
from tests.workflows.test_download import build_archive
from voxkin.corpus.data_dir import read_dataset
from voxkin.embeddings.hub import DEFAULT_EMBEDDER, DEFAULT_NAME
from voxkin.embeddings.onnx import OnnxEmbedder
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT
from voxkin.workflows.download import CORPORA, Archive
from voxkin.workflows.install import OPEN_CORPUS, is_diverse_cohort

ENROLLMENT_PATH = DEMO_AUDIO_DIRECTORY / "enrol-1.opus"


def install_default_with_interruption(directory):
    """Install twice, interrupting the first run during calibration, and record what happens."""
    (directory / "embedder.onnx").write_bytes(build_onnx_model())
    content = build_archive("dev-clean", range(100, 132), [7, 8])
    archive = Archive("speech.tar.gz", hashlib.md5(content).hexdigest())
    record = {"repositories": [], "windows": []}
    embed_windows = OnnxEmbedder.embed_windows

    def download_embedder(repository, _filename):
        record["repositories"].append(repository)
        return directory / "embedder.onnx"

    def record_windows(embedder, windows):
        record["windows"] += [hashlib.md5(window.tobytes()).hexdigest() for window in windows]
        return embed_windows(embedder, windows)

    def interrupt_held_out_trials(stage, *_):
        if stage.startswith("Held out"):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, serve_files({"/speech.tar.gz": content}) as server:
        patch.setenv("VOXKIN_MODELS", str(directory / "models"))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setitem(CORPORA, OPEN_CORPUS, ([archive], 12))
        patch.setattr("platformdirs.user_cache_path", lambda _: directory / "cache")
        patch.setattr("voxkin.embeddings.hub._download_from_hub", download_embedder)
        patch.setattr(OnnxEmbedder, "embed_windows", record_windows)
        patch.setattr("voxkin.workflows.simulated_trials.MAX_TESTS", 8)
        patch.setattr("voxkin.workflows.simulated_trials.MANY_MODELS_MAX_TESTS", 8)
        patch.setattr("voxkin.workflows.simulated_trials.MAX_ENROLLMENT_UTTERANCES", 1)
        options = {"mirror": server.address, "int8": False, "workers": voxkin.Workers(1)}
        with pytest.raises(KeyboardInterrupt):
            voxkin.install_model(progress=interrupt_held_out_trials, **options)
        record["names_after_interruption"] = [model.name for model in voxkin.list_models()]
        record["first_windows"] = record["windows"]
        record["windows"] = []
        summary = voxkin.install_model(**options)
        record["request_count"] = len(server.range_headers)
    record["held_out"] = {condition.name: condition.false_accept_rate for condition in summary.held_out}
    (directory / "record.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def installation(build_once):
    if not find_spec("onnxruntime"):
        skip_or_fail("needs the extra [neural]")
    return build_once("installation", install_default_with_interruption)


@pytest.fixture
def models_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXKIN_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("VOXKIN_STORE", str(tmp_path / "voices.db"))
    return tmp_path / "models"


@pytest.fixture
def installed_model(installation, models_directory):
    shutil.copytree(installation / "models", models_directory)
    return voxkin.load_model(DEFAULT_NAME)


def test_install_model_after_interruption_resumes_and_holds_far(installation):
    record = json.loads((installation / "record.json").read_text())
    assert record["repositories"] == [DEFAULT_EMBEDDER] * 2
    assert record["names_after_interruption"] == ["builtin"]
    assert record["request_count"] == 1
    assert len(set(record["first_windows"])) > 100
    assert len(set(record["first_windows"]) & set(record["windows"])) < 20  # the graph's own validation
    assert {"a shared noise or room", "a shared telephone"} <= record["held_out"].keys()
    assert max(record["held_out"].values()) <= 0.01
    assert not (installation / "cache" / OPEN_CORPUS).exists()


@pytest.mark.parametrize(
    ("speaker_counts", "expected"), [((60,), False), ((40, 40, 19), False), ((20, 20, 20, 1), True)]
)
def test_is_diverse_cohort_counts_only_corpora_with_enough_speakers(tmp_path, speaker_counts, expected):
    speakers = [(f"{key}-{index}", key) for key, count in enumerate(speaker_counts) for index in range(count)]
    (tmp_path / "wav.scp").write_text("".join(f"{name} {ENROLLMENT_PATH}\n" for name, _ in speakers))
    (tmp_path / "utt2spk").write_text("".join(f"{name} {name}\n" for name, _ in speakers))
    (tmp_path / "utt2corpus").write_text("".join(f"{name} {key}\n" for name, key in speakers))
    assert is_diverse_cohort(read_dataset(tmp_path)) == expected


def test_default_model_after_install_applies_to_verifier_but_not_load_model(installed_model):
    assert voxkin.Verifier().model.fingerprint == installed_model.fingerprint
    assert voxkin.load_model().fingerprint == voxkin.load_model("builtin").fingerprint
    assert voxkin.load_model().fingerprint != installed_model.fingerprint


def test_models_remove_default_keeps_its_speakers(installed_model, run_cli):
    assert run_cli("enroll", "a", ENROLLMENT_PATH)[0] == 0
    assert "enroll again" not in run_cli("speakers", "list")[1]
    assert f"* {DEFAULT_NAME}" in run_cli("models", "list")[1]
    assert run_cli("models", "remove", DEFAULT_NAME)[0] == 0
    assert [(model.name, model.is_default) for model in voxkin.list_models()] == [("builtin", True)]
    assert "enroll again" in run_cli("speakers", "list")[1]
    assert voxkin.Speakers().show("a").model == installed_model.fingerprint
    assert run_cli("verify", "a", DEMO_AUDIO_DIRECTORY / "owner.opus")[0] in (0, 1)


@pytest.mark.usefixtures("installed_model")
def test_service_after_install_checks_the_challenge(monkeypatch):
    from fastapi.testclient import TestClient

    from voxkin.service.api_keys import compute_key_digest
    from voxkin.service.app import create_app
    from voxkin.service.challenge_response import ChallengeVerifier

    monkeypatch.setattr("voxkin.service.challenge_response.random_prompt", lambda: DEMO_PROMPT)
    # The minimal embedder cannot tell voices apart, so a lenient FAR leaves the decision to the prompt.
    verifier = ChallengeVerifier(voxkin.Verifier(false_accepts=0.5))
    app = create_app(
        verifier, {"admin": compute_key_digest(ADMIN_KEY)}, text_independent=False, inference_threads=1
    )
    client = TestClient(app, "http://localhost/v1", headers=build_auth_headers(ADMIN_KEY))
    client.post("/speakers/a/enrollments", files=ENROLLMENT_FILES).raise_for_status()
    for name, expected_code in [("owner", "match"), ("replay", "prompt_mismatch")]:
        parameters = {"challenge": client.post("/speakers/a/challenges").json()["id"]}
        response = client.post("/speakers/a/verify", params=parameters, content=encode_demo_wav(name))
        assert response.json()["reason_code"] == expected_code


@pytest.mark.usefixtures("installed_model")
def test_models_install_bad_input_changes_nothing(installation, models_directory, corpus, run_cli):
    embedder_path = installation / "embedder.onnx"
    options = ["--name", DEFAULT_NAME, "--no-int8", "--calibrate-on", corpus / "protocol"]
    contents = {path: path.read_bytes() for path in models_directory.iterdir()}
    for arguments, message in [
        (["mdels/cam/embedder.onnx"], "no such file"),
        ([embedder_path, "--name", "../escape"], "cannot name a model"),
        ([embedder_path, "--name", "Builtin"], "cannot name a model"),
        ([embedder_path, "--cohort-data", corpus / "protocol" / "enroll"], "too few speakers"),
    ]:
        exit_code, _, stderr = run_cli("models", "install", *options, *arguments)
        assert exit_code == 2
        assert message in stderr
    assert {path: path.read_bytes() for path in models_directory.iterdir()} == contents


@pytest.mark.usefixtures("models_directory")
@pytest.mark.parametrize("arguments", [("use", "absent"), ("remove", "../x"), ("remove", "builtin")])
def test_models_command_invalid_name_exits_with_input_error(run_cli, arguments):
    assert run_cli("models", *arguments)[0] == 2


def test_verifier_missing_default_model_reports_the_fix(models_directory):
    models_directory.mkdir()
    (models_directory / "default-model").write_text("deleted\r\n")
    with pytest.raises(voxkin.InputError, match="models use builtin"):
        voxkin.Verifier()
    voxkin.use_model("builtin")
    assert voxkin.list_models()[0].is_default


@pytest.mark.usefixtures("models_directory")
def test_enroll_with_builtin_model_suggests_install_once(run_cli):
    outputs = [run_cli("enroll", "a", ENROLLMENT_PATH)[2] for _ in range(2)]
    assert ["voxkin models install" in stderr for stderr in outputs] == [True, False]
