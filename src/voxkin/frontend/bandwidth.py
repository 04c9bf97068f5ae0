"""Whether a recording has speech above the telephone band, as opposed to silence, hiss or spectral images."""

import numpy as np

from voxkin.arrays import Float32
from voxkin.frontend.mfcc import MfccSettings
from voxkin.frontend.speech import compute_frame_power, find_nonsilent_frames
from voxkin.kernels.spectrum import compute_rfft

# A Hamming window would leak the voice band into an empty upper band.
BANDWIDTH_FILTERBANK = MfccSettings(window="hann", shift_ms=20, bands=24)

VOICE_BAND_HZ = (300, 3400)
UPPER_BAND_HZ = (4800, 7000)
# Both levels are relative to the voice band, after pre-emphasis.
MIN_UPPER_BAND_DB = -28  # wideband speech measured at least −25
# The louder of the two bands above 5.5 kHz: at least −37 in a 24 kbit/s MP3, and at most −50 from 11,025 Hz.
MIN_TOP_BAND_DB = -44
MIN_LAST_BAND_DB = -40  # 6.1 to 7.6 kHz, which a 24 kbit/s MP3 lacks
MIN_DYNAMIC_RANGE_DB = 8  # in the upper band: hiss and quantization noise span 3, and speech 12 or more

# Loud stationary noise masks the whole upper band except for the fricatives.
MAX_STATIONARY_RANGE_DB = 3  # from the 10th to the 75th percentile
MIN_FRICATIVE_DB = 3.5  # above the median; hiss measured at most 1.2, or 2.4 after a codec
FRICATIVE_FRAMES = 3
FRICATIVE_FRACTION = 0.02

# Real speech measured within ±0.2, synthetic pulse trains up to 0.3, and upsampled speech 0.75 to 1.
# A later codec or hiss reduces the last.
MAX_IMAGE_COHERENCE = 0.45
MAX_IMAGE_COHERENCE_IN_NOISE = 0.12
IMAGE_SEGMENT_COUNT = 24
IMAGE_SEGMENT_FRAMES = 4
IMAGE_WINDOW = np.hanning(256).astype(np.float32)
IMAGE_BINS = np.arange(72, 120)  # 4.5 to 7.5 kHz
TELEPHONE_RATE_BIN = 128  # 8 kHz
TINY = 1e-100


def has_upper_band(samples: Float32, energies: Float32) -> bool:
    """Whether the signal above the telephone band has the level and the dynamics of speech, and is no image.

    `samples` is (samples,) at 16 kHz, and `energies` is `mel_energies(samples, BANDWIDTH_FILTERBANK)`.
    """
    is_nonsilent = find_nonsilent_frames(compute_frame_power(energies, BANDWIDTH_FILTERBANK))
    all_upper_energies = _compute_band_mean(energies, *UPPER_BAND_HZ)
    upper_energies = all_upper_energies[is_nonsilent]
    energies = energies[is_nonsilent]
    voice_level = _compute_band_mean(energies, *VOICE_BAND_HZ).mean()
    if upper_energies.mean() <= voice_level * _db_to_ratio(MIN_UPPER_BAND_DB):
        return False
    if max(_compute_level_above_noise(band) for band in energies[:, -2:].T) <= voice_level * _db_to_ratio(
        MIN_TOP_BAND_DB
    ):
        return False

    sorted_energies = np.sort(upper_energies)
    if _has_dynamic_range(sorted_energies):
        max_coherence = MAX_IMAGE_COHERENCE
    elif _has_fricatives_in_noise(upper_energies, sorted_energies):
        max_coherence = MAX_IMAGE_COHERENCE_IN_NOISE
    else:
        return False
    return _compute_image_coherence(samples, all_upper_energies) < max_coherence


def has_spectral_images(samples: Float32, energies: Float32) -> bool:
    """Whether the upper band mirrors the voice band, as after crude upsampling. See `has_upper_band`."""
    upper_energies = _compute_band_mean(energies, *UPPER_BAND_HZ)
    return _compute_image_coherence(samples, upper_energies) >= MAX_IMAGE_COHERENCE


def detect_band_limits(energies: Float32) -> tuple[bool, bool]:
    """Return whether a codec cut the top of an upper band, and whether steady noise masks that band."""
    energies = energies[find_nonsilent_frames(compute_frame_power(energies, BANDWIDTH_FILTERBANK))]
    voice_level = _compute_band_mean(energies, *VOICE_BAND_HZ).mean()
    is_band_limited = bool(energies[:, -1].mean() <= voice_level * _db_to_ratio(MIN_LAST_BAND_DB))
    is_masked = not _has_dynamic_range(np.sort(_compute_band_mean(energies, *UPPER_BAND_HZ)))
    return is_band_limited, is_masked


