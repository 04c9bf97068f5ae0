import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.reference import compute_posteriors, create_random_bank, sample_frames
from voxkin.models.adaptation import MapSettings, adapt
from voxkin.models.statistics import GmmStats, collect_statistics

VARIANCE_FLOOR = 1e-3
DEFAULT_RELEVANCE = 16


@pytest.fixture
def ubm_and_frames():
    rng = np.random.default_rng(3)
    ubm = create_random_bank(rng, 12, 5)
    return ubm, sample_frames(rng, create_random_bank(rng, 12, 5), 400)


@pytest.mark.parametrize("update", ["w", "m", "v", "wm", "wv", "mv", "wmv"])
def test_adapt_matches_thesis_equations(ubm_and_frames, update):
    ubm, frames = ubm_and_frames
    posteriors = compute_posteriors(ubm, frames)
    x = frames.astype(np.float64)
    occupancy = posteriors.sum(axis=0)[:, None]
    weights = ubm.weights[0]
    means = ubm.means[0]
    variances = ubm.variances[0]
    if "w" in update:
        kappa = (occupancy / (occupancy + 4))[:, 0]
        weights = kappa * occupancy[:, 0] / len(x) + (1 - kappa) * weights
    if "m" in update:
        kappa = occupancy / (occupancy + 16)
        means = kappa * (posteriors.T @ x) / occupancy + (1 - kappa) * means
    if "v" in update:
        kappa = occupancy / (occupancy + 9)
        prior_moments = variances + ubm.means[0] ** 2
        variances = kappa * (posteriors.T @ x**2) / occupancy + (1 - kappa) * prior_moments - means**2

    config = MapSettings(
        update=update, weight_relevance=4, mean_relevance=16, variance_relevance=9, variance_rule="thesis"
    )
    speaker = adapt(ubm, collect_statistics(ubm, frames), config, VARIANCE_FLOOR)
    assert_allclose(speaker.weights[0], weights / weights.sum(), rtol=1e-4)
    assert_allclose(speaker.means[0], means, atol=1e-4)
    assert_allclose(speaker.variances[0], np.maximum(variances, VARIANCE_FLOOR), atol=1e-4)


def test_adapt_with_true_map_rule_matches_weight_equation(ubm_and_frames):
    ubm, frames = ubm_and_frames
    occupancy = compute_posteriors(ubm, frames).sum(axis=0)
    expected = (DEFAULT_RELEVANCE + occupancy) / (ubm.num_components * DEFAULT_RELEVANCE + len(frames))
    speaker = adapt(ubm, collect_statistics(ubm, frames), MapSettings(update="w", weight_rule="true-map"))
    assert_allclose(speaker.weights[0], expected, rtol=1e-4)


def test_adapt_variances_only_uses_scatter_about_prior_means(ubm_and_frames):
    ubm, frames = ubm_and_frames
    posteriors = compute_posteriors(ubm, frames)
    occupancy = posteriors.sum(axis=0)[:, None]
    scatter = np.einsum("tk,tkd->kd", posteriors, (frames[:, None] - ubm.means[0]) ** 2)
    expected = (scatter + DEFAULT_RELEVANCE * ubm.variances[0]) / (occupancy + DEFAULT_RELEVANCE)
    speaker = adapt(ubm, collect_statistics(ubm, frames), MapSettings(update="v"))
    assert_allclose(speaker.variances[0], expected, rtol=1e-4)


def test_variance_rules_with_equal_relevance_factors_agree(ubm_and_frames):
    ubm, frames = ubm_and_frames
    stats = collect_statistics(ubm, frames)
    centered = adapt(ubm, stats, MapSettings(update="mv", variance_rule="centred"))
    thesis = adapt(ubm, stats, MapSettings(update="mv", variance_rule="thesis"))
    assert_allclose(centered.variances, thesis.variances)


def test_adapt_with_empty_stats_returns_prior(ubm_and_frames):
    ubm, _ = ubm_and_frames
    speaker = adapt(ubm, GmmStats.create_empty(ubm), MapSettings(update="wmv"))
    assert_allclose(speaker.weights, ubm.weights)
    assert_allclose(speaker.means, ubm.means)
    assert_allclose(speaker.variances, ubm.variances)
