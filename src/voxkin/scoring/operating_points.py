"""Thresholds that a trial list suggests, each with the error rates that it gives on that list."""

import math
from dataclasses import dataclass

import numpy as np

from voxkin.scoring.metrics import Costs, ErrorCurve

COMMON_FARS = (0.1, 0.05, 0.01, 0.001, 0.0001)
SIGNIFICANT_DIGIT_COUNTS = range(3, 18)  # 17 digits represent any float64


@dataclass(frozen=True)
class OperatingPoint:
    """The error rates of accepting each score at or above `threshold`.

    `criterion` is what selected the threshold: `eer`, `min_dcf`, or `far` with a `target_far`.
    """

    criterion: str
    target_far: float | None
    threshold: float
    false_accept_rate: float
    false_reject_rate: float


def find_operating_points(curve: ErrorCurve, costs: Costs) -> list[OperatingPoint]:
    """Return the points of the EER, the minimum DCF, and each common FAR that allows one false accept."""
    detection_costs = costs.compute_dcf(curve.false_accept_rates, curve.false_reject_rates)
    points = [
        _build_point(curve, "eer", None, curve.find_eer_threshold()),
        _build_point(curve, "min_dcf", None, curve.thresholds[detection_costs.argmin()]),
    ]
    for target_far in COMMON_FARS:
        max_error_count = len(curve.nontargets) // round(1 / target_far)
        if max_error_count:
            highest_rejected_score = curve.nontargets[-max_error_count - 1]
            points.append(
                _build_point(curve, "far", target_far, np.nextafter(highest_rejected_score, np.inf))
            )
    return points


def _build_point(
    curve: ErrorCurve, criterion: str, target_far: float | None, exact_threshold: float
) -> OperatingPoint:
    threshold = _round_threshold(curve, exact_threshold)
    false_accept_rate, false_reject_rate = curve.compute_error_rates(threshold)
    return OperatingPoint(
        criterion, target_far, threshold, float(false_accept_rate), float(false_reject_rate)
    )


def _round_threshold(curve: ErrorCurve, threshold: float) -> float:
    """Return a short decimal that makes the same decisions as `threshold`, whatever the scores' scale."""
    highest_rejected = -math.inf
    lowest_accepted = math.inf
    for scores in (curve.targets, curve.nontargets):
        index = np.searchsorted(scores, threshold)
        if index > 0:
            highest_rejected = max(highest_rejected, float(scores[index - 1]))
        if index < len(scores):
            lowest_accepted = min(lowest_accepted, float(scores[index]))
    if math.isinf(highest_rejected):
        highest_rejected = lowest_accepted - (abs(lowest_accepted) / 10 or 1)
    if math.isinf(lowest_accepted):
        lowest_accepted = highest_rejected + (abs(highest_rejected) / 10 or 1)

    midpoint = highest_rejected / 2 + lowest_accepted / 2
    for digit_count in SIGNIFICANT_DIGIT_COUNTS:
        rounded = float(f"{midpoint:.{digit_count}g}")
        if highest_rejected < rounded <= lowest_accepted:
            return rounded
    return lowest_accepted
