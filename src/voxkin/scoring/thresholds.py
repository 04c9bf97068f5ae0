"""Thresholds for a target false accept rate (FAR), estimated from impostor scores (Neiberg 2.5)."""

from collections.abc import Sequence

import numpy as np
import scipy

from voxkin.arrays import Float64, Int32

FAR_GRID = np.geomspace(1e-9, 0.5, 175)
MIN_ERROR_COUNT = 30  # this many errors measure a rate to ± 30 % (eq. 4.1)
MIN_TAIL_SCALE = 1e-3
MIN_TAIL_TRIAL_COUNT = 500  # in fewer trials, the highest scores are not yet the tail
PRIOR_TRIAL_COUNT = 50  # the weight of the pooled moments in each speaker's moments


def build_threshold_table(impostor_sets: Sequence[Float64], real_trial_count: int | None = None) -> Float64:
    """Return, for each rate in `FAR_GRID`, the lowest threshold that meets it on every set of scores.

    Beyond a set's `MIN_ERROR_COUNT` highest scores its tail is modeled as exponential, which is conservative
    for near-Gaussian scores. A small set counts only at rates that it can measure, unless it has
    `real_trial_count` scores: the size of the largest set that is not simulated, by default of any set.
    """
    min_trial_count = min(MIN_TAIL_TRIAL_COUNT, real_trial_count or max(map(len, impostor_sets)))
    tables = [_estimate_thresholds(scores, len(scores) >= min_trial_count) for scores in impostor_sets]
    return np.asarray(np.max(tables, axis=0))


def _estimate_thresholds(impostor_scores: Float64, extrapolate: bool) -> Float64:
    tail_count = min(MIN_ERROR_COUNT, len(impostor_scores) // 2)
    tail_scores = np.sort(impostor_scores)[-tail_count - 1 :]
    tail_far = max(tail_count, 1) / len(impostor_scores)
    tail_scale = max(np.mean(tail_scores - tail_scores[0]), MIN_TAIL_SCALE)
    empirical_thresholds = np.quantile(impostor_scores, 1 - np.maximum(FAR_GRID, min(tail_far, 0.5)))
    if not extrapolate:
        return np.asarray(empirical_thresholds)
    return np.asarray(empirical_thresholds + tail_scale * np.log(np.maximum(tail_far / FAR_GRID, 1)))


def far_to_threshold(target_far: float, table: Float64) -> float:
    """Interpolate a table from `build_threshold_table` at `target_far`."""
    return float(np.interp(np.log(target_far), np.log(FAR_GRID), table))


def threshold_to_far(threshold: float, table: Float64) -> float:
    """Invert `far_to_threshold`."""
    return float(np.interp(-threshold, -table, FAR_GRID))


def estimate_speaker_offsets(scores: Float64, model_indices: Int32, target_far: float) -> Float64:
    """Return each model's offset from the global threshold, given the scores of non-target trials.

    Each model's scores are modeled as Gaussian, with moments shrunk toward the pooled moments. A constant is
    then added to all offsets, so that the pooled FAR equals that of the global threshold.
    """
    counts = np.bincount(model_indices) + PRIOR_TRIAL_COUNT
    means = (np.bincount(model_indices, scores) + PRIOR_TRIAL_COUNT * scores.mean()) / counts
    squared_errors = (scores - means[model_indices]) ** 2
    variances = (
        np.bincount(model_indices, squared_errors) + PRIOR_TRIAL_COUNT * squared_errors.mean()
    ) / counts
    model_thresholds = means - scipy.special.ndtri(target_far) * np.sqrt(variances)
    correction = np.quantile(scores - model_thresholds[model_indices], 1 - target_far)
    global_threshold = np.quantile(scores, 1 - target_far)
    return np.asarray(model_thresholds + correction - global_threshold)
