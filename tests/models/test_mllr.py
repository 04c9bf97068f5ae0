import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.reference import create_random_bank
from voxkin.models.mllr import MllrConfig, estimate_transform, regression_tree
from voxkin.models.statistics import GmmStats


def build_stats(bank, means, occupancy):
    """Return the statistics of frames that have these `means` and the variances of `bank`."""
    first_order = occupancy[..., None] * means
    second_order = occupancy[..., None] * (means**2 + bank.variances)
    return GmmStats(occupancy, first_order, second_order)


@pytest.mark.parametrize(
    ("form", "mask"),
    [("full", np.ones((6, 6))), ("block", np.kron(np.eye(2), np.ones((3, 3)))), ("diagonal", np.eye(6))],
)
@pytest.mark.parametrize("num_classes", [1, 4])
def test_mllr_recovers_true_transform_including_unoccupied_gaussians(form, mask, num_classes):
    rng = np.random.default_rng(0)
    bank = create_random_bank(rng, 20, 6, 15, offset=3)
    tree = regression_tree(bank)
    original_means = bank.means.reshape(-1, 6)
    expected_means = original_means.copy()
    for is_member in tree[: 2 * num_classes - 1]:  # a deeper node overrides its parent's transform
        matrix = np.eye(6) + 0.3 * mask * rng.normal(size=(6, 6))
        bias = rng.normal(size=6)
        expected_means[is_member] = original_means[is_member] @ matrix + bias
    occupancy = np.where(rng.random(bank.weights.shape) < 0.7, 1e4, 0)
    stats = build_stats(bank, expected_means.reshape(bank.means.shape), occupancy)

    transform = estimate_transform(bank, tree, stats, MllrConfig(classes=num_classes, form=form), 3)
    assert len(transform.nodes) == num_classes
    assert_allclose(transform.transform_means(bank, tree).reshape(-1, 6), expected_means, atol=5e-3)


def test_mllr_with_low_occupancy_backs_off():
    bank = create_random_bank(np.random.default_rng(0), 20, 6, 15)
    tree = regression_tree(bank)
    config = MllrConfig(classes=32, form="full", min_frames=100)
    assert tree.shape == (63, 300)

    def estimate_with_occupancy(frames_per_gaussian):
        stats = build_stats(bank, bank.means[..., ::-1], np.full(bank.weights.shape, frames_per_gaussian))
        return estimate_transform(bank, tree, stats, config, 3)

    assert len(estimate_with_occupancy(1000).nodes) == 32
    assert len(estimate_with_occupancy(0.4).nodes) == 1
    assert np.count_nonzero(estimate_with_occupancy(0.1).matrices[0, :, 1:]) == 6  # diagonal
    assert_array_equal(estimate_with_occupancy(0).transform_means(bank, tree), bank.means)
