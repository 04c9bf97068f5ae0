"""The SIMD filterbank against its float64 equation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxkin.kernels.filterbank import fill_mel_energies, prepare_tables


@pytest.mark.parametrize("fft_size", [32, 64, 128, 256, 512, 1024, 16384])
def test_fill_mel_energies_random_input_matches_float64(fft_size):
    rng = np.random.default_rng(fft_size)
    window = rng.random(rng.integers(fft_size // 2, fft_size) + 1, np.float32)
    filters = rng.random((fft_size // 2, 5), np.float32)
    filters[:3, 1] = filters[-4:, 2] = filters[1:, 3] = 0
    samples = rng.normal(0.5, size=3 * fft_size).astype(np.float32)
    offsets = np.append(rng.integers(len(samples) - len(window), size=18), len(samples) - len(window))
    tables = prepare_tables(window, 0.9, filters)
    actual = np.empty((len(offsets), 5), np.float32)
    fill_mel_energies(samples, offsets, tables, actual)

    frames = samples[offsets[:, None] + np.arange(len(window))].astype(np.float64)
    frames -= frames.mean(axis=1, keepdims=True)
    frames -= 0.9 * np.column_stack([frames[:, 0], frames[:, :-1]])
    powers = np.abs(np.fft.rfft(frames * window, fft_size)[:, :-1]) ** 2
    assert_allclose(actual, powers @ filters, rtol=2e-5, atol=1e-6 * powers.mean())

    shifted = np.empty((len(offsets) - 3, 5), np.float32)
    fill_mel_energies(samples, offsets[3:], tables, shifted)
    assert_array_equal(shifted, actual[3:])
