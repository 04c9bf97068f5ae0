"""The Adam optimizer's parameter update, in one pass over memory."""

import numpy as np

from voxkin.arrays import Float32
from voxkin.kernels.jit import compile_kernel


@compile_kernel
def apply_adam_update(
    parameters: Float32, gradient: Float32, moments: Float32, step: int, learning_rate: float
) -> None:
    """Update `parameters` (n,) and the gradient's first and second `moments` (2, n) in place.

    `step` starts at 1. The decay rates are β₁ = 0.9 and β₂ = 0.99.
    """
    step_size = np.float32(learning_rate * np.sqrt(1 - 0.99**step) / (1 - 0.9**step))
    mean = moments[0]
    mean_square = moments[1]
    for i in range(len(parameters)):
        # The small constants keep a dead unit's moments from decaying into slow subnormal numbers.
        mean[i] += np.float32(0.1) * (gradient[i] + np.float32(1e-20) - mean[i])
        mean_square[i] += np.float32(0.01) * (gradient[i] * gradient[i] + np.float32(1e-16) - mean_square[i])
        parameters[i] -= step_size * mean[i] / np.sqrt(mean_square[i])
