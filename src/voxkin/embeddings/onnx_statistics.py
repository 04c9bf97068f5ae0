"""Statistics of an ONNX graph's activations, for quantization."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from voxkin.arrays import Float32, Float64
from voxkin.embeddings.onnx_graph import get_attributes, trace_tensors

MIN_POSITIONS = 16  # a tensor with fewer frames comes after pooling, and its layers take little time
MAX_PATCHES_PER_INPUT = 1000


class TensorStatistics(NamedTuple):
    """One float feature map, (batch, channels, ...), over the calibration inputs."""

    peaks: Float64  # (channels,): the largest magnitudes
    is_signed: bool
    shape: tuple[int, ...]  # for the last input


class PatchStatistics:
    """The moments of the patches that one convolution reads, each flattened like a row of its weights."""

    def __init__(self, node: onnx.NodeProto) -> None:
        attributes = get_attributes(node)
        self._kernel_shape = attributes["kernel_shape"]
        self._dilations = attributes.get("dilations", [1] * len(self._kernel_shape))
        self._count = 0
        self._sum = np.zeros((), np.float32)
        self._products = np.zeros((), np.float32)

    def accumulate(self, feature_map: Float32) -> None:
        """Add a sample of the patches of `feature_map`, (channels, ...)."""
        spans = (np.array(self._kernel_shape) - 1) * self._dilations + 1
        padded = np.pad(feature_map, [(0, 0), *((span // 2, span // 2) for span in spans)])
        windows = sliding_window_view(padded, tuple(spans), tuple(range(1, padded.ndim)))
        dilated: tuple[Any, ...] = (..., *(slice(None, None, step) for step in self._dilations))
        windows = np.moveaxis(windows[dilated], 0, len(spans))
        grid_shape = windows.shape[: len(spans)]
        positions = np.random.default_rng(0).permutation(np.prod(grid_shape))[:MAX_PATCHES_PER_INPUT]
        patches = windows[np.unravel_index(positions, grid_shape)].reshape(len(positions), -1)
        self._count += len(patches)
        self._sum = self._sum + patches.sum(axis=0)
        self._products = self._products + patches.T @ patches

    def compute_moments(self) -> tuple[Float64, Float64]:
        """Return the mean and the covariance."""
        mean = self._sum.astype(float) / self._count
        return mean, self._products / self._count - np.outer(mean, mean)


def collect_statistics(
    model: onnx.ModelProto,
    names: Sequence[str],
    convolutions: Sequence[onnx.NodeProto],
    inputs: Sequence[Float32],
) -> tuple[dict[str, TensorStatistics], dict[str, PatchStatistics]]:
    """Describe those tensors of `names` that are float feature maps, and the patches of `convolutions`.

    The second result is keyed by each convolution's output. `names` must include their inputs.
    """
    extremes: dict[str, list[Float32]] = {name: [] for name in names}
    patch_statistics = {node.output[0]: PatchStatistics(node) for node in convolutions}
    shapes = {}
    for trace in trace_tensors(model, names, inputs):
        for name, values in trace.items():
            if values.dtype == np.float32 and values.ndim >= 3 and values[0, 0].size >= MIN_POSITIONS:
                channels = values[0].reshape(values.shape[1], -1)
                extremes[name].append(np.array([channels.min(axis=1), channels.max(axis=1)]))
                shapes[name] = values.shape
        for node in convolutions:
            if node.input[0] in shapes:
                patch_statistics[node.output[0]].accumulate(trace[node.input[0]][0])
    tensor_statistics = {}
    for name, shape in shapes.items():
        has_fixed_channels = len({item.shape for item in extremes[name]}) == 1
        if len(extremes[name]) == len(inputs) and has_fixed_channels:
            values = np.array(extremes[name], float)
            tensor_statistics[name] = TensorStatistics(
                np.abs(values).max(axis=(0, 1)), values.min() < 0, shape
            )
    return tensor_statistics, patch_statistics
