"""Counting the samples at a recording's peak amplitude."""

import numpy as np

from voxkin.arrays import Float32

CLIPPING_FRACTION_OF_PEAK = 0.98
BLOCK_SAMPLES = 1 << 17  # the temporary arrays stay in the CPU cache


def count_samples_near_extremes(samples: Float32, minimum: np.float32, maximum: np.float32) -> int:
    """Count the `samples` that are close to the `minimum` or the `maximum` of the whole recording."""
    tolerance = (1 - CLIPPING_FRACTION_OF_PEAK) * (maximum - minimum) / 2
    count = 0
    for start in range(0, len(samples), BLOCK_SAMPLES):
        block = samples[start : start + BLOCK_SAMPLES]
        count += int(np.count_nonzero((block >= maximum - tolerance) | (block <= minimum + tolerance)))
    return count
