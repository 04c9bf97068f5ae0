"""Exports that take a waveform, or keep their weights in another file."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.embeddings.test_onnx import FETCH_SCRIPT, build_onnx_model
from tests.support.mock_server import serve_files
from voxkin import Audio, InputError
from voxkin.embeddings.onnx import OnnxEmbedder, fetch_embedder
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.frontend.analysis import Analysis

FILTERS = np.random.default_rng(0).normal(size=(24, 1, 40)).astype(np.float32)


def build_waveform_model(shape="B, samples", **metadata):
    """Return a model that computes the mean magnitude of each filter's output, every 40 samples."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 14]>
        embedder (float[{shape}] waveform) => (float[B, 24] embs) {{
            shape = Constant<value_ints = [1, 1, -1]>()
            signal = Reshape(waveform, shape)
            responses = Conv<strides = [40]>(signal, filters)
            magnitudes = Abs(responses)
            embs = ReduceMean<axes = [2], keepdims = 0>(magnitudes)
        }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(FILTERS, "filters"))
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def write_external_export(directory):
    directory.mkdir()
    path = directory / "model.onnx"
    onnx.save(
        onnx.load_from_string(build_onnx_model()), path, save_as_external_data=True, location="model.data"
    )
    return path


@pytest.mark.parametrize(
    ("shape", "metadata", "sample_rate", "scale"),
    [
        ("samples", {}, 16000, 1),
        ("B, 1, samples", {}, 16000, 1),
        ("B, samples", {"sample_rate": "8000", "normalize_samples": "0"}, 8000, 32768),
    ],
)
def test_waveform_embedder_each_shape_receives_the_samples(shape, metadata, sample_rate, scale):
    audio = Audio(synthesize_utterance(1), SAMPLE_RATE).resample(sample_rate)
    embedder = OnnxEmbedder(build_waveform_model(shape, **metadata), "auto")
    embedder.validate_output()
    config = voxkin.load_recipe("embedder", ["features.speech.detect=false"]).features
    [window] = extract_window_embeddings(Analysis(audio), embedder, config)
    samples = audio.samples[: window.frame_count * sample_rate // 100]
    assert len(audio.samples) - len(samples) < 0.03 * sample_rate
    assert np.allclose(
        window.vector, scale * np.abs(samples.reshape(-1, 40) @ FILTERS[:, 0].T).mean(0), rtol=1e-3
    )


def test_train_waveform_embedder_gives_model_that_scores(corpus, tmp_path):
    (tmp_path / "model.onnx").write_bytes(build_waveform_model())
    recipe = voxkin.load_recipe("embedder", [f"embedder={tmp_path / 'model.onnx'}", "norm.method=none"])
    voxkin.train(corpus / "background", recipe, tmp_path / "model", calibration=False)
    first, second = (Audio(synthesize_utterance(speaker), SAMPLE_RATE) for speaker in (100, 101))
    assert voxkin.compare(first, first, tmp_path / "model").llr == pytest.approx(1)
    assert voxkin.compare(first, second, tmp_path / "model").llr < 0.999


def test_fetch_embedder_family_that_does_not_suit_input_raises(tmp_path):
    (tmp_path / "model.onnx").write_bytes(build_waveform_model())
    with pytest.raises(InputError, match="family=wespeaker does not suit"):
        fetch_embedder(str(tmp_path / "model.onnx"), "wespeaker")


def test_fetch_embedder_external_data_is_copied_into_state(tmp_path):
    path = write_external_export(tmp_path / "export")
    state = fetch_embedder(str(path), "auto").to_state_dict()
    (path.parent / "model.data").unlink()
    frames = np.random.default_rng(0).standard_normal((50, 80), np.float32)
    expected = OnnxEmbedder(build_onnx_model(), "auto").extract_embedding(frames)
    assert np.array_equal(OnnxEmbedder.from_state_dict(state).extract_embedding(frames), expected)


@pytest.mark.parametrize("damage", ["missing", "truncated", "outside"])
def test_fetch_embedder_bad_external_data_names_the_file(tmp_path, damage):
    path = write_external_export(tmp_path / "export")
    data_path = path.parent / "model.data"
    if damage == "truncated":
        data_path.write_bytes(data_path.read_bytes()[:100])
    else:
        data_path.rename(tmp_path / "el.data")
    if damage == "outside":
        path.write_bytes(path.read_bytes().replace(b"model.data", b"../el.data"))
    with pytest.raises(InputError, match=r"its weights are in .*el\.data"):
        fetch_embedder(str(path), "auto")


def test_fetch_embedder_hub_export_downloads_external_data(tmp_path, monkeypatch):
    path = write_external_export(tmp_path / "export")
    files = {f"/maker/cam/resolve/main/onnx/{item.name}": item.read_bytes() for item in path.parent.iterdir()}
    with serve_files(files) as mock_hub:
        monkeypatch.setenv("HF_ENDPOINT", mock_hub.address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        command = [sys.executable, "-c", FETCH_SCRIPT, "hf://maker/cam/onnx/model.onnx"]
        assert subprocess.check_output(command, text=True).strip() == "wespeaker"
