"""The Numba Gaussian kernels, compared with the equations in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from tests.support.reference import (
    compute_component_scores,
    compute_posteriors,
    create_random_bank,
    sample_frames,
)
from voxkin import InputError
from voxkin.models.bank import GaussianBank
from voxkin.models.likelihood import log_likelihoods, select_top_terms, shift_from
from voxkin.models.statistics import collect_statistics

# Sizes on both sides of every SIMD width and block length in the kernels.
SIZES = [(1, 1, 1), (3, 2, 7), (31, 5, 513), (64, 4, 2049), (97, 13, 600), (330, 8, 300), (512, 36, 100)]


@pytest.mark.parametrize(("num_components", "dimensions", "num_frames"), SIZES)
@pytest.mark.parametrize("offset", [0, 1000])
def test_collect_statistics_matches_float64_reference(num_components, dimensions, num_frames, offset):
    rng = np.random.default_rng(num_components)
    gmm = create_random_bank(rng, num_components, dimensions, offset=offset)
    frames = sample_frames(rng, gmm, num_frames)
    posteriors = compute_posteriors(gmm, frames)
    x = frames.astype(np.float64)
    expected_log_likelihood = logsumexp(compute_component_scores(gmm, frames), axis=2).sum()

    stats = collect_statistics(gmm, frames)
    assert_allclose(stats.zeroth_order[0], posteriors.sum(axis=0), rtol=1e-4, atol=1e-4)
    assert_allclose(stats.first_order[0], posteriors.T @ x, rtol=1e-4, atol=1e-3 * (1 + offset))
    assert_allclose(stats.second_order[0], posteriors.T @ x**2, rtol=1e-4, atol=2e-3 * (1 + offset) ** 2)
    assert stats.log_likelihood == pytest.approx(expected_log_likelihood, rel=1e-5)


def test_gmm_stats_of_split_frames_sum_to_total():
    rng = np.random.default_rng(0)
    gmm = create_random_bank(rng, 16, 6)
    frames = sample_frames(rng, gmm, 3000)
    expected = collect_statistics(gmm, frames)
    actual = collect_statistics(gmm, frames[:700]) + collect_statistics(gmm, frames[700:])
    assert_allclose(actual.second_order, expected.second_order, rtol=1e-5)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize(("num_components", "dimensions", "num_frames"), SIZES)
@pytest.mark.parametrize("num_states", [1, 3])
def test_log_likelihoods_match_float64_reference(num_components, dimensions, num_frames, num_states):
    rng = np.random.default_rng(num_components)
    bank = create_random_bank(rng, num_components, dimensions, num_states, offset=1000)
    frames = sample_frames(rng, bank, num_frames)
    expected = logsumexp(compute_component_scores(bank, frames), axis=2)
    assert_allclose(log_likelihoods(bank, frames), expected, atol=2e-4)


@pytest.mark.parametrize(("num_components", "dimensions", "num_frames"), SIZES)
@pytest.mark.parametrize("top_c", [1, 5, 40])
def test_gaussian_selection_returns_highest_scores(num_components, dimensions, num_frames, top_c):
    rng = np.random.default_rng(num_components)
    gmm = create_random_bank(rng, num_components, dimensions)
    frames = sample_frames(rng, gmm, num_frames)
    scores = compute_component_scores(gmm, frames)[:, 0]
    selection = select_top_terms(gmm, frames, top_c)
    assert_allclose(selection.scores, -np.sort(-scores)[:, :top_c], atol=2e-4)
    assert_allclose(np.take_along_axis(scores, selection.component_indices, 1), selection.scores, atol=2e-4)


def test_gaussian_selection_with_tied_scores_has_no_duplicates():
    gmm = GaussianBank.gmm(np.full(100, 0.01), np.zeros((100, 2)), np.ones((100, 2)))
    assert_array_equal(select_top_terms(gmm, [[1, 2]], 5).component_indices, [range(5)])


@pytest.mark.parametrize("has_shared_variances", [True, False])
def test_parameter_offsets_reproduce_adapted_model_scores(has_shared_variances):
    rng = np.random.default_rng(1)
    ubm = create_random_bank(rng, 40, 7)
    frames = sample_frames(rng, ubm, 200)
    speakers = [create_random_bank(rng, 40, 7) for _ in range(3)]
    if has_shared_variances:
        speakers = [GaussianBank(speaker.weights, speaker.means, ubm.variances) for speaker in speakers]
    parameter_offsets = np.stack([shift_from(ubm, speaker) for speaker in speakers])
    selection = select_top_terms(ubm, frames, 5)

    model_indices = [2, 0]
    results = selection.compute_adapted_log_likelihoods(parameter_offsets, model_indices)
    for index, actual in zip(model_indices, results, strict=True):
        scores = compute_component_scores(speakers[index], frames)[:, 0]
        selected_scores = np.take_along_axis(scores, selection.component_indices, 1)
        assert_allclose(actual, logsumexp(selected_scores, axis=1), atol=2e-4)
        without_selection = log_likelihoods(ubm, frames, parameter_offsets[index])[:, 0]
        assert_allclose(without_selection, logsumexp(scores, axis=1), atol=2e-4)
    with pytest.raises(IndexError):
        selection.compute_adapted_log_likelihoods(parameter_offsets, [3])


@pytest.mark.parametrize(("dimensions", "num_frames"), [(3, 1), (15, 513), (20, 70)])
def test_adapted_log_likelihoods_any_model_count_match_reference_and_single_model(dimensions, num_frames):
    rng = np.random.default_rng(dimensions)
    ubm = create_random_bank(rng, 40, dimensions)
    frames = sample_frames(rng, ubm, num_frames)
    speakers = [GaussianBank(ubm.weights, rng.normal(ubm.means, 0.3), ubm.variances) for _ in range(19)]
    parameter_offsets = np.stack([shift_from(ubm, speaker) for speaker in speakers])
    selection = select_top_terms(ubm, frames, 5)

    results = selection.compute_adapted_log_likelihoods(parameter_offsets)
    for index, actual in enumerate(results):
        scores = compute_component_scores(speakers[index], frames)[:, 0]
        selected_scores = np.take_along_axis(scores, selection.component_indices, 1)
        assert_allclose(actual, logsumexp(selected_scores, axis=1), atol=2e-4)
        assert_array_equal(actual, selection.compute_adapted_log_likelihoods(parameter_offsets, [index])[0])


@pytest.mark.parametrize("distance", [1e3, 1e10, 3e38])
def test_kernels_with_outlier_frames_return_finite_values(distance):
    gmm = create_random_bank(np.random.default_rng(0), 70, 5)
    frames = np.array([[distance] * 5, [-distance] * 5])
    stats = collect_statistics(gmm, frames)
    assert stats.zeroth_order.sum() == pytest.approx(2)
    assert np.isfinite(stats.second_order).all()
    assert np.isfinite(log_likelihoods(gmm, frames)).all()
    assert np.isfinite(select_top_terms(gmm, frames, 5).compute_log_likelihoods()).all()


@pytest.mark.parametrize("frames", [[[np.nan, 0]], [[np.inf, 0]], [[1e300, 0]], [[0, 0, 0]], [0, 0]])
def test_collect_statistics_with_invalid_frames_raises(frames):
    gmm = create_random_bank(np.random.default_rng(0), 4, 2)
    with pytest.raises(InputError, match="frames"):
        collect_statistics(gmm, frames)
