"""Pretrained embedders, with a minimal ONNX model in the shape of each family's export."""

import hashlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.support.environment import skip_or_fail
from tests.support.mock_server import serve_files
from tests.support.reference import compute_kaldi_fbank
from voxkin import Audio, InputError
from voxkin.arrays import array_to_text
from voxkin.embeddings.backend import EmbeddingBackend, length_normalize
from voxkin.embeddings.hub import DEFAULT_EMBEDDER, DEFAULT_REVISION
from voxkin.embeddings.onnx import OnnxEmbedder, fetch_embedder
from voxkin.frontend.analysis import Analysis
from voxkin.systems.embedding.system import EmbeddingSystem

WEIGHTS = np.random.default_rng(0).normal(size=(80, 48)).astype(np.float32)
INPUT_DECLARATIONS = {
    "wespeaker": "float[B, T, 80] feats",
    "3d-speaker": "float[batch_size, frame_num, 80] feature",
}
COSINE_BACKEND = EmbeddingBackend(np.zeros(48, np.float32))
FETCH_SCRIPT = """
import sys
from voxkin import InputError
from voxkin.embeddings.onnx import fetch_embedder

for source in sys.argv[1:]:
    try:
        print(fetch_embedder(source, "auto").family)
    except InputError as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def _require_neural_extra():
    if not find_spec("onnxruntime"):
        skip_or_fail("needs the extra [neural]")


@pytest.fixture
def onnx_path(tmp_path):
    path = tmp_path / "embedder.onnx"
    path.write_bytes(build_onnx_model())
    return path


def build_onnx_model(input_declaration=INPUT_DECLARATIONS["wespeaker"]):
    """Return a serialized model that computes the mean over time of |x W|."""
    input_name = input_declaration.split()[-1]
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 14]>
        embedder ({input_declaration}) => (float[B, 48] embs) {{
            products = MatMul({input_name}, weights)
            magnitudes = Abs(products)
            embs = ReduceMean<axes = [1], keepdims = 0>(magnitudes)
        }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    return model.SerializeToString()


@pytest.mark.parametrize("gain", [1, 0.003])
@pytest.mark.parametrize("family", INPUT_DECLARATIONS)
def test_extract_probe_each_family_matches_its_kaldi_features(family, gain):
    samples = gain * Audio(synthesize_utterance(1), SAMPLE_RATE).resample(16000).samples
    embedder = OnnxEmbedder(build_onnx_model(INPUT_DECLARATIONS[family]), "auto")
    recipe = voxkin.load_recipe("embedder", ["features.speech.detect=false"])
    system = EmbeddingSystem(recipe, embedder, COSINE_BACKEND)
    actual = system.extract_probe(Analysis(Audio(samples, 16000))).weighted_sum
    expected = np.abs(compute_kaldi_fbank(samples, family) @ WEIGHTS).mean(axis=0)
    assert embedder.family == family
    assert np.allclose(actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), rtol=1e-3)


def test_extract_probe_long_audio_is_embedded_in_windows(monkeypatch):
    window_lengths = []

    def record_window_length(frames):
        window_lengths.append(len(frames))
        return np.ones(48, np.float32)

    embedder = OnnxEmbedder(build_onnx_model(), "auto")
    monkeypatch.setattr(embedder, "extract_embedding", record_window_length)
    system = EmbeddingSystem(voxkin.load_recipe("embedder"), embedder, COSINE_BACKEND)
    audio = Audio(np.resize(synthesize_utterance(1), 90 * SAMPLE_RATE), SAMPLE_RATE)
    probe = system.extract_probe(Analysis(audio))
    assert len(window_lengths) >= 3
    assert max(window_lengths) <= 2000
    assert sum(window_lengths) == round(100 * probe.speech_seconds)


@pytest.mark.usefixtures("small_simulations")
def test_train_neural_recipe_reuses_builtin_subsystems_and_verifies_both_bandwidths(
    run_cli, corpus, onnx_path, tmp_path
):
    options = ["--recipe", "neural", "--set", f"embedder={onnx_path}", "--calibrate-on", corpus / "protocol"]
    exit_code, _, _ = run_cli("train", corpus / "background", *options, "--out", tmp_path / "model")
    assert exit_code == 0
    onnx_path.unlink()  # the model file contains its own copy

    model = voxkin.load_model(tmp_path / "model")
    builtin_state = voxkin.load_model().state_dict
    reused_keys = [key for key in builtin_state if key.startswith("parts/") and "-hmm/" in key]
    assert all(np.array_equal(model.state_dict[key], builtin_state[key]) for key in reused_keys)
    stored_checksum = array_to_text(model.state_dict["parts/pretrained/system/extractor/sha256"])
    assert stored_checksum == hashlib.sha256(build_onnx_model()).hexdigest()

    verifier = voxkin.Verifier(model, tmp_path / "voices.db")
    verifier.enroll("alice", sorted((corpus / "protocol" / "enroll" / "s106").iterdir()), force=True)
    target_audio = Audio(synthesize_utterance(106, 9, 12), SAMPLE_RATE)
    impostor_audio = Audio(synthesize_utterance(101, 9, 12), SAMPLE_RATE)
    for sample_rate in (SAMPLE_RATE, 8000):
        target_verdict = verifier.verify("alice", target_audio.resample(sample_rate))
        impostor_verdict = verifier.verify("alice", impostor_audio.resample(sample_rate))
        assert target_verdict.threshold is not None
        assert target_verdict.llr > impostor_verdict.llr


def test_fetch_embedder_unsuitable_file_reports_name_and_cause(tmp_path):
    for name, content, message in [
        ("text.onnx", b"version https://git-lfs", "not an ONNX model"),
        ("fixed.onnx", build_onnx_model("float[1, 200, 80] feats"), "not filterbank features"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            fetch_embedder(str(tmp_path / name), "auto")


def test_fetch_embedder_frame_level_output_raises(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 14]> f (float[B,T,80] x) => (float[B,T,80] y) {y = Abs(x)}'
    )
    (tmp_path / "frames.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="does not return one fixed-size vector"):
        fetch_embedder(str(tmp_path / "frames.onnx"), "wespeaker")


@pytest.mark.parametrize(
    "path",
    ["models/absent.onnx", "/absent/model", "absent", "mdels/cam/a.onnx", "mdels/a.onx", "mdels/a.ONNX"],
)
def test_fetch_embedder_missing_path_raises_without_download(path, monkeypatch):
    monkeypatch.setattr("voxkin.embeddings.hub._download_from_hub", pytest.fail)
    with pytest.raises(InputError, match="no such file"):
        fetch_embedder(path, "auto")


@pytest.mark.parametrize(
    ("recipe_name", "override"), [("neural", "embedder="), ("shipped", "embedder=a.onnx")]
)
def test_load_recipe_invalid_embedder_override_raises(recipe_name, override):
    with pytest.raises(InputError, match="embedder: "):
        voxkin.load_recipe(recipe_name, [override])


def test_train_without_onnxruntime_reports_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("voxkin.embeddings.onnx.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"extra \[neural\]"):
        voxkin.train(tmp_path, "neural", tmp_path / "model")


def test_fetch_embedder_hub_id_downloads_model_or_reports_url(tmp_path):
    listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in ("README.md", "cam.onnx")]
    files = {
        f"/{DEFAULT_EMBEDDER}/resolve/{DEFAULT_REVISION}/voxceleb_resnet34_LM.onnx": build_onnx_model(),
        "/api/models/maker/cam/tree/main": json.dumps(listing).encode(),
        "/maker/cam/resolve/main/cam.onnx": build_onnx_model(INPUT_DECLARATIONS["3d-speaker"]),
    }
    # The hub client reads HF_ENDPOINT at import time, so this needs a new process.
    command = [sys.executable, "-c", FETCH_SCRIPT, DEFAULT_EMBEDDER, "maker/cam", "hf://maker/absent/x.onnx"]
    with serve_files(files) as mock_hub:
        environment = {
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "HF_ENDPOINT": mock_hub.address,
            "HF_HOME": str(tmp_path),
        }
        output = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    *families, message = output.splitlines()
    assert families == ["wespeaker", "3d-speaker"]
    assert "Download x.onnx from https://huggingface.co/maker/absent, and give the path" in message


def test_judge_with_norm_shift_subtracts_weighted_top_cohort_mean(corpus, onnx_path, tmp_path):
    def compute_top_scores(vector, cohort_states):
        return np.sort([length_normalize(state["voice"][:-1]) @ vector for state in cohort_states])[-3:]

    recipe = voxkin.load_recipe("embedder", [f"embedder={onnx_path}", "norm.nearest=3", "norm.shift=0.5"])
    voxkin.train(corpus / "background", recipe, tmp_path / "model", calibration=False)
    model = voxkin.load_model(tmp_path / "model")
    subsystem = model.subsystems["voice"]
    enrollment_probe = model.prepare(Audio(synthesize_utterance(100), SAMPLE_RATE))
    test_probe = model.prepare(Audio(synthesize_utterance(101), SAMPLE_RATE))
    enrollment_vector, test_vector = (
        length_normalize(probe.get_subsystem_probe(subsystem).system_probe.weighted_sum)
        for probe in (enrollment_probe, test_probe)
    )
    top_scores = [
        compute_top_scores(enrollment_vector, subsystem.cohort.probes),
        compute_top_scores(test_vector, subsystem.cohort.voiceprints),
    ]
    [verdict] = model.judge(test_probe, model.gather([model.enroll([enrollment_probe])]))
    assert verdict.llr == pytest.approx(enrollment_vector @ test_vector - 0.5 * np.mean(top_scores), abs=1e-6)
