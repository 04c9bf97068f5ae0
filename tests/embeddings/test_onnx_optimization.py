"""The graph passes, against the original graph of small networks that PyTorch exports."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import voxkin
from voxkin.embeddings import onnx_optimization
from voxkin.embeddings.onnx import OnnxEmbedder
from voxkin.embeddings.onnx_optimization import compute_relative_error, optimize_embedder
from voxkin.embeddings.weight_rounding import round_weights
from voxkin.frontend.features import extract_features

CONFIG = voxkin.load_recipe("embedder").features


class GatedDenseLayer(nn.Module):
    """Appends channels that a segment's average gates, as CAM++ does."""

    def __init__(self, channel_count):
        super().__init__()
        self.bottleneck = nn.Sequential(
            nn.BatchNorm1d(channel_count), nn.ReLU(), nn.Conv1d(channel_count, 16, 1), nn.ReLU()
        )
        self.local = nn.Conv1d(16, 8, 3, padding=2, dilation=2, bias=False)
        self.gate = nn.Sequential(nn.Conv1d(16, 8, 1), nn.Sigmoid())

    def forward(self, inputs):
        hidden = self.bottleneck(inputs)
        means = nn.functional.avg_pool1d(hidden, 50, 50, ceil_mode=True)
        repeated = means.unsqueeze(-1).expand(*means.shape, 50).reshape(*means.shape[:-1], -1)
        context = hidden.mean(-1, keepdim=True) + repeated[..., : hidden.shape[-1]]
        return torch.cat([inputs, self.local(hidden) * self.gate(context)], 1)


class Network(nn.Module):
    """A residual block of 2-D convolutions, as in ResNet34, and then dense layers."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, (4, 1), 1), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, (2, 1), 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1))
        self.shortcut = nn.Conv2d(8, 8, 1, (2, 1))
        self.layers = nn.Sequential(
            nn.Conv1d(80, 24, 5, 2, 2),
            nn.ReLU(),
            GatedDenseLayer(24),
            GatedDenseLayer(32),
            nn.BatchNorm1d(40),
            nn.ReLU(),
            nn.Conv1d(40, 32, 1),
        )

    def forward(self, features):
        hidden = self.stem(features.transpose(1, 2)[:, None])
        hidden = (self.block(hidden) + self.shortcut(hidden)).relu()
        return self.layers(hidden.flatten(1, 2)).std(-1)


def export_embedder(opset):
    torch.manual_seed(opset)
    network = Network()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d):
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.1)
            nn.init.normal_(layer.running_mean, std=0.1)
            nn.init.uniform_(layer.running_var, 0.5, 2)
    stream = io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "B", 1: "T"}}, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), torch.zeros(1, 130, 80), stream, dynamo=False, **options)
    return OnnxEmbedder(stream.getvalue(), "auto")


def list_op_types(embedder):
    return [node.op_type for node in onnx.load_from_string(embedder.content).graph.node]


@pytest.fixture(scope="module")
def windows(corpus):
    """Other voices than the passes have seen, at random lengths."""
    config = export_embedder(11).get_feature_config(CONFIG)
    paths = sorted(path for path in (corpus / "protocol" / "enroll").glob("*/*") if path.is_file())[:12]
    lengths = np.random.default_rng(0).integers(1, 700, len(paths))
    utterances = [extract_features(voxkin.read_audio(path), config) for path in paths]
    return [np.resize(frames, (length, 80)) for frames, length in zip(utterances, lengths, strict=True)]


@pytest.mark.parametrize("opset", [11, 17])
def test_optimize_embedder_without_int8_replaces_pooling_and_keeps_output(windows, opset):
    original = export_embedder(opset)
    optimized = optimize_embedder(original, CONFIG, False)
    assert "AveragePool" in list_op_types(original)
    assert "AveragePool" not in list_op_types(optimized)
    assert np.allclose(optimized.embed_windows(windows), original.embed_windows(windows), atol=1e-6)


@pytest.mark.parametrize("opset", [11, 17])
def test_optimize_embedder_with_int8_quantizes_layers_and_nearly_keeps_output(windows, opset):
    original = export_embedder(opset)
    optimized = optimize_embedder(original, CONFIG, True)
    restored = OnnxEmbedder.from_state_dict(optimized.to_state_dict())
    assert {"QLinearConv", "QLinearAdd"} <= set(list_op_types(restored))
    assert "BatchNormalization" not in list_op_types(restored)
    assert (restored.sha256, restored.family) == (original.sha256, "wespeaker")
    assert compute_relative_error(restored.embed_windows(windows), original.embed_windows(windows)) < 0.04


def test_optimize_embedder_pass_that_changes_output_or_fails_is_skipped(monkeypatch):
    other_model = onnx.load_from_string(export_embedder(12).content)
    monkeypatch.setattr(onnx_optimization, "rewrite_segment_pooling", lambda *_: onnx.ModelProto())
    monkeypatch.setattr(onnx_optimization, "quantize_model", lambda *_: other_model)
    original = export_embedder(13)
    assert optimize_embedder(original, CONFIG, True).content == original.content


@pytest.mark.parametrize("seed", range(3))
def test_round_weights_correlated_inputs_beat_nearest_rounding(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(500, 10)) @ rng.normal(size=(10, 70)) + 0.1 * rng.normal(size=(500, 70))
    weights = rng.uniform(-64, 64, (20, 70))
    rounded = round_weights(weights, np.cov(inputs.T), 64)
    assert np.array_equal(rounded, np.clip(np.round(rounded), -64, 64))
    assert np.std(inputs @ (rounded - weights).T) < 0.7 * np.std(inputs @ (np.round(weights) - weights).T)
