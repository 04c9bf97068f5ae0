"""A small time-delay neural network (TDNN) that maps an utterance to a speaker embedding (an x-vector)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import Field

from voxkin.arrays import Float32, StateDict
from voxkin.config_base import BaseConfig
from voxkin.kernels.executor import serial_blas

# Each frame-level layer's kernel size, dilation and stride.
LAYER_CONTEXTS = ((5, 1, 2), (3, 1, 1), (3, 2, 1), (1, 1, 1), (1, 1, 1))
INPUT_STD = 3  # the typical standard deviation of log mel energies
POOLING_VARIANCE_FLOOR = 1e-4


class XVectorConfig(BaseConfig):
    """X-vector network and training options: the recipe's `network.*` keys."""

    width: int = Field(default=256, ge=8, le=2048)
    size: int = Field(default=192, ge=2, le=1024)
    steps: int = Field(default=3000, ge=1, le=10_000_000)
    batch: int = Field(default=128, ge=2, le=4096)
    frames: int = Field(default=100, ge=10, le=1000)
    seed: int = Field(default=0, ge=0)


def forward(layers: Sequence[Callable[[Any], Any]], frames: Any, array_module: Any = np) -> Any:
    """Map `frames` (batch, frames, mel bins) to embeddings (batch, embedding_dim).

    `array_module` is `numpy` or `torch`, and `layers` are affine maps on its arrays. The input is
    mean-normalized. Each frame-level layer has a ReLU, and a residual connection if the shapes match.
    The last layer maps the pooled mean and standard deviation to the embedding.
    """
    hidden = (frames - frames.mean(1)[:, None]) / INPUT_STD
    for layer, (kernel_size, dilation, stride) in zip(layers, LAYER_CONTEXTS, strict=False):
        inputs = hidden
        if kernel_size > 1:
            inputs = _splice_frames(hidden, kernel_size, dilation, stride, array_module)
        output = layer(inputs)
        # PyTorch has `clip` too, but the gradient of `relu` is faster.
        output = output.clip(min=0) if array_module is np else output.relu()
        hidden = hidden + output if output.shape == hidden.shape else output
    mean = hidden.mean(1)
    variance = (hidden * hidden).mean(1) - mean * mean
    std = variance.clip(min=POOLING_VARIANCE_FLOOR) ** 0.5
    return layers[-1](array_module.concatenate([mean, std], 1))


def _splice_frames(hidden: Any, kernel_size: int, dilation: int, stride: int, array_module: Any) -> Any:
    """Concatenate each frame with its zero-padded context, so that an affine map acts as a convolution."""
    num_frames = hidden.shape[1]
    padding = [array_module.zeros_like(hidden[:, :1])] * (dilation * (kernel_size // 2))
    padded = array_module.concatenate([*padding, hidden, *padding], 1)
    shifted_copies = [padded[:, tap * dilation :][:, :num_frames:stride] for tap in range(kernel_size)]
    return array_module.concatenate(shifted_copies, 2)


def _apply_affine(layer: Float32, inputs: Float32) -> Float32:
    outputs: Float32 = inputs @ layer[1:]
    outputs += layer[0]
    return outputs


@dataclass(frozen=True, eq=False)
class XVectorTdnn:
    """A trained x-vector network. Inference needs only NumPy."""

    layers: tuple[Float32, ...]  # each (1 + inputs, outputs), with the bias in row 0

    def extract_embedding(self, frames: Float32) -> Float32:
        """Return the x-vector (embedding_dim,) of the log mel energies `frames` (frames, mel bins)."""
        affine_maps = [partial(_apply_affine, layer) for layer in self.layers]
        with serial_blas:
            return np.asarray(forward(affine_maps, frames[None])[0])

    def to_state_dict(self) -> StateDict:
        return {f"layer{index}": layer.astype(np.float16) for index, layer in enumerate(self.layers)}

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> Self:
        return cls(tuple(state_dict[f"layer{index}"].astype(np.float32) for index in range(len(state_dict))))
