"""Raising a calibration's thresholds until they also hold for held-out impostors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxkin.arrays import Float64
from voxkin.scoring.calibration import DEFAULT_TARGET_FAR, Calibration, LabeledTrials
from voxkin.scoring.thresholds import build_threshold_table, far_to_threshold

MIN_MARGIN = 1e-6  # an LLR that equals the threshold is accepted


def compute_impostor_llrs(calibration: Calibration, trial_set: LabeledTrials) -> Float64:
    """Return the LLRs of the same-sex impostor trials whose condition is calibrated."""
    llrs = calibration.compute_llrs(trial_set.measurements)
    return np.asarray(llrs[~trial_set.is_target & ~trial_set.is_cross_sex & ~np.isnan(llrs)])


def raise_thresholds(calibration: Calibration, trial_sets: Sequence[LabeledTrials]) -> Calibration:
    """Return `calibration` with a FAR of at most `DEFAULT_TARGET_FAR` on each set. Thresholds only rise."""
    all_llrs = [compute_impostor_llrs(calibration, trial_set) for trial_set in trial_sets]
    impostor_sets = [llrs for llrs in all_llrs if len(llrs)]
    if not impostor_sets:
        return calibration
    table = np.maximum(calibration.table, build_threshold_table(impostor_sets))
    # The table smooths the tail, so the counted rate can still be too high.
    quantiles = [np.quantile(llrs, 1 - DEFAULT_TARGET_FAR, method="higher") for llrs in impostor_sets]
    table += max(max(quantiles) + MIN_MARGIN - far_to_threshold(DEFAULT_TARGET_FAR, table), 0)
    return replace(calibration, table=table, threshold=far_to_threshold(DEFAULT_TARGET_FAR, table))
