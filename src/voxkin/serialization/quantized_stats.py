"""Fixed-point storage of `PackedGmmStats`, arranged so that an entropy coder compresses it.

What is rounded is each Gaussian's centered first-order statistic, occupancy · (E[x] − m) / σ. It is a sum, so
added speech does not scale earlier rounding errors, and values that did not change are stored exactly again.
With the relevance factor r, a MAP-adapted mean moves by at most step / (2 (occupancy + r)), in units of σ.
"""

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32, Int32, StateDict
from voxkin.models.packed import PackedGmmStats

OCCUPANCY_STEP = 1 / 256  # in frames; stored voiceprints depend on it
OVERFLOW_BIAS = 128  # makes small overflows positive, so that their high bytes are zero


def quantize_stats(stats: PackedGmmStats, step: float) -> StateDict:
    """Return the arrays to store for `stats`, which have no variances. `step` is in σ · frames."""
    occupancy_units = np.rint(stats.occupancy / OCCUPANCY_STEP).astype(np.int32)
    order = _sort_by_occupancy(occupancy_units)
    scales = stats.occupancy[order, None].astype(np.float64) / step
    sums = np.rint(stats.mean_offsets[order] * scales).astype(np.int32)
    low_bytes = sums.astype(np.int8)
    overflows = (sums - low_bytes) // 256
    overflow_rows = np.flatnonzero(overflows.any(axis=1)).astype(np.int32)
    return {
        "index_deltas": _split_bytes(np.diff(stats.gaussian_indices, prepend=0)),
        "occupancy_units": _split_bytes(occupancy_units),
        "sums": low_bytes,
        "overflow_rows": overflow_rows,
        "overflows": _split_bytes(overflows[overflow_rows] + OVERFLOW_BIAS),
        "constants": np.array([step, stats.log_likelihood]),
    }


def dequantize_stats(state: StateDict) -> PackedGmmStats:
    """Invert `quantize_stats`, up to the rounding."""
    step, log_likelihood = state["constants"].tolist()
    occupancy_units = _join_bytes(state["occupancy_units"])
    occupancy: Float32 = (occupancy_units * OCCUPANCY_STEP).astype(np.float32)
    order = _sort_by_occupancy(occupancy_units)
    sorted_rows = np.empty_like(order)
    sorted_rows[order] = np.arange(len(order))
    mean_offsets = state["sums"].take(sorted_rows, axis=0).astype(np.float32)
    mean_offsets[order[state["overflow_rows"]]] += 256 * (_join_bytes(state["overflows"]) - OVERFLOW_BIAS)
    mean_offsets *= (np.float32(step) / occupancy)[:, None]
    return PackedGmmStats(
        gaussian_indices=_join_bytes(state["index_deltas"]).cumsum(dtype=np.int32),
        occupancy=occupancy,
        mean_offsets=mean_offsets,
        variance_ratios=np.zeros((len(occupancy), 0), np.float16),
        log_likelihood=log_likelihood,
    )


def _sort_by_occupancy(occupancy_units: Int32) -> NDArray[np.intp]:
    """Return the stored order of the rows. Neighbors then have similar magnitudes, and share a code table."""
    # NumPy sorts 16-bit keys in linear time.
    return np.argsort(np.minimum(occupancy_units, np.iinfo(np.uint16).max).astype(np.uint16), kind="stable")


def _split_bytes(values: NDArray[np.integer]) -> NDArray[np.uint8]:
    """Return the int32 `values` as (4, *shape) bytes. The high bytes of small values form runs of zeros."""
    return np.moveaxis(values.astype("<i4")[..., None].view(np.uint8), -1, 0)


def _join_bytes(planes: NDArray[np.uint8]) -> Int32:
    """Invert `_split_bytes`."""
    return planes.reshape(4, -1).T.copy().view("<i4").reshape(planes.shape[1:])
