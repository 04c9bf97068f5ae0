"""The named inputs of the calibration's logistic regression, and the conditions that select its weights.

Model files store weights and condition codes by position. Append to the two tables, and never reorder them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float64, Int64, Mask
from voxkin.scoring.measurements import TrialMeasurements

# The speech durations at which an LLR is halved.
HALF_TEST_SECONDS = 1.0
HALF_ENROLLMENT_SECONDS = 2.0
SHARED_NOISE_SNR_DB = (10, 32)
# With pooled conditions, longer speech counts as speech of these typical durations.
MAX_POOLED_TEST_SECONDS = 3
MAX_POOLED_ENROLLMENT_SECONDS = 15


class CalibrationFeature(NamedTuple):
    """A function from measurements to (trials,), and the L2 penalty on its weight.

    The penalty is `ridge + small_sample_ridge / target_count`. The defaults suit a feature that is centered
    and varies by less than 1. A feature that `scales_scores` is multiplied by each subsystem's score, and so
    has one weight for each subsystem.
    """

    compute: Callable[[TrialMeasurements], Float64]
    ridge: float = 1e-3
    small_sample_ridge: float = 0.3
    scales_scores: bool = False


def compute_bias(measurements: TrialMeasurements) -> Float64:
    return np.ones(len(measurements.scores))


def compute_test_duration(measurements: TrialMeasurements) -> Float64:
    """Return the test's reliability, centered on a typical value."""
    return _compute_test_reliability(measurements) - 0.7


def compute_enrollment_duration(measurements: TrialMeasurements) -> Float64:
    """Return the enrollment's reliability, centered on a typical value."""
    return _compute_enrollment_reliability(measurements) - 0.85


def compute_min_snr(measurements: TrialMeasurements) -> Float64:
    """Return the lower of the two SNRs, with 10 to 40 dB mapped to −0.5 to 0.5."""
    min_snr_db = np.minimum(measurements.test_snr_db, measurements.enrollment_snr_db)
    return np.asarray((np.clip(min_snr_db, 10, 40) - 25) / 30)


def compute_shared_noise(measurements: TrialMeasurements) -> Float64:
    """Return 0 if either side is clean, rising to 1 as both become noisy.

    Only then can the two sides share a noise, which raises impostors' scores in some subsystems.
    """
    max_snr_db = np.maximum(measurements.test_snr_db, measurements.enrollment_snr_db)
    return np.interp(max_snr_db, SHARED_NOISE_SNR_DB, (1, 0))


def get_band_limit(measurements: TrialMeasurements) -> Float64:
    """Return 1 if the test lacks the top of the upper band, which lowers the scores of some subsystems."""
    return measurements.is_test_band_limited


CALIBRATION_FEATURES: dict[str, CalibrationFeature] = {
    "bias": CalibrationFeature(compute_bias, ridge=0, small_sample_ridge=1e-3),
    "test_duration": CalibrationFeature(compute_test_duration),
    "enrollment_duration": CalibrationFeature(compute_enrollment_duration),
    "min_snr": CalibrationFeature(compute_min_snr),
    "shared_noise": CalibrationFeature(compute_shared_noise, ridge=1e-5, small_sample_ridge=0.01),
    "shared_noise_scores": CalibrationFeature(compute_shared_noise, 1e-4, 0.05, scales_scores=True),
    "band_limit": CalibrationFeature(get_band_limit, small_sample_ridge=0.01),
    # With a weaker penalty, impostors score higher through a codec than without it.
    "band_limit_scores": CalibrationFeature(get_band_limit, 1e-2, 0.05, scales_scores=True),
}

# A trial for which a new flag is true gets a new condition code, which older calibrations do not cover.
CONDITION_FLAGS: dict[str, Callable[[TrialMeasurements], Mask]] = {
    "one_side_narrowband": lambda measurements: measurements.narrowband_sides == 1,
    "both_sides_narrowband": lambda measurements: measurements.narrowband_sides == 2,
    "mixed_bandwidth": lambda measurements: measurements.is_mixed_bandwidth == 1,
}


def pool_conditions(measurements: TrialMeasurements) -> TrialMeasurements:
    """Hide the bandwidth, the noise and long durations, so that none of them can lower the required score.

    A calibration learns from its own corpus that clean, wideband or long recordings have low impostor scores.
    That is false for speakers who share an accent or a microphone: they score as if they shared a telephone.
    """
    zeros = np.zeros(len(measurements.scores))
    clean_snr_db = zeros + SHARED_NOISE_SNR_DB[1]
    # A short test's noise attenuates a cosine by the square root of its reliability. A longer test's score is
    # attenuated likewise, or similar voices would pass by talking for longer.
    long_test = measurements._replace(
        test_seconds=np.maximum(measurements.test_seconds, MAX_POOLED_TEST_SECONDS)
    )
    typical_test = measurements._replace(test_seconds=zeros + MAX_POOLED_TEST_SECONDS)
    attenuation = np.sqrt(_compute_test_reliability(typical_test) / _compute_test_reliability(long_test))
    return measurements._replace(
        scores=measurements.scores * attenuation[:, None],
        test_seconds=np.minimum(measurements.test_seconds, MAX_POOLED_TEST_SECONDS),
        enrollment_seconds=np.minimum(measurements.enrollment_seconds, MAX_POOLED_ENROLLMENT_SECONDS),
        test_snr_db=clean_snr_db,
        enrollment_snr_db=clean_snr_db,
        narrowband_sides=zeros,
        is_mixed_bandwidth=zeros,
        is_test_band_limited=zeros,
    )


def compute_calibration_features(measurements: TrialMeasurements) -> Float64:
    """Return the subsystem scores, then `CALIBRATION_FEATURES`, with shape (trials, weights).

    Each row is scaled by the reliability of both sides, so the LLR goes to zero with the speech duration.
    """
    scores = np.nan_to_num(measurements.scores)
    features = [
        feature.compute(measurements)[:, None] * (scores if feature.scales_scores else 1)
        for feature in CALIBRATION_FEATURES.values()
    ]
    reliability = _compute_test_reliability(measurements) * _compute_enrollment_reliability(measurements)
    return np.asarray(np.column_stack([scores, *features]) * reliability[:, None])


def compute_condition_codes(measurements: TrialMeasurements) -> Int64:
    """Return a bit field for each trial. Each distinct value has its own calibration weights.

    From the lowest bit: whether there is a prompt, whether each subsystem scored, then `CONDITION_FLAGS`.
    """
    has_score = ~np.isnan(measurements.scores)
    flags = [compute_flag(measurements) for compute_flag in CONDITION_FLAGS.values()]
    bits = np.column_stack([measurements.has_prompt > 0, has_score, *flags])
    bit_values = 1 << np.arange(bits.shape[1])
    return np.asarray(bits @ bit_values)


def _compute_test_reliability(measurements: TrialMeasurements) -> Float64:
    return measurements.test_seconds / (measurements.test_seconds + HALF_TEST_SECONDS)


def _compute_enrollment_reliability(measurements: TrialMeasurements) -> Float64:
    return measurements.enrollment_seconds / (measurements.enrollment_seconds + HALF_ENROLLMENT_SECONDS)
