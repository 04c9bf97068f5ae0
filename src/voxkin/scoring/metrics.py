"""Error rates and costs (Neiberg 2.4, 4.4). A score equal to the threshold is accepted (eq. 2.1)."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float64
from voxkin.errors import InputError


@dataclass(frozen=True)
class Costs:
    """An application's target prior, and its costs of a false reject (`miss`) and a false accept."""

    prior: float = 0.01
    miss: float = 1
    false_accept: float = 1

    def __post_init__(self) -> None:
        if not (0 < self.prior < 1 and 0 < self.miss < math.inf and 0 < self.false_accept < math.inf):
            raise InputError(
                "the prior must be between 0 and 1, and the costs above 0 and finite; "
                f"got prior={self.prior}, miss={self.miss}, false_accept={self.false_accept}."
            )

    @property
    def threshold(self) -> float:
        """The Bayes threshold: the LLR at which accepting and rejecting have the same expected cost."""
        return math.log(self.false_accept * (1 - self.prior) / (self.miss * self.prior))

    def compute_dcf(self, false_accept_rates: ArrayLike, false_reject_rates: ArrayLike) -> Float64:
        """Return the detection cost, divided by the lower cost of always accepting and always rejecting."""
        miss_weight = self.miss * self.prior
        false_accept_weight = self.false_accept * (1 - self.prior)
        miss_cost = miss_weight * np.asarray(false_reject_rates)
        false_accept_cost = false_accept_weight * np.asarray(false_accept_rates)
        return np.asarray((miss_cost + false_accept_cost) / min(miss_weight, false_accept_weight))


DEFAULT_COSTS = Costs()


class ErrorCurve:
    """The false accept rate (FAR) and false reject rate (FRR), as fractions, at each corner of the ROC.

    The corners are at each distinct target score and just above it, so millions of non-target scores need
    only one sort. The first corner accepts every trial, and the last rejects every trial.
    """

    def __init__(self, targets: ArrayLike, nontargets: ArrayLike) -> None:
        self.targets = _sort_scores(targets, "targets")
        self.nontargets = _sort_scores(nontargets, "nontargets")
        is_distinct = np.append(True, self.targets[1:] != self.targets[:-1])
        distinct_scores = self.targets[is_distinct]
        corners = np.column_stack([distinct_scores, np.nextafter(distinct_scores, np.inf)]).ravel()
        self.thresholds = np.r_[-np.inf, corners, np.inf]
        self.false_accept_rates, self.false_reject_rates = self.compute_error_rates(self.thresholds)

    def compute_error_rates(self, threshold: ArrayLike) -> tuple[Float64, Float64]:
        """Return the FAR and the FRR, each with the shape of `threshold`."""
        thresholds = np.asarray(threshold)
        true_reject_rates = np.searchsorted(self.nontargets, thresholds) / len(self.nontargets)
        false_reject_rates = np.searchsorted(self.targets, thresholds) / len(self.targets)
        return np.asarray(1 - true_reject_rates), np.asarray(false_reject_rates)

    def eer(self) -> float:
        """Return the equal error rate, interpolated linearly between corners."""
        return interpolate_eer(self.false_accept_rates, self.false_reject_rates)

    def find_eer_threshold(self) -> float:
        """Return the threshold at which the FAR and the FRR are closest."""
        false_accept_count = int(self.eer() * len(self.nontargets))
        boundary_scores = self.nontargets[::-1][false_accept_count : false_accept_count + 2]
        candidates = np.r_[self.thresholds[1:-1], boundary_scores, np.nextafter(boundary_scores, np.inf)]
        false_accept_rates, false_reject_rates = self.compute_error_rates(candidates)
        return float(candidates[np.abs(false_accept_rates - false_reject_rates).argmin()])

    def min_dcf(self, costs: Costs) -> float:
        """Return the normalized detection cost at the best threshold."""
        return float(costs.compute_dcf(self.false_accept_rates, self.false_reject_rates).min())

    def actual_dcf(self, costs: Costs) -> float:
        """Return the normalized detection cost at the Bayes threshold, which treats the scores as LLRs."""
        return float(costs.compute_dcf(*self.compute_error_rates(costs.threshold)))

    @cached_property
    def hull(self) -> tuple[Float64, Float64]:
        """The fractions of targets and of non-targets on each edge of the ROC's convex hull."""
        from scipy.optimize import isotonic_regression  # slow to import, and verification does not need it

        target_mass = np.diff(self.false_reject_rates)
        nontarget_mass = -np.diff(self.false_accept_rates)
        has_trials = target_mass + nontarget_mass > 0
        target_mass = target_mass[has_trials]
        nontarget_mass = nontarget_mass[has_trials]
        total_mass = target_mass + nontarget_mass
        edge_starts = isotonic_regression(target_mass / total_mass, weights=total_mass).blocks[:-1]
        return np.add.reduceat(target_mass, edge_starts), np.add.reduceat(nontarget_mass, edge_starts)

    def hull_eer(self) -> float:
        """Return the ROCCH-EER, which BOSARIS and llreval report. It is never above `eer`."""
        target_mass, nontarget_mass = self.hull
        return interpolate_eer(1 - np.r_[0, nontarget_mass.cumsum()], np.r_[0, target_mass.cumsum()])

    def cllr(self) -> float:
        """Return ½ [mean log₂(1 + e^−s) over targets + mean log₂(1 + e^s) over non-targets], in bits."""
        return float(compute_log_cost(-self.targets).mean() + compute_log_cost(self.nontargets).mean()) / 2

    def min_cllr(self) -> float:
        """Return the Cllr after the best monotonic calibration, in bits."""
        target_mass, nontarget_mass = self.hull
        has_both_classes = (target_mass > 0) & (nontarget_mass > 0)
        target_mass = target_mass[has_both_classes]
        nontarget_mass = nontarget_mass[has_both_classes]
        target_cost = target_mass @ np.log2(1 + nontarget_mass / target_mass)
        nontarget_cost = nontarget_mass @ np.log2(1 + target_mass / nontarget_mass)
        return float(target_cost + nontarget_cost) / 2


