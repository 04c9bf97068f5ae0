"""All metrics of one system's scores on a trial list."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64, Mask
from voxkin.scoring.bootstrap import Interval, bootstrap_metrics, compute_confidence_interval
from voxkin.scoring.metrics import Costs, ErrorCurve, compute_min_measurable_rate
from voxkin.scoring.operating_points import OperatingPoint, find_operating_points
from voxkin.scoring.speaker_errors import SpeakerErrorSummary, count_speaker_errors
from voxkin.trials import FEMALE, MALE, UNKNOWN_GENDER, Trials

DECISION_CODES = {"accept": 1, "reject": 0, "undecided": -1}


@dataclass(frozen=True)
class GroupMetrics:
    eer: float
    target_trials: int
    nontarget_trials: int


@dataclass
class Metrics:
    """The fields of `metrics.json`. Rates are fractions.

    A metric that the trials do not define, such as the EER of one class, is None.
    """

    target_trials: int
    nontarget_trials: int
    eer: float | None = None
    eer_interval: Interval | None = None
    hull_eer: float | None = None
    min_dcf: float | None = None
    actual_dcf: float | None = None
    cllr: float | None = None
    cllr_interval: Interval | None = None
    min_cllr: float | None = None
    operating_point: str | None = None  # of the next three fields: "decisions" or "eer"
    false_accepts: float | None = None  # the FAR
    false_rejects: float | None = None  # the FRR, with undecided target trials counted as rejected
    geometric_mean_error: float | None = None
    undecided: float | None = None
    least_false_accepts: float = 1  # the lowest FAR and FRR that the trial counts can measure (eq. 4.1)
    least_false_rejects: float = 1
    groups: dict[str, GroupMetrics] = field(default_factory=dict)
    menagerie: SpeakerErrorSummary | None = None  # at the EER threshold
    operating_points: list[OperatingPoint] = field(default_factory=list)  # of the scores, without checks


def compute_metrics(
    trials: Trials, scores: Float64, costs: Costs, decisions: NDArray[np.int8] | None = None
) -> tuple[Metrics, ErrorCurve | None]:
    """Return the metrics, and the error curve if both classes have trials.

    The FAR and FRR are those of `decisions`, which holds `DECISION_CODES`. They are measured at the EER
    threshold instead if `decisions` is None, or if it has no accept and at least half of it is undecided.
    """
    target_count = int(trials.is_target.sum())
    nontarget_count = len(trials) - target_count
    metrics = Metrics(
        target_count,
        nontarget_count,
        least_false_accepts=compute_min_measurable_rate(nontarget_count),
        least_false_rejects=compute_min_measurable_rate(target_count),
    )

    curve = None
    if target_count and nontarget_count:
        curve = ErrorCurve(scores[trials.is_target], scores[~trials.is_target])
        metrics.eer = curve.eer()
        metrics.hull_eer = curve.hull_eer()
        metrics.min_dcf = curve.min_dcf(costs)
        metrics.actual_dcf = curve.actual_dcf(costs)
        metrics.cllr = curve.cllr()
        metrics.min_cllr = curve.min_cllr()
        eer_samples, cllr_samples = bootstrap_metrics(trials, [scores])[0]
        metrics.eer_interval = compute_confidence_interval(eer_samples)
        metrics.cllr_interval = compute_confidence_interval(cllr_samples)
        metrics.groups = compute_gender_metrics(trials, scores)
        metrics.operating_points = find_operating_points(curve, costs)
        accepted = scores >= curve.find_eer_threshold()
        metrics.menagerie = count_speaker_errors(trials, accepted)
        _set_error_rates(metrics, "eer", accepted, trials.is_target)

    if decisions is not None:
        metrics.undecided = float(np.mean(decisions == DECISION_CODES["undecided"]))
        accepted = decisions == DECISION_CODES["accept"]
        if metrics.undecided < 0.5 or accepted.any():
            _set_error_rates(metrics, "decisions", accepted, trials.is_target)
    return metrics, curve


def compute_gender_metrics(trials: Trials, scores: Float64) -> dict[str, GroupMetrics]:
    """Return the EER of female, male and all same-sex trials, and the EER with cross-sex impostors."""
    if not trials.genders:
        return {}
    claimed_genders, test_genders = trials.get_gender_codes()
    is_same_sex = (claimed_genders == test_genders) & (claimed_genders != UNKNOWN_GENDER)
    group_masks = {
        "female": is_same_sex & (claimed_genders == FEMALE),
        "male": is_same_sex & (claimed_genders == MALE),
        "same-sex": is_same_sex,
        "cross-sex": trials.get_cross_sex_mask() | (is_same_sex & trials.is_target),
    }
    groups = {}
    for name, in_group in group_masks.items():
        targets = scores[in_group & trials.is_target]
        nontargets = scores[in_group & ~trials.is_target]
        if len(targets) and len(nontargets):
            groups[name] = GroupMetrics(ErrorCurve(targets, nontargets).eer(), len(targets), len(nontargets))
    return groups


def _set_error_rates(metrics: Metrics, operating_point: str, accepted: Mask, is_target: Mask) -> None:
    metrics.operating_point = operating_point
    if metrics.nontarget_trials:
        metrics.false_accepts = float(accepted[~is_target].mean())
    if metrics.target_trials:
        metrics.false_rejects = float(1 - accepted[is_target].mean())
    if metrics.false_accepts is not None and metrics.false_rejects is not None:
        metrics.geometric_mean_error = math.sqrt(metrics.false_accepts * metrics.false_rejects)
