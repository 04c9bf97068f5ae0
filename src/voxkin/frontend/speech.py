"""Voice activity detection (VAD). Every threshold is a ratio, so the result does not depend on the gain."""

from functools import lru_cache

import numpy as np
from pydantic import Field

from voxkin.arrays import Float32, Mask
from voxkin.config_base import BaseConfig
from voxkin.frontend.mfcc import MfccSettings
from voxkin.kernels import speech_segments

HIGH_PASS_HZ = 150  # attenuates rumble
MIN_PEAK_SECONDS = 0.1  # the peak level must be sustained for this long, which excludes clicks
MAX_NEIGHBOR_SECONDS = 0.5


class VadConfig(BaseConfig):
    """Voice activity detection options. docs/recipes.md describes each field."""

    detect: bool = True
    above_noise_db: float = Field(default=6, ge=0, le=60)
    below_peak_db: float = Field(default=35, gt=0, le=90)
    noise_window_ms: float = Field(default=3000, ge=200, le=60_000)
    min_change: float = Field(default=0.02, ge=0, le=1)
    hangover_ms: float = Field(default=50, ge=0, le=10_000)


def detect_speech(energies: Float32, mfcc: MfccSettings, settings: VadConfig) -> Mask:
    """Return which frames are speech, (frames,), given `energies` from `mel_energies(samples, mfcc)`.

    A frame is active if it is `above_noise_db` over the local noise floor and within `below_peak_db` of
    the peak. A segment of active frames is speech if its spectrum changes over time, unlike hum or a noise
    burst, and is broader than two tones. Other segments are kept only if they are close to such a segment.
    """
    if not settings.detect:
        return np.ones(len(energies), dtype=bool)
    energies = np.ascontiguousarray(energies, np.float32)
    power = compute_frame_power(energies, mfcc)
    return speech_segments.detect_speech_frames(energies, power, build_vad_parameters(mfcc, settings))


@lru_cache(maxsize=32)
def build_vad_parameters(mfcc_config: MfccSettings, vad_config: VadConfig) -> speech_segments.VadParameters:
    return speech_segments.VadParameters(
        band_weights=_compute_band_weights(mfcc_config),
        above_noise_ratio=np.float32(10 ** (vad_config.above_noise_db / 10)),
        below_peak_ratio=np.float32(10 ** (-vad_config.below_peak_db / 10)),
        min_change=float(vad_config.min_change),
        noise_radius=mfcc_config.seconds_to_frames(vad_config.noise_window_ms / 2000),
        min_peak_frames=mfcc_config.seconds_to_frames(MIN_PEAK_SECONDS),
        # An onset or offset broadens the spectrum of every frame that overlaps it.
        edge_frames=mfcc_config.seconds_to_frames(mfcc_config.frame_ms / 1000) + 1,
        neighbor_frames=mfcc_config.seconds_to_frames(MAX_NEIGHBOR_SECONDS),
        hangover_frames=mfcc_config.seconds_to_frames(vad_config.hangover_ms / 1000),
    )


def compute_frame_power(energies: Float32, mfcc_config: MfccSettings) -> Float32:
    """Return the power of each frame, (frames,), from its mel `energies` (frames, bands)."""
    return np.asarray(np.einsum("tb,b->t", energies, _compute_band_weights(mfcc_config)))


def find_nonsilent_frames(power: Float32) -> Mask:
    """Return which frames of `compute_frame_power` are not digital silence."""
    return np.asarray(power > speech_segments.DIGITAL_SILENCE_RATIO * power.max(initial=0))


@lru_cache(maxsize=32)
def _compute_band_weights(mfcc_config: MfccSettings) -> Float32:
    """Return weights, (bands,), that invert the pre-emphasis and apply a high-pass filter."""
    centers_hz = mfcc_config.compute_band_centers_hz()
    coefficient = mfcc_config.pre_emphasis
    cosines = np.cos(2 * np.pi * centers_hz / mfcc_config.sample_rate)
    pre_emphasis_gain = 1 + coefficient**2 - 2 * coefficient * cosines
    high_pass_attenuation = 1 + (HIGH_PASS_HZ / centers_hz) ** 4
    return np.asarray(1 / pre_emphasis_gain / high_pass_attenuation, dtype=np.float32)
