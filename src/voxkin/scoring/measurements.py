"""What a model measures about each trial: the input to calibration."""

from typing import NamedTuple, Self

import numpy as np

from voxkin.arrays import Float64


class TrialMeasurements(NamedTuple):
    """Subsystem scores, then quality measures of shape (trials,).

    Workflows slice, concatenate and cache measurements as one matrix with a row for each trial. Its columns
    are the subsystem scores, then the other fields in order. Only this class depends on that layout, and no
    model file stores it, so a new quality measure is a new field.
    """

    scores: Float64  # (trials, subsystems): NaN where a subsystem did not score the trial
    test_seconds: Float64  # of speech
    enrollment_seconds: Float64
    test_snr_db: Float64
    enrollment_snr_db: Float64
    narrowband_sides: Float64  # 0, 1 or 2: how many of test and enrollment lack a band that the model needs
    is_mixed_bandwidth: Float64  # 1 if exactly one side is wideband, whatever the model needs
    has_prompt: Float64  # 0 or 1
    is_test_band_limited: Float64  # 1 if a wideband trial's test lacks the top of the upper band

    @classmethod
    def from_matrix(cls, matrix: Float64) -> Self:
        """Return views of the columns of `matrix`, without copying."""
        subsystem_count = matrix.shape[1] - (len(cls._fields) - 1)
        return cls(matrix[:, :subsystem_count], *matrix[:, subsystem_count:].T)

    def to_matrix(self) -> Float64:
        return np.column_stack(self)
