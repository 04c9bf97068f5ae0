"""Estimating a threshold increase from the scores between a store's different speakers.

The highest scores are unreliable: a small store has too few, and some come from one person who is enrolled
under several names. So the estimate starts from a moderate quantile and extrapolates an exponential tail.
"""

import math
from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float64, Int64, Mask
from voxkin.scoring.thresholds import far_to_threshold

MAX_INCREASE = 3.0  # in nats, as are all LLRs here
MEASURED_FAR = 0.1  # the rate from which the tail is extrapolated
MIN_ESTIMATED_FAR = 0.01  # lower rates get this rate's increase, so they follow the model's tail
# Calibrated LLRs have a tail scale of at most 1. The excess allows for a store's easy cross-sex pairs.
TAIL_SCALE = 1.4
MAX_TAIL_RATIO = 1.5  # relative to the model's own tail, which is short if its LLRs have a narrow range
SAME_PERSON_MARGIN = 2.0  # above the model's threshold for `MIN_ESTIMATED_FAR`


class ImpostorScores(NamedTuple):
    """Trials between speakers who are enrolled under different names."""

    llrs: Float64  # (trials,)
    speaker_pairs: Int64  # (trials, 2): the indices of each trial's two speakers, in either order


def estimate_threshold_increase(scores: ImpostorScores, table: Float64, target_far: float) -> float:
    """Return how far to raise a model's threshold for `target_far`, from 0 to `MAX_INCREASE`.

    `table` is the model's threshold at each rate in `FAR_GRID`.
    """
    estimated_far = max(target_far, MIN_ESTIMATED_FAR)
    increase = estimate_store_threshold(scores, table, estimated_far) - far_to_threshold(estimated_far, table)
    return min(max(increase, 0.0), MAX_INCREASE)


def estimate_store_threshold(scores: ImpostorScores, table: Float64, target_far: float) -> float:
    """Return the threshold that `target_far` of the store's impostors exceed, or −inf if there are none."""
    same_person_llr = far_to_threshold(MIN_ESTIMATED_FAR, table) + SAME_PERSON_MARGIN
    llrs = scores.llrs[~find_same_person_trials(scores, same_person_llr)]
    if not len(llrs):
        return -math.inf
    measured_far = max(target_far, MEASURED_FAR)
    model_tail = far_to_threshold(target_far, table) - far_to_threshold(measured_far, table)
    tail = min(TAIL_SCALE * math.log(measured_far / target_far), MAX_TAIL_RATIO * model_tail)
    return float(np.quantile(llrs, 1 - measured_far)) + tail


def find_same_person_trials(scores: ImpostorScores, min_mean_llr: float) -> Mask:
    """Cluster the speakers, and return which trials are within a cluster.

    Two clusters merge if the trials between them average at least `min_mean_llr`. Single linkage would chain
    all speakers of a store with high impostor scores into one cluster, and leave no trials.
    """
    speaker_count = int(scores.speaker_pairs.max(initial=0)) + 1
    pair_codes = scores.speaker_pairs.min(axis=1) * speaker_count + scores.speaker_pairs.max(axis=1)
    distinct_codes, pair_indices, trial_counts = np.unique(
        pair_codes, return_inverse=True, return_counts=True
    )
    llr_sums = np.bincount(pair_indices, scores.llrs, minlength=len(distinct_codes))
    mean_llrs = llr_sums / trial_counts

    pair_clusters = np.stack(np.divmod(distinct_codes, speaker_count))  # (2, pairs)
    candidates = np.flatnonzero(mean_llrs >= min_mean_llr)
    for pair_index in candidates[np.argsort(-mean_llrs[candidates])]:
        first, second = pair_clusters[:, pair_index]
        if first == second:
            continue
        is_between = (pair_clusters == first).any(axis=0) & (pair_clusters == second).any(axis=0)
        if llr_sums[is_between].sum() >= min_mean_llr * trial_counts[is_between].sum():
            pair_clusters[pair_clusters == second] = first
    return np.asarray((pair_clusters[0] == pair_clusters[1])[pair_indices])
