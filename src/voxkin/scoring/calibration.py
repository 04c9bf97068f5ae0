"""Calibration and fusion: from a trial's measurements to one log-likelihood ratio (LLR), and a threshold."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from voxkin.arrays import Float64, Int64, Mask, StateDict, array_to_text, text_to_array
from voxkin.errors import InputError
from voxkin.scoring.calibration_features import (
    CALIBRATION_FEATURES,
    compute_calibration_features,
    compute_condition_codes,
    pool_conditions,
)
from voxkin.scoring.logistic import fit_llr
from voxkin.scoring.measurements import TrialMeasurements
from voxkin.scoring.metrics import Costs, compute_min_measurable_rate
from voxkin.scoring.thresholds import FAR_GRID, build_threshold_table, far_to_threshold

TARGET_PRIOR = 0.3  # of the logistic regression
SCORE_RIDGE = 0.02  # multiplied by the score's variance, and divided by the number of target trials
MIN_TARGET_TRIALS = 10
MIN_NONTARGET_TRIALS = 50
DEFAULT_TARGET_FAR = 0.01
BLOCK_TRIALS = 1 << 13  # their features stay in the CPU cache
# A pooled threshold rests on a few simulated channels, and real corpora measured up to 3 times their FAR.
POOLED_FAR_FACTOR = 0.5
# Speakers can share an accent as well as a telephone. Taking this from the LLR halves their FAR again.
POOLED_NARROWBAND_PENALTY = math.log(2)
TOO_FEW_TRIALS_MESSAGE = (
    f"calibration needs {MIN_TARGET_TRIALS} target and {MIN_NONTARGET_TRIALS} non-target trials with speech, "
    "and many more to be accurate. Add trials."
)


class LabeledTrials(NamedTuple):
    """One protocol's trials, with the protocol's weight in the fit."""

    measurements: Float64  # the matrix form of `TrialMeasurements`
    is_target: Mask
    is_cross_sex: Mask
    weight: float = 1
    is_simulated: bool = False  # such trials repeat recordings, so they do not count as further evidence

    @property
    def condition_codes(self) -> Int64:
        return compute_condition_codes(TrialMeasurements.from_matrix(self.measurements))

    def select_trials(self, mask: Mask) -> "LabeledTrials":
        return self._replace(
            measurements=self.measurements[mask],
            is_target=self.is_target[mask],
            is_cross_sex=self.is_cross_sex[mask],
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """A linear model for each condition, and thresholds. The field names are stored in model files."""

    weights: Mapping[int, Float64]  # by condition code
    table: Float64  # the threshold at each rate in `FAR_GRID`, for same-sex impostors
    impostor_trials: int  # the size of the largest real set from which `table` was estimated
    threshold: float
    offsets: Mapping[str, float] = field(default_factory=dict)  # added to `threshold`, by speaker name
    speakers: Sequence[str] = ()  # hashed ids of the calibration speakers
    is_pooled: bool = False  # whether measurements go through `pool_conditions`

    def compute_llrs(self, measurements: Float64) -> Float64:
        """Return a natural-log LLR for each row of `measurements`, or NaN if its condition has no weights."""
        blocks = np.split(measurements, range(BLOCK_TRIALS, len(measurements), BLOCK_TRIALS))
        return np.concatenate([self._compute_block_llrs(block) for block in blocks])

    def _compute_block_llrs(self, measurements: Float64) -> Float64:
        named_measurements = TrialMeasurements.from_matrix(measurements)
        penalties = np.zeros(len(measurements))
        if self.is_pooled:
            penalties[named_measurements.narrowband_sides == 2] = POOLED_NARROWBAND_PENALTY
            named_measurements = pool_conditions(named_measurements)
        conditions = compute_condition_codes(named_measurements)
        # Without weights of its own, a mixed-bandwidth trial takes those of the subsystems that scored it.
        matched_measurements = named_measurements._replace(is_mixed_bandwidth=np.zeros(len(measurements)))
        has_weights = np.isin(conditions, list(self.weights))
        conditions = np.where(has_weights, conditions, compute_condition_codes(matched_measurements))
        features = compute_calibration_features(named_measurements)
        llrs = np.full(len(measurements), np.nan)
        for condition, weights in self.weights.items():
            in_condition = conditions == condition
            # A stored calibration has no weights for features that were appended after it was fitted.
            llrs[in_condition] = (features[in_condition, : len(weights)] * weights).sum(axis=1)
        return np.asarray(llrs - penalties)

    def get_threshold(self, operating_point: float | Costs) -> float:
        """Return the threshold for a target FAR (a fraction), or the Bayes threshold for `Costs`."""
        if isinstance(operating_point, Costs):
            return operating_point.threshold
        validate_operating_point(operating_point)
        return far_to_threshold(operating_point, self.table)

    def get_extrapolation_warning(self, target_far: float) -> str | None:
        """Return a warning if there were too few impostor trials to measure `target_far`."""
        min_measurable_far = compute_min_measurable_rate(self.impostor_trials)
        if target_far >= min_measurable_far:
            return None
        return (
            f"{self.impostor_trials:,} impostor trials cannot measure a false accept rate below "
            f"{min_measurable_far:.2g}, so the threshold for {target_far:.2g} is extrapolated. "
            "Calibrate on more trials."
        )

    def to_state_dict(self) -> StateDict:
        fields = {
            **vars(self),
            "table": self.table.tolist(),
            "weights": {condition: weights.tolist() for condition, weights in self.weights.items()},
        }
        return {"json": text_to_array(json.dumps(fields, sort_keys=True))}

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> Self:
        fields = json.loads(array_to_text(state_dict["json"]))
        fields["table"] = np.array(fields["table"])
        fields["weights"] = {
            int(condition): np.array(values) for condition, values in fields["weights"].items()
        }
        return cls(**fields)


def validate_operating_point(operating_point: float | Costs) -> None:
    if not isinstance(operating_point, Costs) and not FAR_GRID[0] <= operating_point <= FAR_GRID[-1]:
        raise InputError(
            f"{operating_point:g} is not a false-accept rate. Give a fraction up to 0.5, such as 0.01."
        )


def validate_trial_counts(is_target: Mask) -> None:
    if not _has_enough_trials(is_target):
        raise InputError(TOO_FEW_TRIALS_MESSAGE)


def fit_calibration(trial_sets: Sequence[LabeledTrials], *, is_pooled: bool = False) -> Calibration:
    """Fit weights for each condition that has enough trials, and thresholds for same-sex impostors.

    Each set contributes in proportion to its `weight`, regardless of its number of trials. With
    `is_pooled`, all bandwidths and noise levels share one set of weights, and the thresholds have a margin.
    """
    if is_pooled:
        pooled_sets = [
            trial_set._replace(
                measurements=pool_conditions(
                    TrialMeasurements.from_matrix(trial_set.measurements)
                ).to_matrix()
            )
            for trial_set in trial_sets
        ]
        calibration = fit_calibration(pooled_sets)
        table = np.array([far_to_threshold(POOLED_FAR_FACTOR * far, calibration.table) for far in FAR_GRID])
        threshold = far_to_threshold(DEFAULT_TARGET_FAR, table)
        return replace(calibration, table=table, threshold=threshold, is_pooled=True)
    weights = _fit_condition_weights(trial_sets)
    without_thresholds = Calibration(weights, table=FAR_GRID, impostor_trials=0, threshold=0)

    impostor_sets = []
    impostor_trials = 0
    for trial_set in trial_sets:
        llrs = without_thresholds.compute_llrs(trial_set.measurements)
        impostor_llrs = llrs[~trial_set.is_target & ~trial_set.is_cross_sex & ~np.isnan(llrs)]
        if len(impostor_llrs) >= MIN_NONTARGET_TRIALS:
            impostor_sets.append(impostor_llrs)
            if not trial_set.is_simulated:
                impostor_trials = max(impostor_trials, len(impostor_llrs))
    if not impostor_trials:
        raise InputError(
            f"a threshold needs {MIN_NONTARGET_TRIALS} trials with impostors of the same sex. Add trials."
        )

    table = build_threshold_table(impostor_sets, impostor_trials)
    return Calibration(
        weights,
        table,
        impostor_trials=impostor_trials,
        threshold=far_to_threshold(DEFAULT_TARGET_FAR, table),
    )


def _fit_condition_weights(trial_sets: Sequence[LabeledTrials]) -> dict[int, Float64]:
    matrix = np.concatenate([trial_set.measurements for trial_set in trial_sets])
    is_target = np.concatenate([trial_set.is_target for trial_set in trial_sets])
    trial_weights = np.concatenate([_compute_trial_weights(trial_set) for trial_set in trial_sets])
    is_simulated = np.concatenate([np.full(len(item.is_target), item.is_simulated) for item in trial_sets])
    conditions = compute_condition_codes(TrialMeasurements.from_matrix(matrix))

    condition_weights = {}
    for condition in np.unique(conditions).tolist():
        in_condition = conditions == condition
        measurements = TrialMeasurements.from_matrix(matrix[in_condition])
        subsystem_count = measurements.scores.shape[1]
        features = compute_calibration_features(measurements)
        has_speech = features.any(axis=1)
        labels = is_target[in_condition][has_speech]
        if not _has_enough_trials(labels):
            continue
        ridge = _compute_ridge(features[has_speech, :subsystem_count], int(labels.sum()))
        score_stds = features[:, :subsystem_count].std(axis=0)
        # The features of subsystems that did not score this condition are zero, and so are their weights.
        is_used = features.any(axis=0)
        features = features[np.ix_(has_speech, is_used)]
        weights = np.zeros(len(ridge))
        weights[is_used] = fit_llr(
            features,
            labels,
            prior=TARGET_PRIOR,
            weights=trial_weights[in_condition][has_speech],
            ridge=ridge[is_used],
        )
        # Subsystems' scores differ in scale, so each weight is multiplied by its score's standard deviation.
        if weights[:subsystem_count] @ score_stds <= 0:
            if is_simulated[in_condition].all():
                continue
            raise InputError("targets score no higher than non-targets. Check the trials' labels.")
        condition_weights[condition] = weights
    if not condition_weights:
        raise InputError(TOO_FEW_TRIALS_MESSAGE)
    return condition_weights


def _compute_trial_weights(trial_set: LabeledTrials) -> Float64:
    """Return weights that sum to the set's weight over its targets, and likewise over its non-targets."""
    class_counts = np.bincount(trial_set.is_target, minlength=2)
    return np.asarray(trial_set.weight / class_counts[trial_set.is_target.astype(int)])


def _compute_ridge(score_features: Float64, target_count: int) -> Float64:
    """Return each weight's L2 penalty, which keeps the weights finite when the classes are separable."""
    score_variances = score_features.var(axis=0)
    ridges = [SCORE_RIDGE / target_count * score_variances]
    for feature in CALIBRATION_FEATURES.values():
        scale = score_variances if feature.scales_scores else np.ones(1)
        ridges.append((feature.ridge + feature.small_sample_ridge / target_count) * scale)
    return np.concatenate(ridges)


def _has_enough_trials(is_target: Mask) -> bool:
    return bool(is_target.sum() >= MIN_TARGET_TRIALS and (~is_target).sum() >= MIN_NONTARGET_TRIALS)
