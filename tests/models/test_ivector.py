"""I-vector extraction and total variability training."""

import numpy as np
import scipy.linalg

from voxkin.distributed.sharded import ShardedDataset
from voxkin.models.bank import GaussianBank
from voxkin.models.ivector import (
    IvectorConfig,
    IvectorExtractor,
    compute_centered_stats,
    train_ivector_extractor,
)


def create_separated_ubm(rng, num_components=4, dimensions=3):
    """Return a UBM whose components are so far apart that every frame belongs to exactly one."""
    weights = np.full((1, num_components), 1 / num_components)
    means = 30 * np.arange(num_components)[:, None] + rng.normal(size=(num_components, dimensions))
    variances = rng.uniform(0.5, 2, (1, num_components, dimensions))
    return GaussianBank(weights, means[None], variances)


def test_extract_embedding_separated_components_matches_ridge_regression():
    rng = np.random.default_rng(0)
    ubm = create_separated_ubm(rng)
    matrix = rng.normal(size=(4, 3, 2)).astype(np.float32)
    components = rng.integers(4, size=40)
    offsets = rng.normal(size=(40, 3))
    frames = (ubm.means[0, components] + offsets * np.sqrt(ubm.variances[0, components])).astype(np.float32)
    design_matrix = np.vstack([matrix[components].reshape(-1, 2), np.eye(2)])
    expected = np.linalg.lstsq(design_matrix, np.r_[offsets.ravel(), 0, 0])[0]
    assert np.allclose(IvectorExtractor(ubm, matrix).extract_embedding(frames), expected, atol=1e-3)
    assert np.allclose(compute_centered_stats(ubm, frames)[0], np.bincount(components), atol=1e-3)


def test_train_ivector_extractor_recovers_generating_subspace():
    rng = np.random.default_rng(1)
    ubm = create_separated_ubm(rng)
    true_matrix = rng.normal(size=(4, 3, 2))
    components = np.arange(60) % 4
    utterances = []
    for ivector in rng.normal(size=(400, 2)):
        offsets = true_matrix[components] @ ivector + rng.normal(size=(60, 3))
        frames = ubm.means[0, components] + np.sqrt(ubm.variances[0, components]) * offsets
        utterances.append(frames.astype(np.float32))

    dataset = ShardedDataset.from_items(utterances, [60] * 400)
    extractor = train_ivector_extractor(ubm, dataset, IvectorConfig(size=2, iterations=10))

    actual = extractor.total_variability_matrix.reshape(12, 2)
    expected = true_matrix.reshape(12, 2)
    expected_covariance = expected @ expected.T
    assert scipy.linalg.subspace_angles(actual, expected).max() < 0.05
    assert np.linalg.norm(actual @ actual.T - expected_covariance) < 0.2 * np.linalg.norm(expected_covariance)
