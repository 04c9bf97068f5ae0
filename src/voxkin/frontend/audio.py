"""Audio samples in memory, and their validation."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import soxr
from numpy.typing import ArrayLike, NDArray

from voxkin.arrays import Float32, Seconds
from voxkin.errors import InputError
from voxkin.frontend.clipping import count_samples_near_extremes
from voxkin.frontend.decoder import BLOCK_SAMPLES

MIN_SAMPLE_RATE = 1000
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 1e5  # admits floats that hold 16-bit values; much larger ones would overflow a spectrum


def validate_audio_layout(sample_rate: float, channel_count: int) -> None:
    """Raise `InputError` if `sample_rate` or `channel_count` is outside the supported range."""
    if not (MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE and sample_rate == int(sample_rate)):
        raise InputError(
            f"the sample rate must be an integer from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, "
            f"not {sample_rate}."
        )
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise InputError(f"the channel count must be from 1 to {MAX_CHANNELS}, not {channel_count}.")


def to_unit_range(samples: NDArray[Any]) -> Float32:
    """Return `samples` as float32, with the full scale of an integer type mapped to [−1, 1]."""
    if samples.dtype == np.float32:
        return samples
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return samples.astype(np.float32)
    # 64-bit integers come from lists of Python ints, which hold 16-bit values.
    bit_depth = 8 * samples.itemsize if samples.itemsize < 8 else 16
    floats = samples.astype(np.float32)
    floats *= 2.0 ** (1 - bit_depth)
    is_unsigned = samples.dtype.kind == "u"
    return floats - np.float32(1) if is_unsigned else floats


@dataclass(frozen=True, eq=False, init=False)
class Audio:
    """`samples`, shaped (samples,) or (samples, channels), and their sample `rate` in Hz.

    Integer samples are scaled to [−1, 1], and a (channels, samples) array is transposed.
    """

    samples: Float32
    rate: int

    def __init__(self, samples: ArrayLike, rate: int) -> None:
        values = np.asarray(samples)
        if values.dtype.kind not in "fiu" or values.ndim not in (1, 2):
            raise InputError(
                "samples must be real numbers, shaped (samples,) or (samples, channels), "
                f"not {values.dtype} shaped {values.shape}."
            )
        is_channels_first = values.ndim == 2 and 0 < len(values) <= MAX_CHANNELS < values.shape[1]
        if is_channels_first:
            values = values.T
        validate_audio_layout(rate, values.shape[1] if values.ndim == 2 else 1)
        if values.shape[1:] == (1,):
            values = values[:, 0]
        floats = to_unit_range(values)
        is_bounded = values.dtype.kind != "f" and values.itemsize < 8
        # NaN fails every comparison, so this rejects it too.
        if not (
            is_bounded or -MAX_AMPLITUDE <= floats.min(initial=0) <= floats.max(initial=0) <= MAX_AMPLITUDE
        ):
            raise InputError(
                f"some samples are NaN, infinite or above {MAX_AMPLITUDE:g} in magnitude. "
                "Pass finite samples, scaled to the range −1 to 1."
            )
        object.__setattr__(self, "samples", floats)
        object.__setattr__(self, "rate", int(rate))

    @property
    def channels(self) -> int:
        return 1 if self.samples.ndim == 1 else int(self.samples.shape[1])

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    @property
    def duration(self) -> Seconds:
        return self.sample_count / self.rate

    def iterate_chunks(self) -> Iterator[Float32]:
        """Yield consecutive parts of `samples`."""
        chunk_size = BLOCK_SAMPLES // self.channels
        return (self.samples[start : start + chunk_size] for start in range(0, self.sample_count, chunk_size))

    def count_peak_samples(self) -> int:
        """Return the number of samples at the peak amplitude. There must be at least one sample."""
        return count_samples_near_extremes(self.samples, self.samples.min(), self.samples.max())

    def compute_digest(self) -> str:
        """Return the SHA-256 of the samples, in hexadecimal."""
        return hashlib.sha256(np.ascontiguousarray(self.samples).data).hexdigest()

    def resample(self, rate: int) -> "Audio":
        """Return the audio at `rate` Hz."""
        if rate == self.rate:
            return self
        return Audio(soxr.resample(self.samples, self.rate, rate), rate)

    def slice_seconds(self, start: Seconds, end: Seconds | None) -> "Audio":
        """Return the audio from `start` to `end`, or to the end of the recording if that comes first."""
        if start == 0 and end is None:
            return self
        if start >= self.duration:
            raise InputError(
                f"start is {start:g} s, but the audio ends at {self.duration:g} s. Check the time range."
            )
        stop_index = self.sample_count if end is None else round(end * self.rate)
        return Audio(self._get_sample_range(round(start * self.rate), stop_index), self.rate)

    def _get_sample_range(self, start: int, stop: int) -> Float32:
        return self.samples[start:stop]
