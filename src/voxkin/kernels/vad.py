"""Per-frame kernels for voice activity detection (VAD)."""

import numpy as np

from voxkin.arrays import Float32, Mask
from voxkin.kernels.jit import compile_helper, compile_kernel

UNKNOWN_NOISE_FLOOR = np.float32(1e30)
SILENCE_MARGIN_FRAMES = 4
NUM_COARSE_BANDS = 6  # each is wide enough that stationary noise hardly fluctuates in it


@compile_helper
def estimate_noise_floor(power: Float32, has_signal: Mask, radius: int) -> Float32:
    """Return the minimum three-frame mean of `power` within `radius` frames of each frame, (frames,).

    Frames in or next to digital silence (`has_signal` is false) are ignored, so zero padding has no effect.
    """
    num_frames = len(power)
    smoothed = np.empty(num_frames, np.float32)
    for t in range(num_frames):
        is_usable = 2 <= t < num_frames - 2
        for i in range(max(t - SILENCE_MARGIN_FRAMES, 0), min(t + SILENCE_MARGIN_FRAMES + 1, num_frames)):
            is_usable &= has_signal[i]
        smoothed[t] = (power[t - 1] + power[t] + power[t + 1]) / 3 if is_usable else UNKNOWN_NOISE_FLOOR
    # Positive floats have the same order as their bit patterns, and an integer minimum vectorizes.
    smoothed_bits = smoothed.view(np.int32)
    noise_floor = np.empty(num_frames, np.float32)
    for t in range(num_frames):
        window = smoothed_bits[max(t - radius, 0) : t + radius + 1]
        minimum = smoothed_bits[t]
        for i in range(len(window)):
            minimum = min(minimum, window[i])
        noise_floor[t] = np.int32(minimum).view(np.float32)
    return noise_floor


@compile_helper
def compute_spectral_change(energies: Float32) -> tuple[float, float]:
    """Return how much the coarse spectrum of `energies` (frames, bands) varies: overall, and in shape only.

    Each window of three frames gives an amplitude vector a, and the change is 1 − ‖mean a‖² / mean ‖a‖²,
    from 0 to 1. For the shape, each a is first length-normalized.
    """
    num_frames, num_bands = energies.shape
    coarse = np.empty((num_frames + 2, NUM_COARSE_BANDS), np.float64)  # the last two rows hold the sums
    for t in range(num_frames + 2):
        for group in range(NUM_COARSE_BANDS):
            coarse[t, group] = 0
    for band in range(num_bands):
        group = band * NUM_COARSE_BANDS // num_bands
        for t in range(num_frames):
            coarse[t, group] += energies[t, band]
    num_windows = num_frames - 2
    amplitude_sums = coarse[num_frames]
    shape_sums = coarse[num_frames + 1]
    total_power = 0.0
    for t in range(num_windows):
        power = 1e-60
        for group in range(NUM_COARSE_BANDS):
            coarse[t, group] += coarse[t + 1, group] + coarse[t + 2, group]
            power += coarse[t, group]
        for group in range(NUM_COARSE_BANDS):
            amplitude_sums[group] += np.sqrt(coarse[t, group])
            shape_sums[group] += np.sqrt(coarse[t, group] / power)
        total_power += power
    amplitude_power = 0.0
    shape_power = 0.0
    for group in range(NUM_COARSE_BANDS):
        amplitude_power += amplitude_sums[group] * amplitude_sums[group]
        shape_power += shape_sums[group] * shape_sums[group]
    return 1 - amplitude_power / (total_power * num_windows), 1 - shape_power / (num_windows * num_windows)


@compile_helper
def count_broadband_frames(energies: Float32, weights: Float32, min_fraction: float) -> int:
    """Count the frames with more than `min_fraction` of their weighted energy outside the two top peaks."""
    num_bands = len(weights)
    residual = np.empty(num_bands, np.float32)
    num_broadband = 0
    for t in range(len(energies)):
        total_energy = np.float32(0)
        for band in range(num_bands):
            residual[band] = energies[t, band] * weights[band]
            total_energy += residual[band]
        for _ in range(2):
            peak_band = 0
            for band in range(num_bands):
                if residual[band] > residual[peak_band]:
                    peak_band = band
            for band in range(max(peak_band - 1, 0), min(peak_band + 2, num_bands)):
                residual[band] = 0
        residual_energy = np.float32(0)
        for band in range(num_bands):
            residual_energy += residual[band]
        if residual_energy > min_fraction * total_energy:
            num_broadband += 1
    return num_broadband


@compile_kernel
def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Return a mask that is true within `radius` frames of each true frame of `mask`."""
    dilated = np.empty(len(mask), np.bool_)
    last_true = -2 * radius - 1
    for t in range(len(mask) + radius):
        if t < len(mask) and mask[t]:
            last_true = t
        if t >= radius:
            dilated[t - radius] = t - last_true <= 2 * radius
    return dilated
