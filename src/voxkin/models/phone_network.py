"""A time-delay neural network (TDNN) that maps log mel energies to the posteriors of phone HMM states.

Inference needs only NumPy. Batch normalization is folded into the weights.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voxkin.arrays import Float32, StateDict
from voxkin.kernels.executor import serial_blas
from voxkin.models.convolution import extract_patches

SUBSAMPLING_FACTOR = 3  # each hidden frame has the outputs of this many input frames
# The kernel size and the stride of each 2-D convolution, as (frames, bands).
STEM_LAYERS = (((5, 5), (SUBSAMPLING_FACTOR, 2)), ((3, 3), (1, 2)))
DILATIONS = (1, 1, 2, 2, 3, 1)  # of the residual blocks, in hidden frames
ENERGY_FLOOR = 1e-5  # relative to the mean energy, so that dither and digital silence look the same
LOUDNESS_EXPONENT = 0.5
INPUT_STD = 3  # of log energies


def normalize_energies(energies: Any, array_module: Any = np) -> Any:
    """Return the network's input for mel energies, (..., frames, bands), in NumPy or PyTorch.

    Each band's mean is weighted by loudness, so that it hardly depends on the length of the pauses.
    """
    relative_energies = energies / (energies.mean((-2, -1), keepdims=True) + 1e-30)
    log_energies = array_module.log(relative_energies + ENERGY_FLOOR)
    weights = array_module.exp(LOUDNESS_EXPONENT * log_energies.mean(-1, keepdims=True))
    means = (weights * log_energies).sum(-2, keepdims=True) / weights.sum(-2, keepdims=True)
    return (log_energies - means) / INPUT_STD


@dataclass(frozen=True, eq=False)
class PhoneNetwork:
    """Two 2-D convolutions, then residual blocks that each see three frames.

    `parameters` holds `NAME/weight`, (inputs, outputs), and `NAME/bias` for each layer, and `log_priors`.
    """

    parameters: dict[str, Float32]

    @property
    def log_priors(self) -> Float32:
        """The log frequency of each state in training, (states,)."""
        return self.parameters["log_priors"]

    def compute_hidden_frames(self, inputs: Float32) -> Float32:
        """Map the result of `normalize_energies` to the last hidden layer, (⌈frames / 3⌉, hidden_dim)."""
        hidden = inputs[:, :, None]
        with serial_blas:
            for index, (kernel_size, stride) in enumerate(STEM_LAYERS):
                hidden = self._apply_convolution(f"stem{index}", hidden, kernel_size, stride)
            hidden = self._apply_linear("projection", hidden.reshape(len(hidden), -1))
            for index, dilation in enumerate(DILATIONS):
                context = np.zeros((len(hidden), 3, hidden.shape[1]), np.float32)
                context[dilation:, 0] = hidden[:-dilation]
                context[:, 1] = hidden
                context[:-dilation, 2] = hidden[dilation:]
                branch = self._apply_linear(f"block{index}", context.reshape(len(hidden), -1))
                hidden += self._apply_linear(f"block{index}/second", np.maximum(branch, 0, out=branch))
        return hidden

    def compute_logits(self, inputs: Float32) -> Float32:
        """Map the result of `normalize_energies`, (frames, bands), to (frames, states)."""
        with serial_blas:
            logits = self._apply_linear("output", self.compute_hidden_frames(inputs))
        return logits.reshape(-1, len(self.log_priors))[: len(inputs)]

    def to_state_dict(self) -> StateDict:
        return {name: values.astype(np.float16) for name, values in self.parameters.items()}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls({name: values.astype(np.float32) for name, values in state.items()})

    def _apply_linear(self, name: str, inputs: Float32) -> Float32:
        outputs: Float32 = inputs @ self.parameters[f"{name}/weight"]
        outputs += self.parameters[f"{name}/bias"]
        return outputs

    def _apply_convolution(
        self, name: str, inputs: Float32, kernel_size: tuple[int, int], stride: tuple[int, int]
    ) -> Float32:
        """Convolve (frames, bands, channels), padded with zeros, and apply a ReLU."""
        patches = extract_patches(inputs, kernel_size, stride)
        outputs = self._apply_linear(name, patches.reshape(-1, patches.shape[2]))
        return np.maximum(outputs, 0, out=outputs).reshape(*patches.shape[:2], -1)
