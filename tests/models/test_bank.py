import pytest

from voxkin import InputError
from voxkin.models.bank import GaussianBank


def test_bank_arrays_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        GaussianBank.gmm([1], [[0]], [[1]]).means[0] = 1


def test_bank_with_zero_variance_raises():
    with pytest.raises(InputError, match="positive"):
        GaussianBank.gmm([1], [[0]], [[0]])


def test_bank_with_unnormalized_weights_raises():
    with pytest.raises(InputError, match="sum to one"):
        GaussianBank.gmm([0.5], [[0]], [[1]])