def compute_log_cost(scores: Float64) -> Float64:
    """Return log₂(1 + e^s) for each score s, without overflow."""
    costs = np.abs(scores)  # updated in place, because there may be millions of scores
    np.negative(costs, out=costs)
    np.exp(costs, out=costs)
    np.log1p(costs, out=costs)
    np.add(costs, scores, out=costs, where=scores > 0)
    costs /= math.log(2)
    return costs


def interpolate_eer(false_accept_rates: Float64, false_reject_rates: Float64) -> float:
    """Return the rate at which FAR equals FRR, given both at ascending thresholds."""
    return float(np.interp(0, false_reject_rates - false_accept_rates, false_reject_rates))


def equal_error_rate(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return the EER of target and non-target scores, as a fraction."""
    return ErrorCurve(targets, nontargets).eer()


def compute_min_measurable_rate(
    trial_count: int, relative_error: float = 0.3, normal_quantile: float = 1.65
) -> float:
    """Return the lowest error rate that `trial_count` independent trials measure to ± `relative_error`.

    This is eq. 4.1. The default `normal_quantile` gives 90 % confidence.
    """
    return 1 / (trial_count * (relative_error / normal_quantile) ** 2 + 1)


def _sort_scores(scores: ArrayLike, parameter_name: str) -> Float64:
    sorted_scores = np.sort(np.asarray(scores, dtype=np.float64), axis=None)
    # Sorting moves infinities and NaNs to the ends.
    if not len(sorted_scores) or not np.isfinite(sorted_scores[[0, -1]]).all():
        raise InputError(
            "error rates need finite scores of both target and non-target trials, "
            f"but {parameter_name} is empty or not finite."
        )
    return sorted_scores
