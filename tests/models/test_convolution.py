import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from voxkin.models.convolution import extract_patches


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 3), (10, 6, 1), (11, 5, 4)])
@pytest.mark.parametrize(("kernel_size", "stride"), [((3, 3), (1, 1)), ((5, 5), (3, 2)), ((3, 5), (2, 2))])
def test_extract_patches_any_shape_matches_sliding_windows(shape, kernel_size, stride):
    inputs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    padded = np.pad(inputs, [(size // 2, size // 2) for size in (*kernel_size, 0)])
    windows = sliding_window_view(padded, kernel_size, axis=(0, 1))[:: stride[0], :: stride[1]]
    expected = windows.transpose(0, 1, 3, 4, 2).reshape(*windows.shape[:2], -1)
    np.testing.assert_array_equal(extract_patches(inputs, kernel_size, stride), expected)
