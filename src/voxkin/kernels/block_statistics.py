"""Statistics of short blocks of samples, in one pass over memory."""

import numpy as np

from voxkin.arrays import Float32, Float64
from voxkin.kernels.jit import compile_kernel

COLUMN_COUNT = 6


@compile_kernel
def fill_block_statistics(samples: Float32, block_size: int, full_scale: float, out: Float64) -> None:
    """Write a row of `out`, (blocks, COLUMN_COUNT), for each `block_size` samples. The last may have fewer.

    The columns are the minimum, the maximum, the mean, the centered samples' autocorrelation at lags 0 and 1,
    and the largest distance of `samples * full_scale` from an integer.
    """
    scale = np.float32(full_scale)
    for row in range(len(out)):
        block = samples[row * block_size : (row + 1) * block_size]
        minimum = block[0]
        maximum = block[0]
        total = 0.0
        rounding_error = np.float32(0)
        for n in range(len(block)):
            minimum = min(minimum, block[n])
            maximum = max(maximum, block[n])
            total += block[n]
            rounding_error = max(rounding_error, abs(block[n] * scale - np.rint(block[n] * scale)))
        mean = total / len(block)
        offset = np.float32(mean)  # exact for a constant block, whose power is then 0
        power = (block[0] - offset) * (block[0] - offset)
        lag_product = np.float32(0)
        for n in range(len(block) - 1):
            centered = block[n + 1] - offset
            power += centered * centered
            lag_product += centered * (block[n] - offset)
        out[row, 0] = minimum
        out[row, 1] = maximum
        out[row, 2] = mean
        out[row, 3] = power
        out[row, 4] = lag_product
        out[row, 5] = rounding_error
