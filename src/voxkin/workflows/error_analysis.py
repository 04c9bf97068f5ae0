"""The causes of an evaluation's errors: its verdicts by reason, and its error rates by condition."""

from collections import Counter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64, Mask
from voxkin.inference.bandwidth import count_narrowband_sides
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery, Probe
from voxkin.inference.verification import choose_outcomes, score_trials
from voxkin.scoring.breakdown import GroupErrors, Grouping, compute_group_errors, group_by_range

TEST_SECONDS_EDGES = (1, 2, 4, 8)
ENROLLMENT_SECONDS_EDGES = (8, 15, 30)
SNR_DB_EDGES = (10, 20, 30)
BANDWIDTH_LABELS = ("both wideband", "one narrowband", "both narrowband")  # by count of narrowband sides
# What evaluation needs of each verdict and its trial. A protocol can have millions of trials.
VERDICT_DTYPE = np.dtype(
    [
        ("score", "f8"),
        ("decision", "O"),
        ("reason_code", "O"),
        ("prompt_score", "f8"),  # NaN if no prompt was checked
        ("is_calibrated", "?"),
        ("test_seconds", "f8"),
        ("test_snr_db", "f8"),
        ("enrollment_seconds", "f8"),
        ("narrowband_sides", "i1"),
    ]
)

VerdictTable: TypeAlias = NDArray[np.void]  # (trials,), of `VERDICT_DTYPE`


def tabulate_verdicts(
    model: Model, threshold: float | None, probe: Probe, gallery: Gallery, rows: NDArray[np.intp]
) -> VerdictTable:
    """Return the verdicts of `Model.judge` as a table."""
    scored_trials = score_trials(model, probe, gallery, rows, threshold)
    outcomes = choose_outcomes(scored_trials)
    prompt_matches = [trial.prompt_match for trial in scored_trials.trials]
    table = np.zeros(len(rows), VERDICT_DTYPE)
    table["score"] = scored_trials.scores
    table["decision"] = np.array([outcome.decision for outcome in outcomes], object)
    table["reason_code"] = np.array([outcome.reason_code for outcome in outcomes], object)
    table["prompt_score"] = [np.nan if match is None else match.result.score for match in prompt_matches]
    table["is_calibrated"] = [value is not None for value in scored_trials.thresholds]
    table["test_seconds"] = probe.quality.speech_seconds
    table["test_snr_db"] = probe.quality.snr_db
    table["enrollment_seconds"] = gallery.speech_seconds[rows]
    table["narrowband_sides"] = count_narrowband_sides(
        probe.quality, gallery.speech_seconds[rows], gallery.wideband_seconds[rows]
    )
    return table


def count_verdicts(
    trials: VerdictTable, is_target: Mask, target_wrong_trials: VerdictTable
) -> dict[str, dict[str, dict[str, int]]]:
    """Return the number of verdicts by class of trials, then by decision, then by reason code."""
    trials_by_class = {
        "target": trials[is_target],
        "nontarget": trials[~is_target],
        "target_wrong": target_wrong_trials,
    }
    counts: dict[str, dict[str, dict[str, int]]] = {}
    for trial_class, class_trials in trials_by_class.items():
        outcomes = Counter(zip(class_trials["decision"], class_trials["reason_code"], strict=True))
        for (decision, reason_code), count in sorted(outcomes.items()):
            counts.setdefault(trial_class, {}).setdefault(decision, {})[reason_code] = count
    return counts


def compute_condition_errors(
    trials: VerdictTable, scores: Float64, is_target: Mask, is_accepted: Mask
) -> dict[str, dict[str, GroupErrors]]:
    """Return the errors by condition, then by the label of its range. Each array has shape (trials,)."""
    test_seconds = trials["test_seconds"]
    enrollment_seconds = trials["enrollment_seconds"]
    snr_db = trials["test_snr_db"]
    bandwidths = Grouping(BANDWIDTH_LABELS, trials["narrowband_sides"].astype(np.int64))
    groupings = {
        "test_seconds": group_by_range(test_seconds, TEST_SECONDS_EDGES, "s"),
        "enrollment_seconds": group_by_range(enrollment_seconds, ENROLLMENT_SECONDS_EDGES, "s"),
        "test_snr_db": _separate_no_speech(group_by_range(snr_db, SNR_DB_EDGES, "dB"), test_seconds == 0),
        "bandwidth": _separate_no_speech(bandwidths, (test_seconds == 0) | (enrollment_seconds == 0)),
    }
    return {
        condition: compute_group_errors(grouping, scores, is_target, is_accepted)
        for condition, grouping in groupings.items()
    }


def _separate_no_speech(grouping: Grouping, has_no_speech: Mask) -> Grouping:
    """A recording without speech has neither an SNR nor a bandwidth."""
    label_indices = np.where(has_no_speech, len(grouping.labels), grouping.label_indices)
    return Grouping([*grouping.labels, "no speech"], label_indices)
