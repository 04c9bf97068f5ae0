"""Rounding a layer's weights with error feedback (Frantar and others, "GPTQ", arXiv 2210.17323)."""

import numpy as np
from scipy.linalg import cholesky, lapack

from voxkin.arrays import Float64

DAMPING = 0.3  # of the mean input variance, because the calibration inputs are few
BLOCK_SIZE = 32


def round_weights(weights: Float64, covariance: Float64, max_weight: int) -> Float64:
    """Round `weights`, (outputs, inputs), to integers of at most `max_weight` in magnitude.

    Inputs are rounded in turn. The remaining weights absorb each error as far as their inputs correlate with
    its input, according to `covariance`, (inputs, inputs).
    """
    input_count = len(covariance)
    damped = covariance + (DAMPING * np.trace(covariance) / input_count + 1e-12) * np.eye(input_count)
    # The upper Cholesky factor of the inverse, without forming the inverse.
    factor, _ = lapack.dtrtri(cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1])
    feedback = factor / np.diag(factor)[:, None]
    columns = weights.T.copy()
    errors = np.zeros_like(columns)
    for start in range(0, input_count, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, input_count)
        columns[start:stop] -= feedback[:start, start:stop].T @ errors[:start]
        for index in range(start, stop):
            target = columns[index] - feedback[start:index, index] @ errors[start:index]
            columns[index] = np.rint(target).clip(-max_weight, max_weight)
            errors[index] = target - columns[index]
    return columns.T
