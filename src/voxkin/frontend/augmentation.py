"""Data augmentation: speed perturbation, reverberation, noise, equalization and telephone channels.

It adds session variability to corpora that have one session per speaker. Trained models and enrollments
depend on the order of the random draws.
"""

import hashlib
import io
import zlib
from functools import cache, lru_cache

import numpy as np
import scipy
import soundfile
import soxr
from numpy.typing import NDArray
from pydantic import Field

from voxkin.arrays import Float32, Float64
from voxkin.config_base import BaseConfig
from voxkin.frontend.audio import Audio
from voxkin.frontend.noise_synthesis import SYNTHESIZERS

TELEPHONE_SAMPLE_RATE = 8000
# (container, codec) pairs. GSM is listed twice to double its probability.
TELEPHONE_CODECS = (("WAV", "ULAW"), ("WAV", "ALAW"), ("WAV", "GSM610"), ("WAV", "GSM610"), ("AU", "G723_24"))
EQ_KNOTS_HZ = np.geomspace(60, 8000, 14)
IMPULSE_RESPONSE_SECONDS = 0.4
MIN_AUGMENTED_SECONDS = 0.1
NOISE_TABLE_SIZE = 1 << 20
NOISE_EQ_STD_DB = 5
MAX_SNR_DB = 40
MAX_INTERFERENCE_SNR_DB = 20
INTERFERENCE_SECONDS = 8


class AugmentationConfig(BaseConfig):
    """The `simulation` table of a recipe. docs/recipes.md describes each field."""

    copies: int = Field(default=1, ge=1, le=100)
    share: float = Field(default=0, ge=0, le=1)
    speed_step: float = Field(default=0, ge=0, le=0.2)
    speeds: int = Field(default=1, ge=1, le=9)
    colour_db: float = Field(default=4, ge=0, le=20)
    room: float = Field(default=0.4, ge=0, le=1)
    noise: float = Field(default=0.7, ge=0, le=1)
    interference: float = Field(default=0, ge=0, le=1)
    lowest_snr_db: float = Field(default=10, ge=-10, le=40)
    telephone: float = Field(default=0, ge=0, le=1)
    seed: int = Field(default=0, ge=0)

    def get_speed_factor(self, copy_index: int) -> float:
        """Return the speed of a copy. Copies cycle through 1, 1 − step, 1 + step, 1 − 2 · step and so on."""
        speed_index = copy_index % self.speeds
        step_count = (speed_index + 1) // 2
        sign = -1 if speed_index % 2 else 1
        return round(1 + self.speed_step * step_count * sign, 6)


def augment_audio(audio: Audio, config: AugmentationConfig, seed_key: str, copy_index: int = 0) -> Audio:
    """Return mono `audio` at the copy's speed and, with probability `config.share`, through a random channel.

    The same `seed_key` and `copy_index` always select the same channel.
    """
    key_digest = hashlib.sha256(seed_key.encode()).digest()
    rng = np.random.default_rng([config.seed, copy_index, *key_digest[:8]])
    is_augmented = rng.random() < config.share and audio.duration > MIN_AUGMENTED_SECONDS
    is_telephone = is_augmented and rng.random() < config.telephone
    sample_rate = TELEPHONE_SAMPLE_RATE if is_telephone else audio.rate
    speed_factor = config.get_speed_factor(copy_index)

    samples = audio.samples
    if sample_rate != audio.rate or speed_factor != 1:
        samples = soxr.resample(samples, audio.rate * speed_factor, sample_rate)
    if is_augmented and config.interference and rng.random() < config.interference:
        interference = _synthesize_interference(int(rng.integers(1 << 32)), sample_rate)
        snr_db = rng.uniform(min(config.lowest_snr_db, MAX_INTERFERENCE_SNR_DB), MAX_INTERFERENCE_SNR_DB)
        samples = add_noise(samples, interference, snr_db)
    if is_augmented:
        samples = _apply_acoustic_channel(samples, sample_rate, config, is_telephone, rng)
    if is_telephone:
        samples = _apply_telephone_codec(samples, rng)
    return Audio(samples, sample_rate)


def add_noise(samples: Float32, noise: Float32, snr_db: float) -> Float32:
    """Add `noise`, which has unit RMS, in a loop. `samples` choose the offset at which it starts."""
    if not len(samples):
        return samples
    offset = zlib.crc32(np.ascontiguousarray(samples).data) % len(noise)
    looped_noise = np.resize(np.roll(noise, -offset), len(samples))
    return np.asarray(samples + looped_noise * (samples.std() * 10 ** (-snr_db / 20)), dtype=np.float32)


@lru_cache(maxsize=16)
def _synthesize_interference(seed: int, sample_rate: int) -> Float32:
    rng = np.random.default_rng(seed)
    synthesize = SYNTHESIZERS[rng.integers(len(SYNTHESIZERS))]
    return synthesize(np.arange(INTERFERENCE_SECONDS * sample_rate) / sample_rate, rng)


