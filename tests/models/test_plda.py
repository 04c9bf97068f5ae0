"""PLDA scoring and training."""

import numpy as np
import pytest
import scipy.linalg
from scipy.stats import multivariate_normal

from voxkin import InputError
from voxkin.models.plda import SHRINKAGE, Plda, fit_plda


@pytest.mark.parametrize("enrollment_count", [1, 3])
def test_compute_llrs_matches_ratio_of_joint_gaussians(enrollment_count):
    rng = np.random.default_rng(enrollment_count)
    between, within = (factor @ factor.T + np.eye(3) for factor in rng.normal(size=(2, 3, 3)))
    variance_ratios, basis = scipy.linalg.eigh(between, within)
    plda = Plda(np.zeros(3), basis, variance_ratios)
    enrollment_mean, test_vector = rng.normal(size=(2, 3))

    def compute_log_density(cross_covariance):
        covariance = np.block(
            [[between + within / enrollment_count, cross_covariance], [cross_covariance, between + within]]
        )
        return multivariate_normal(cov=covariance).logpdf(np.r_[enrollment_mean, test_vector])

    expected = compute_log_density(between) - compute_log_density(np.zeros((3, 3)))
    actual = plda.compute_llrs(
        plda.project_embeddings(enrollment_mean[None]),
        np.array([enrollment_count]),
        plda.project_embeddings(test_vector),
    )
    assert actual == pytest.approx([expected])


def test_fit_plda_recovers_between_speaker_variance():
    rng = np.random.default_rng(0)
    speaker_indices = np.arange(8000) // 4
    speaker_means = rng.normal(size=(2000, 2)) * [1, 3]
    vectors = speaker_means[speaker_indices] + rng.normal(size=(8000, 2))
    assert fit_plda(vectors, speaker_indices).between == pytest.approx([1, 9], rel=0.1 + SHRINKAGE)


def test_fit_plda_one_recording_per_speaker_raises():
    vectors = np.random.default_rng(0).normal(size=(9, 2))
    with pytest.raises(InputError, match="several recordings"):
        fit_plda(vectors, np.arange(9))