def _has_dynamic_range(sorted_energies: Float32) -> bool:
    dynamic_range_floor = _get_quantile(sorted_energies, 0.1) * _db_to_ratio(MIN_DYNAMIC_RANGE_DB)
    return _get_quantile(sorted_energies, 0.95) > dynamic_range_floor


def _compute_level_above_noise(band_energies: Float32) -> float:
    """Return the mean of `band_energies`, (frames,), without stationary noise such as quantization noise."""
    sorted_energies = np.sort(band_energies)
    # The median is the noise level only if it is close to the quietest frames.
    noise_level = min(_get_quantile(sorted_energies, 0.5), 2 * _get_quantile(sorted_energies, 0.1))
    return float(band_energies.mean()) - noise_level


def _has_fricatives_in_noise(upper_energies: Float32, sorted_energies: Float32) -> bool:
    """Whether the upper band is stationary, except for short bursts."""
    max_stationary_level = _get_quantile(sorted_energies, 0.1) * _db_to_ratio(MAX_STATIONARY_RANGE_DB)
    if _get_quantile(sorted_energies, 0.75) > max_stationary_level:
        return False
    smoothed = np.convolve(upper_energies, np.full(FRICATIVE_FRAMES, 1 / FRICATIVE_FRAMES), "same")
    is_burst = smoothed > _get_quantile(sorted_energies, 0.5) * _db_to_ratio(MIN_FRICATIVE_DB)
    return bool(is_burst.sum() >= max(FRICATIVE_FRAMES, FRICATIVE_FRACTION * len(is_burst)))


def _compute_image_coherence(samples: Float32, upper_energies: Float32) -> float:
    """Return about 1 if the upper band mirrors the voice band about 4 kHz, and about 0 if it is independent.

    Upsampling from 8 kHz through any filter gives X(8000 − f) = H(f) · conj X(f), so the phase of
    X(f) · X(8000 − f) is that of H in every frame. Comparing the frames of one short segment cancels H, and
    tolerates a slightly inexact ratio of sample rates. Segments start where `upper_energies` is highest.
    """
    segment_length = IMAGE_SEGMENT_FRAMES * len(IMAGE_WINDOW)
    shift = BANDWIDTH_FILTERBANK.shift_samples
    start_count = max((len(samples) - segment_length) // shift + 1, 0)
    starts = shift * np.argsort(upper_energies[:start_count])[-IMAGE_SEGMENT_COUNT:]
    segments = samples[starts[:, None] + np.arange(segment_length)]
    frames = segments.reshape(len(starts), IMAGE_SEGMENT_FRAMES, len(IMAGE_WINDOW))
    spectra = compute_rfft(frames * IMAGE_WINDOW).astype(np.complex128)
    products = spectra[..., IMAGE_BINS] * spectra[..., TELEPHONE_RATE_BIN - IMAGE_BINS]
    products /= np.abs(products) ** 0.75 + TINY  # so that no few bins dominate
    # The sum of a · conj b over all pairs of different frames is |Σ a|² − Σ |a|².
    magnitudes = np.abs(products)
    self_sum = (magnitudes**2).sum()
    pair_sum = (np.abs(products.sum(axis=1)) ** 2).sum() - self_sum
    max_pair_sum = (magnitudes.sum(axis=1) ** 2).sum() - self_sum
    return float(pair_sum / (max_pair_sum + TINY))


def _compute_band_mean(energies: Float32, low_hz: float, high_hz: float) -> Float32:
    """Return each frame's mean energy over the bands centered between `low_hz` and `high_hz`."""
    centers_hz = BANDWIDTH_FILTERBANK.compute_band_centers_hz()
    in_range = (low_hz < centers_hz) & (centers_hz < high_hz)
    return np.asarray(energies[:, in_range].mean(axis=1))


def _get_quantile(sorted_values: Float32, fraction: float) -> float:
    """Equal to `np.quantile`, but several times faster for a few hundred values."""
    return float(np.interp(fraction * (len(sorted_values) - 1), np.arange(len(sorted_values)), sorted_values))


def _db_to_ratio(decibels: float) -> float:
    return float(10 ** (decibels / 10))