def _apply_acoustic_channel(
    samples: Float32,
    sample_rate: int,
    config: AugmentationConfig,
    is_telephone: bool,
    rng: np.random.Generator,
) -> Float32:
    """Apply reverberation, noise and a microphone response, all in one pass through the frequency domain."""
    fft_size = scipy.fft.next_fast_len(len(samples) + int(IMPULSE_RESPONSE_SECONDS * sample_rate), real=True)
    frequencies = scipy.fft.rfftfreq(fft_size, 1 / sample_rate).astype(np.float32)
    spectrum = scipy.fft.rfft(samples, fft_size)
    if rng.random() < config.room:
        spectrum *= scipy.fft.rfft(sample_impulse_response(sample_rate, rng), fft_size)
    if rng.random() < config.noise:
        noise = _sample_noise_spectrum(frequencies, rng)
        snr_db = rng.uniform(config.lowest_snr_db, MAX_SNR_DB)
        noise_gain = np.linalg.norm(spectrum) / np.linalg.norm(noise) / 10 ** (snr_db / 20)
        spectrum += noise * np.float32(noise_gain)
    spectrum *= _interpolate_gains(frequencies, _sample_eq_curve(config.colour_db, rng))
    if is_telephone:
        spectrum *= _sample_band_pass_gains(frequencies, rng)
    return np.asarray(scipy.fft.irfft(spectrum, fft_size)[: len(samples)], dtype=np.float32)


def sample_impulse_response(
    sample_rate: int, rng: np.random.Generator, direct_to_reverberant_range_db: tuple[float, float] = (3, 20)
) -> Float32:
    """Return a room impulse response: the direct path, three early reflections and an exponential tail."""
    times = np.arange(int(IMPULSE_RESPONSE_SECONDS * sample_rate)) / sample_rate
    response = rng.standard_normal(len(times))
    rt60_seconds = rng.uniform(0.1, 0.6)
    response *= 10 ** (-3 * times / rt60_seconds)
    response[times <= 0.005] = 0
    direct_to_reverberant_db = rng.uniform(*direct_to_reverberant_range_db)
    response *= 10 ** (-direct_to_reverberant_db / 20) / np.linalg.norm(response)
    reflection_delays = rng.integers(sample_rate // 2000, sample_rate // 80, 3)
    response[reflection_delays] += rng.uniform(-0.3, 0.3, 3)
    response[0] = 1
    return np.asarray(response, dtype=np.float32)


def _sample_noise_spectrum(frequencies: Float32, rng: np.random.Generator) -> NDArray[np.complex64]:
    """Return the spectrum of noise with a random equalization and a random downward tilt."""
    table_indices = rng.integers(NOISE_TABLE_SIZE) + np.arange(2 * len(frequencies))
    white_spectrum = _get_noise_table().take(table_indices, mode="wrap").view(np.complex64)
    eq_db = _sample_eq_curve(NOISE_EQ_STD_DB, rng)
    tilt_db = rng.uniform(0, 3) * np.arange(len(EQ_KNOTS_HZ))
    return np.asarray(white_spectrum * _interpolate_gains(frequencies, eq_db - tilt_db))


def _sample_band_pass_gains(frequencies: Float32, rng: np.random.Generator) -> Float32:
    """Return the magnitude response of a Butterworth band-pass filter with random telephone cutoffs."""
    low_cutoff_hz = rng.uniform(80, 400)
    high_cutoff_hz = rng.uniform(3000, 4000)
    high_pass_exponent = int(rng.integers(2, 9))
    high_pass = (1 + (low_cutoff_hz / (frequencies + 1)) ** high_pass_exponent) ** -0.5
    low_pass = (1 + (frequencies / high_cutoff_hz) ** 16) ** -0.5
    return np.asarray(high_pass * low_pass)


def _sample_eq_curve(std_db: float, rng: np.random.Generator) -> Float64:
    """Return a gain in dB for each of `EQ_KNOTS_HZ`: a zero-mean random walk plus independent ripple."""
    steps, ripple = rng.standard_normal((2, len(EQ_KNOTS_HZ)))
    random_walk = steps.cumsum()
    return np.asarray(std_db * (0.5 * (random_walk - random_walk.mean()) + 0.6 * ripple))


def _interpolate_gains(frequencies: Float32, knot_gains_db: Float64) -> Float32:
    return np.asarray(np.interp(frequencies, EQ_KNOTS_HZ, 10 ** (knot_gains_db / 20)), dtype=np.float32)


@cache
def _get_noise_table() -> Float32:
    return np.random.default_rng(0).standard_normal(NOISE_TABLE_SIZE, dtype=np.float32)


def _apply_telephone_codec(samples: Float32, rng: np.random.Generator) -> Float32:
    """Apply a saturating amplifier, then encode and decode with a random telephone codec."""
    input_gain = np.float32(rng.uniform(0.2, 2) / (np.abs(samples).max() + 1e-9))
    container, codec = TELEPHONE_CODECS[rng.integers(len(TELEPHONE_CODECS))]
    saturated = np.tanh(samples * input_gain) * rng.uniform(0.2, 0.9)
    encoded = io.BytesIO()
    soundfile.write(encoded, saturated, TELEPHONE_SAMPLE_RATE, codec, format=container)
    encoded.seek(0)
    decoded, _ = soundfile.read(encoded, len(samples), dtype="float32")
    return np.asarray(decoded)
