"""Score normalization with impostor statistics: Z-, H-, T-, ZT-, S- and adaptive S-norm."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float64, Mask
from voxkin.scoring.scores import Scores, SegmentLevel

NormalizationMethod: TypeAlias = Literal["none", "z", "h", "t", "zt", "s", "as"]

MIN_STD = 1e-3
MIN_STD_FRACTION = 0.1  # of the utterance's mean standard deviation, so that no single segment dominates


def normalize_scores(
    raw: Scores,
    cohort: Scores | None,
    model_moments: Float64 | None,
    cohort_moments: Float64 | None,
    members: Mask | None,
    *,
    method: NormalizationMethod,
    level: SegmentLevel,
    top_n: int,
    mean_weight: float,
) -> Float64:
    """Normalize one test's scores by `method`, and return one score for each model.

    Args:
        raw: The test's scores against the claimed models.
        cohort: The test's scores against the cohort models, for "t", "zt", "s" and "as".
        model_moments: (2, models), the mean and standard deviation of each claimed model's impostor scores,
            for every method but "none" and "t".
        cohort_moments: (2, cohort), the same for the cohort models, for "zt".
        members: (models, cohort), which cohort models normalize each claimed model, or None for all.
        method: The recipe's `norm.method`.
        level: The segments that T-norm normalizes separately.
        top_n: The size of the adaptive cohort, for "as".
        mean_weight: If nonzero, "as" only subtracts this fraction of the impostor mean (`norm.shift`).
    """
    if method == "none":
        return raw.average_segments()
    if method == "t":
        assert cohort is not None
        return t_norm(raw, cohort, level, members).average_segments()

    assert model_moments is not None
    model_means, model_stds = model_moments
    z_scores = z_norm(raw, model_means, model_stds)
    if method in ("z", "h"):
        return z_scores.average_segments()

    assert cohort is not None
    if method == "zt":
        assert cohort_moments is not None
        return t_norm(z_scores, z_norm(cohort, *cohort_moments), level, members).average_segments()

    if method == "as":
        members = select_top_cohort(cohort, top_n, members)
        if mean_weight:
            return subtract_cohort_means(raw, model_means, cohort, members, mean_weight)
    t_scores = t_norm(raw, cohort, level, members)
    return (z_scores.average_segments() + t_scores.average_segments()) / 2


def z_norm(scores: Scores, means: Float64, deviations: Float64) -> Scores:
    """Return (s − μ) / σ with each model's impostor moments. H-norm passes those of the test's handset."""
    return replace(scores, values=(scores.values - means[:, None]) / deviations[:, None])


def t_norm(
    scores: Scores, cohort: Scores, level: SegmentLevel = "utterance", members: Mask | None = None
) -> Scores:
    """Return (s − μ) / σ for each segment at `level`, with the moments of the cohort's scores on it.

    This is eq. 11 of Toledano at the utterance level, and the sub-word T-norm of section 3 at the other
    levels. `members`, of shape (models, cohort), gives each model its own cohort. A model with fewer than two
    members uses the whole cohort.
    """
    scores = scores.pool_segments(level)
    cohort = cohort.pool_segments(level)
    member_weights = np.ones((1, len(cohort.values))) if members is None else members.astype(np.float64)
    member_weights[member_weights.sum(axis=1) < 2] = 1
    member_weights /= member_weights.sum(axis=1, keepdims=True)

    cohort_mean = cohort.values.mean(axis=0)
    centered = cohort.values - cohort_mean
    # A matrix product's rounding would depend on the number of models; that of einsum does not.
    member_means = np.einsum("mc,cs->ms", member_weights, centered)
    mean_squares = np.einsum("mc,cs->ms", member_weights, centered**2)
    stds = np.sqrt(np.maximum(mean_squares - member_means**2, 0))
    relative_floor = MIN_STD_FRACTION * replace(scores, values=stds).average_segments()[:, None]
    stds = np.maximum(stds, np.maximum(relative_floor, MIN_STD))
    return replace(scores, values=(scores.values - cohort_mean - member_means) / stds)


def subtract_cohort_means(
    scores: Scores, model_means: Float64, cohort: Scores, members: Mask | None, mean_weight: float
) -> Float64:
    """Return mean-only S-norm: s − `mean_weight` (μ_model + μ_test) / 2, with μ_test over `members`."""
    cohort_scores = cohort.average_segments()[None]
    member_weights = np.ones_like(cohort_scores) if members is None else members
    test_means = (cohort_scores * member_weights).sum(axis=1) / np.maximum(member_weights.sum(axis=1), 1)
    return np.asarray(scores.average_segments() - mean_weight * (model_means + test_means) / 2)


def compute_z_norm_moments(impostor_scores: Float64, top_n: int | None = None) -> tuple[Float64, Float64]:
    """Return the mean and standard deviation of each row of (models, impostors): eq. 3.20 of Neiberg.

    With `top_n`, only that many of the highest scores are used. The top half approximates same-sex impostors
    (Neiberg 5.3), and a small number makes the normalization adaptive.
    """
    score_count = max(top_n or impostor_scores.shape[1], 2)
    top_scores = np.sort(impostor_scores, axis=1)[:, -score_count:]
    return top_scores.mean(axis=1), np.maximum(top_scores.std(axis=1), MIN_STD)


def select_top_cohort(cohort: Scores, top_n: int, members: Mask | None = None) -> Mask:
    """Return the `members` mask of adaptive T-norm: the `top_n` members that score highest on this test."""
    cohort_scores = cohort.average_segments()
    member_scores = cohort_scores[None] if members is None else np.where(members, cohort_scores, -np.inf)
    top_scores = np.sort(member_scores, axis=1)[:, -top_n:]
    return np.asarray((member_scores >= top_scores[:, :1]) & np.isfinite(member_scores))


def same_label(claimed: ArrayLike, cohort: ArrayLike) -> Mask:
    """Return the `members` mask of cohort models that have the claimed model's label, such as its gender."""
    return np.asarray(np.asarray(claimed)[:, None] == np.asarray(cohort))


def jackknife(claimed: ArrayLike, speaker: object, cohort: ArrayLike) -> Mask:
    """Return the `members` mask that excludes both speakers of each trial (Toledano 4).

    It requires the test's true `speaker`, so it is for experiments only.
    """
    return np.asarray(~same_label(claimed, cohort) & (np.asarray(cohort) != speaker))
