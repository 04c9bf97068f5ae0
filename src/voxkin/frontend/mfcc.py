"""Mel-frequency cepstral coefficients (Neiberg 3.3), with Kaldi's framing and filters."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from voxkin.arrays import Float32, Float64, Seconds
from voxkin.config_base import BaseConfig
from voxkin.errors import InputError
from voxkin.kernels import filterbank
from voxkin.kernels.executor import map_without_nested_pools, serial_blas

JOB_FRAMES = 4096
FULL_SCALE = 32768  # Kaldi and HTK compute on 16-bit sample values
MIN_ENERGY_FLOOR = 1e-30


class MfccSettings(BaseConfig):
    """Framing, filterbank and cepstrum options. docs/recipes.md describes each field."""

    sample_rate: int = Field(default=16000, ge=4000, le=96000)
    frame_ms: float = Field(default=25, ge=5, le=100)
    shift_ms: float = Field(default=10, ge=2, le=50)
    pre_emphasis: float = Field(default=0.97, ge=0, le=1)
    window: Literal["hamming", "hann", "povey"] = "hamming"
    low_hz: float = Field(default=20, ge=0)
    high_hz: float = Field(default=7600, gt=0)
    bands: int = Field(default=40, ge=12, le=256)
    floor_db: float = Field(default=100, ge=20, le=300)
    least_energy: float = Field(default=MIN_ENERGY_FLOOR, ge=MIN_ENERGY_FLOOR)
    cepstra: int = Field(default=20, ge=1)
    dct: bool = True
    c0: bool = True
    lifter: float = Field(default=22, ge=0)

    @model_validator(mode="after")
    def _validate_filterbank(self) -> Self:
        nyquist_hz = self.sample_rate / 2
        if not self.low_hz < self.high_hz <= nyquist_hz:
            raise ValueError(
                f"high_hz must be above low_hz ({self.low_hz:g}) and at most {nyquist_hz:g}, half of "
                f"sample_rate, but it is {self.high_hz:g}"
            )
        required_bands = self.first_cepstrum_index + self.cepstra
        if self.bands < required_bands:
            raise ValueError(
                f"{self.bands} bands are too few for {self.cepstra} cepstra: "
                f"set bands to at least {required_bands}"
            )
        if not self.dct and self.cepstra != self.bands:
            raise ValueError(f"with dct=false, cepstra ({self.cepstra}) must equal bands ({self.bands})")
        if not build_mfcc_tables(self).mel_filters.any(axis=0).all():
            raise ValueError(
                f"with bands={self.bands} and frame_ms={self.frame_ms:g}, a mel band is narrower than an "
                "FFT bin: use fewer bands or a longer frame"
            )
        return self

    @property
    def filterbank_key(self) -> Hashable:
        """The fields that `mel_energies` and `detect_speech` depend on, as a cache key."""
        return (
            self.sample_rate,
            self.frame_ms,
            self.shift_ms,
            self.pre_emphasis,
            self.window,
            self.low_hz,
            self.high_hz,
            self.bands,
        )

    @property
    def first_cepstrum_index(self) -> int:
        return 0 if self.c0 else 1

    @property
    def frame_samples(self) -> int:
        return int(self.sample_rate * self.frame_ms / 1000)

    @property
    def shift_samples(self) -> int:
        return int(self.sample_rate * self.shift_ms / 1000)

    @property
    def frame_shift_seconds(self) -> Seconds:
        return self.shift_samples / self.sample_rate

    def seconds_to_frames(self, seconds: Seconds) -> int:
        return round(seconds / self.frame_shift_seconds)

    def count_frames(self, sample_count: int) -> int:
        """Return the number of complete frames in `sample_count` samples."""
        return max(0, 1 + (sample_count - self.frame_samples) // self.shift_samples)

    def compute_band_edges_mel(self) -> Float64:
        """Return (bands + 2,) edges. Band b rises from edge b, peaks at b + 1 and ends at b + 2."""
        return np.linspace(_hz_to_mel(self.low_hz), _hz_to_mel(self.high_hz), self.bands + 2)

    def compute_band_centers_hz(self) -> Float64:
        """Return the peak frequency of each band, shaped (bands,)."""
        return 700 * np.expm1(self.compute_band_edges_mel()[1:-1] / 1127)


def mel_energies(samples: ArrayLike, settings: MfccSettings) -> Float32:
    """Return the mel band energies, (frames, bands), of mono samples in [−1, 1] at `settings.sample_rate`."""
    signal = np.ascontiguousarray(samples, dtype=np.float32)
    if signal.ndim != 1:
        raise InputError(
            f"samples must be one-dimensional, but its shape is {signal.shape}. Pass one channel."
        )
    energies = np.empty((settings.count_frames(len(signal)), settings.bands), np.float32)
    _fill_mel_energies(signal, settings, energies)
    return energies


def compute_mel_energies_in_parallel(samples: Float32, config: MfccSettings) -> Float32:
    """Return exactly `mel_energies(samples, config)`, with all cores if the caller is the main thread."""
    signal = np.ascontiguousarray(samples)
    frame_count = config.count_frames(len(signal))
    if frame_count <= JOB_FRAMES:
        return mel_energies(signal, config)
    energies = np.empty((frame_count, config.bands), np.float32)

    def fill_frames(start: int) -> None:
        _fill_mel_energies(
            signal[start * config.shift_samples :], config, energies[start : start + JOB_FRAMES]
        )

    map_without_nested_pools(fill_frames, range(0, len(energies), JOB_FRAMES))
    return energies


def _fill_mel_energies(signal: Float32, settings: MfccSettings, energies: Float32) -> None:
    """Write the first `len(energies)` frames of `signal` to `energies`."""
    offsets = np.arange(len(energies)) * settings.shift_samples
    filterbank.fill_mel_energies(signal, offsets, build_filterbank_tables(settings), energies)


def compute_cepstra(energies: Float32, config: MfccSettings, max_energy: float | None = None) -> Float32:
    """Return the liftered DCT of the log of `energies` (frames, bands), shaped (frames, cepstra).

    Energies are floored at `floor_db` below the maximum, so digital silence gives the same features at
    any gain. If `energies` are part of a recording, `max_energy` is the maximum of all of it.
    """
    if max_energy is None:
        max_energy = float(energies.max(initial=0))
    relative_floor = max_energy * 10 ** (-config.floor_db / 10)
    floored = np.maximum(energies, np.float32(max(relative_floor, config.least_energy)))
    with serial_blas:
        return np.log(floored, out=floored) @ build_mfcc_tables(config).dct_matrix


def mfcc(samples: ArrayLike, settings: MfccSettings) -> Float32:
    """Return the MFCCs, (frames, cepstra), of mono samples in [−1, 1] at `settings.sample_rate`."""
    return compute_cepstra(mel_energies(samples, settings), settings)


class MfccTables(NamedTuple):
    fft_size: int
    window: Float32  # (frame samples,), scaled by FULL_SCALE
    mel_filters: Float32  # (FFT bins, bands)
    dct_matrix: Float32  # (bands, cepstra), including the lifter


@lru_cache(maxsize=32)
def build_mfcc_tables(config: MfccSettings) -> MfccTables:
    fft_size = 1 << (config.frame_samples - 1).bit_length()
    return MfccTables(
        fft_size=fft_size,
        window=(_build_window(config) * FULL_SCALE).astype(np.float32, order="C"),
        mel_filters=_build_mel_filters(config, fft_size).astype(np.float32, order="C"),
        dct_matrix=_build_dct_matrix(config).astype(np.float32, order="C"),
    )


@lru_cache(maxsize=32)
def build_filterbank_tables(config: MfccSettings) -> filterbank.FilterbankTables:
    tables = build_mfcc_tables(config)
    return filterbank.prepare_tables(tables.window, config.pre_emphasis, tables.mel_filters)


def _build_window(config: MfccSettings) -> Float64:
    if config.window == "hamming":
        return np.asarray(np.hamming(config.frame_samples))
    hann = np.asarray(np.hanning(config.frame_samples))
    return hann**0.85 if config.window == "povey" else hann


def _build_mel_filters(config: MfccSettings, fft_size: int) -> Float64:
    """Return triangular filters of equal width on the mel scale."""
    edges = config.compute_band_edges_mel()
    bin_mels = _hz_to_mel(np.arange(fft_size // 2) * config.sample_rate / fft_size)
    distances = np.abs(bin_mels[:, None] - edges[1:-1])
    return np.asarray(np.maximum(0, 1 - distances / (edges[1] - edges[0])))


def _build_dct_matrix(config: MfccSettings) -> Float64:
    if not config.dct:
        return np.eye(config.bands)
    orders = np.arange(config.cepstra) + config.first_cepstrum_index
    angles = np.pi / config.bands * np.outer(np.arange(config.bands) + 0.5, orders)
    matrix: Float64 = np.cos(angles) * np.sqrt(np.where(orders, 2, 1) / config.bands)  # an orthonormal DCT-II
    if config.lifter:
        matrix *= 1 + config.lifter / 2 * np.sin(np.pi * orders / config.lifter)
    return matrix


def _hz_to_mel(hz: ArrayLike) -> Float64:
    return 1127 * np.log1p(np.asarray(hz, dtype=np.float64) / 700)
