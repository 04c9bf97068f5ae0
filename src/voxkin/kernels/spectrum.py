"""The real FFT of a few frames, and delta features."""

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32
from voxkin.kernels.jit import compile_kernel


def compute_rfft(frames: Float32) -> NDArray[np.complex64]:
    """Return `scipy.fft.rfft(frames)` without importing `scipy.fft`, which takes 0.3 s."""
    spectra = np.fft.rfft(frames, norm="forward")  # the default computes in float64
    parts = spectra.view(np.float32)
    parts *= frames.shape[-1]
    return spectra.view(np.complex64)


@compile_kernel
def append_deltas(features: Float32, num_ceps: int, delta_window: int) -> None:
    """Fill each group of `num_ceps` columns after the first with the deltas of the previous group.

    dₜ = Σₙ n (cₜ₊ₙ − cₜ₋ₙ) / (2 Σₙ n²) for n from 1 to `delta_window`. The edge frames are repeated.
    """
    last_frame = len(features) - 1
    normalizer = np.float32(delta_window * (delta_window + 1) * (2 * delta_window + 1) / 3)
    for start in range(0, features.shape[1] - num_ceps, num_ceps):
        for t in range(last_frame + 1):
            delta = features[t, start + num_ceps : start + 2 * num_ceps]
            for d in range(num_ceps):
                delta[d] = 0
            for n in range(1, delta_window + 1):
                next_frame = features[min(t + n, last_frame), start:]
                previous_frame = features[max(t - n, 0), start:]
                weight = np.float32(n) / normalizer
                for d in range(num_ceps):
                    delta[d] += weight * (next_frame[d] - previous_frame[d])
