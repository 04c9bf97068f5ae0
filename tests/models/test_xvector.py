"""The x-vector forward pass, against a frame-by-frame reference."""

import numpy as np
import pytest

from voxkin.models.xvector import INPUT_STD, LAYER_CONTEXTS, XVectorTdnn


def compute_reference_embedding(layers, frames):
    hidden = (frames - frames.mean(axis=0)) / INPUT_STD
    for layer, (kernel_size, dilation, stride) in zip(layers, LAYER_CONTEXTS, strict=False):
        padding = np.zeros_like(hidden[0])
        outputs = []
        for center in range(0, len(hidden), stride):
            indices = [center + dilation * (tap - kernel_size // 2) for tap in range(kernel_size)]
            context = [hidden[index] if 0 <= index < len(hidden) else padding for index in indices]
            outputs.append(np.maximum(np.concatenate([[1], *context]) @ layer, 0))
        has_residual = np.shape(outputs) == hidden.shape
        hidden = hidden + outputs if has_residual else np.array(outputs)
    return np.r_[1, hidden.mean(axis=0), np.maximum(hidden.std(axis=0), 0.01)] @ layers[-1]


@pytest.mark.parametrize("frame_count", [1, 2, 17])
def test_extract_embedding_matches_frame_by_frame_reference(frame_count):
    rng = np.random.default_rng(frame_count)
    widths = [4, 6, 6, 6, 6, 18]
    shapes = [
        (1 + widths[index] * kernel_size, widths[index + 1])
        for index, (kernel_size, _, _) in enumerate(LAYER_CONTEXTS)
    ]
    layers = [rng.normal(0, 0.4, shape) for shape in [*shapes, (37, 5)]]
    frames = rng.normal(size=(frame_count, 4))
    network = XVectorTdnn(tuple(layer.astype(np.float32) for layer in layers))
    actual = network.extract_embedding(frames.astype(np.float32))
    assert np.allclose(actual, compute_reference_embedding(layers, frames), atol=2e-3)
