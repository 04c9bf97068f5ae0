"""Bootstrap confidence intervals. Speakers are resampled, because one speaker's trials are correlated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64
from voxkin.scoring.metrics import compute_log_cost, interpolate_eer
from voxkin.trials import Trials

NUM_RESAMPLES = 200
MAX_TRIALS_PER_CLASS = 200_000  # above this, the number of speakers sets the interval's width
CONFIDENCE_QUANTILES = (0.05, 0.95)
Interval = tuple[float, float]


class _RankedScores(NamedTuple):
    """One system's scores as indices into its sorted distinct scores, with the Cllr costs of each."""

    target_ranks: NDArray[np.intp]
    nontarget_ranks: NDArray[np.intp]
    target_costs: Float64
    nontarget_costs: Float64


def bootstrap_metrics(trials: Trials, system_scores: Sequence[Float64]) -> Float64:
    """Return each system's EER and Cllr on the same resamples, with shape (systems, 2, resamples).

    A resample draws speakers with replacement. A target trial is weighted by the number of times that its
    speaker was drawn, and a non-target trial by the product of those numbers for its two speakers.
    """
    rng = np.random.default_rng(0)
    target_indices = _limit_trial_count(np.flatnonzero(trials.is_target), rng)
    nontarget_indices = _limit_trial_count(np.flatnonzero(~trials.is_target), rng)
    ranked_systems = [_rank_scores(scores, target_indices, nontarget_indices) for scores in system_scores]

    speaker_ids, claimed_speakers, test_speakers = trials.speakers
    speaker_count = len(speaker_ids)
    target_speakers = claimed_speakers[target_indices]
    impersonated_speakers = claimed_speakers[nontarget_indices]
    impostor_speakers = test_speakers[nontarget_indices]

    results = []
    for _ in range(NUM_RESAMPLES):
        draw_counts = np.bincount(rng.integers(speaker_count, size=speaker_count), minlength=speaker_count)
        target_weights = draw_counts[target_speakers]
        nontarget_weights = draw_counts[impersonated_speakers] * draw_counts[impostor_speakers]
        if target_weights.any() and nontarget_weights.any():
            results.append(
                [
                    _compute_eer_and_cllr(ranked, target_weights, nontarget_weights)
                    for ranked in ranked_systems
                ]
            )
    return np.array(results).reshape(-1, len(system_scores), 2).transpose(1, 2, 0)


def compute_confidence_interval(samples: Float64) -> Interval | None:
    """Return the interval that holds the central 90 % of `samples`, or None if there are none."""
    if not len(samples):
        return None
    low, high = np.quantile(samples, CONFIDENCE_QUANTILES)
    return float(low), float(high)


def _limit_trial_count(indices: NDArray[np.intp], rng: np.random.Generator) -> NDArray[np.intp]:
    if len(indices) <= MAX_TRIALS_PER_CLASS:
        return indices
    return rng.choice(indices, MAX_TRIALS_PER_CLASS)


def _rank_scores(
    scores: Float64, target_indices: NDArray[np.intp], nontarget_indices: NDArray[np.intp]
) -> _RankedScores:
    distinct_scores, ranks = np.unique(scores[np.r_[target_indices, nontarget_indices]], return_inverse=True)
    return _RankedScores(
        target_ranks=ranks[: len(target_indices)],
        nontarget_ranks=ranks[len(target_indices) :],
        target_costs=compute_log_cost(-distinct_scores),
        nontarget_costs=compute_log_cost(distinct_scores),
    )


def _compute_eer_and_cllr(
    ranked: _RankedScores, target_weights: NDArray[np.intp], nontarget_weights: NDArray[np.intp]
) -> tuple[float, float]:
    rank_count = len(ranked.target_costs)
    target_mass = np.bincount(ranked.target_ranks, target_weights, rank_count) / target_weights.sum()
    nontarget_mass = (
        np.bincount(ranked.nontarget_ranks, nontarget_weights, rank_count) / nontarget_weights.sum()
    )
    eer = interpolate_eer(1 - np.r_[0, nontarget_mass.cumsum()], np.r_[0, target_mass.cumsum()])
    target_cost = (target_mass * ranked.target_costs).sum()
    nontarget_cost = (nontarget_mass * ranked.nontarget_costs).sum()
    return eer, float(target_cost + nontarget_cost) / 2
