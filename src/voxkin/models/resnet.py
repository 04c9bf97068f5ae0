"""A small 2-D residual network with attentive statistics pooling, which maps speech to one vector.

Inference needs only NumPy. Batch normalization is folded into the weights.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field

from voxkin.arrays import Float32, StateDict
from voxkin.config_base import BaseConfig
from voxkin.kernels.executor import serial_blas
from voxkin.kernels.softmax import compute_softmax
from voxkin.models.convolution import extract_patches

STEM_KERNEL_SIZE = 5
KERNEL_SIZE = 3
ENERGY_FLOOR = 1e-5  # relative to the mean energy, so that dither and digital silence look the same
INPUT_STD = 2  # of log energies
MIN_POOLED_VARIANCE = 1e-4


class ResNetConfig(BaseConfig):
    """The `resnet` table of a recipe. docs/recipes.md describes each field."""

    num_channels: int = Field(default=32, ge=2, le=256)
    num_stages: int = Field(default=3, ge=1, le=5)
    num_blocks: int = Field(default=2, ge=0, le=16)
    embedding_dim: int = Field(default=192, ge=2, le=1024)
    steps: int = Field(default=3000, ge=1, le=10_000_000)
    batch_size: int = Field(default=504, ge=2, le=4096)
    seed: int = Field(default=0, ge=0)


def normalize_log_energies(log_energies: Any, array_module: Any = np) -> Any:
    """Floor (..., frames, bands) and subtract each band's mean, in NumPy or, given `torch`, in PyTorch."""
    energies = array_module.exp(log_energies - log_energies.mean((-2, -1), keepdims=True))
    floored = array_module.log(energies + ENERGY_FLOOR * energies.mean((-2, -1), keepdims=True))
    return (floored - floored.mean(-2, keepdims=True)) / INPUT_STD


@dataclass(frozen=True, eq=False)
class ResNet:
    """Each stage halves the time and frequency axes with a strided convolution, then has residual blocks.

    `parameters` holds `NAME/weight`, (inputs, outputs), and `NAME/bias` for each layer. The inputs of a
    convolution are ordered by time, frequency and channel. A stage's first layer has a bias for each
    frequency, (bands, channels), so that the network knows where in the spectrum a pattern lies.
    """

    parameters: dict[str, Float32]

    def extract_embedding(self, frames: Float32) -> Float32:
        """Map log mel energies, (frames, bands), to (embedding_dim,)."""
        hidden = normalize_log_energies(frames)[:, :, None]
        with serial_blas:
            for stage_index, stage in enumerate(self._list_layers("stage{}")):
                kernel_size = KERNEL_SIZE if stage_index else STEM_KERNEL_SIZE
                hidden = _apply_relu(self._apply_convolution(stage, hidden, kernel_size, stride=2))
                for block in self._list_layers(stage + "/block{}"):
                    branch = _apply_relu(self._apply_convolution(block, hidden))
                    hidden += self._apply_convolution(f"{block}/second", branch)
                    hidden = _apply_relu(hidden)
            return self._apply_linear("embedding", self._pool_statistics(hidden.reshape(len(hidden), -1)))

    def to_state_dict(self) -> StateDict:
        return {name: values.astype(np.float16) for name, values in self.parameters.items()}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls({name: values.astype(np.float32) for name, values in state.items()})

    def _list_layers(self, name_template: str) -> list[str]:
        names = map(name_template.format, itertools.count())
        return list(itertools.takewhile(lambda name: f"{name}/weight" in self.parameters, names))

    def _apply_linear(self, name: str, inputs: Float32) -> Float32:
        return inputs @ self.parameters[f"{name}/weight"] + self.parameters[f"{name}/bias"]

    def _apply_convolution(
        self, name: str, inputs: Float32, kernel_size: int = KERNEL_SIZE, stride: int = 1
    ) -> Float32:
        """Convolve (frames, bands, channels), padded with zeros, as one matrix product."""
        patches = extract_patches(inputs, (kernel_size, kernel_size), (stride, stride))
        weight = self.parameters[f"{name}/weight"]
        outputs: Float32 = (patches.reshape(-1, len(weight)) @ weight).reshape(*patches.shape[:2], -1)
        outputs += self.parameters[f"{name}/bias"]
        return outputs

    def _pool_statistics(self, hidden: Float32) -> Float32:
        """Return the attention-weighted mean and standard deviation of each column of `hidden`."""
        bottleneck = np.tanh(self._apply_linear("attention", hidden))
        weights = compute_softmax(self._apply_linear("attention/second", bottleneck), axis=0)
        mean = (weights * hidden).sum(axis=0)
        variance = (weights * hidden**2).sum(axis=0) - mean**2
        return np.concatenate([mean, np.sqrt(np.maximum(variance, MIN_POOLED_VARIANCE))])


def _apply_relu(values: Float32) -> Float32:
    """In place."""
    return np.maximum(values, 0, out=values)
