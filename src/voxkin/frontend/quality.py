"""Speaker-independent measures of a recording: speech duration, SNR, bandwidth and clipping."""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from voxkin.arrays import Float32, Mask, Seconds
from voxkin.frontend.bandwidth import BANDWIDTH_FILTERBANK, UPPER_BAND_HZ, detect_band_limits, has_upper_band
from voxkin.frontend.chunks import compute_channel_stds
from voxkin.frontend.mfcc import MfccSettings
from voxkin.frontend.speech import VadConfig, compute_frame_power, find_nonsilent_frames

if TYPE_CHECKING:
    from voxkin.frontend.analysis import Analysis

# The wideband filterbank and the VAD equal those of the built-in GMM and HMM, which reuse the results.
WIDEBAND_FILTERBANK = MfccSettings()
NARROWBAND_FILTERBANK = MfccSettings(sample_rate=8000, high_hz=3800, bands=30)
VAD_CONFIG = VadConfig()

NOISE_QUANTILE = 0.1
MIN_CLIPPED_STD = 0.1


class SoundClass(IntEnum):
    """What a recording contains. These are the speech classifier's outputs, in order."""

    SPEECH = 0
    NON_SPEECH = 1
    TOO_SLOW = 2  # the stated sample rate is too low, or two channels are interleaved
    TOO_FAST = 3  # the stated sample rate is too high


@dataclass(frozen=True)
class Quality:
    speech_seconds: Seconds
    snr_db: float  # mean speech power over the 10th percentile of the non-silent frames' power
    is_wideband: bool  # whether there is speech above the telephone band, regardless of the sample rate
    clipped_fraction: float  # samples at the peak amplitude, as a fraction of the speech samples
    sound_class: SoundClass = SoundClass.SPEECH  # `Model.prepare` sets it, if the model has a classifier
    is_band_limited: bool = False  # wideband, but without the top of the upper band, as after a codec
    is_upper_band_masked: bool = False  # wideband, but steady noise hides most of the upper band

    @property
    def is_full_band(self) -> bool:
        return self.is_wideband and not self.is_band_limited and not self.is_upper_band_masked


def estimate_quality(analysis: "Analysis") -> Quality:
    """Measure a recording. `Analysis.quality` caches the result."""
    audio = analysis.audio
    filterbank = select_quality_filterbank(audio.rate)
    speech_mask = get_quality_speech_mask(analysis)
    if not speech_mask.any():
        # Severe clipping defeats the VAD. Quantization noise is also at its peak, so check the level.
        is_loud = compute_channel_stds(audio.iterate_chunks()) > MIN_CLIPPED_STD
        clipped_fraction = audio.count_peak_samples() / audio.sample_count if is_loud else 0
        return Quality(speech_seconds=0, snr_db=0, is_wideband=False, clipped_fraction=clipped_fraction)

    speech_seconds = int(speech_mask.sum()) * filterbank.frame_shift_seconds
    power = compute_quality_frame_power(analysis)
    noise_power = np.quantile(power[find_nonsilent_frames(power)], NOISE_QUANTILE)
    snr_db = 10 * np.log10(power[speech_mask].mean() / noise_power)
    excerpts = analysis.excerpts  # the bandwidth selects the subsystems, which score only these
    # A `StreamedAudio` has counted them while the excerpts were read.
    clipped_fraction = audio.count_peak_samples() / (speech_seconds * audio.rate)
    is_wideband = filterbank is WIDEBAND_FILTERBANK and has_upper_band(
        excerpts.get_samples(BANDWIDTH_FILTERBANK.sample_rate),
        excerpts.get_mel_energies(BANDWIDTH_FILTERBANK),
    )
    is_band_limited = is_upper_band_masked = False
    if is_wideband:
        is_band_limited, is_upper_band_masked = detect_band_limits(
            excerpts.get_mel_energies(BANDWIDTH_FILTERBANK)
        )
    return Quality(
        speech_seconds=round(speech_seconds, 2),
        snr_db=float(snr_db),
        is_wideband=is_wideband,
        clipped_fraction=min(clipped_fraction, 1),
        is_band_limited=is_band_limited,
        is_upper_band_masked=is_upper_band_masked,
    )


def get_quality_speech_mask(analysis: "Analysis") -> Mask:
    """Return the frames that `Quality.speech_seconds` counts, (frames,), at a shift of 10 ms."""
    return analysis.get_speech_mask(select_quality_filterbank(analysis.audio.rate), VAD_CONFIG)


def get_quality_mel_energies(analysis: "Analysis") -> Float32:
    """Return the energies, (frames, bands), from which `get_quality_speech_mask` is computed."""
    return analysis.get_mel_energies(select_quality_filterbank(analysis.audio.rate))


def compute_quality_frame_power(analysis: "Analysis") -> Float32:
    """Return the power of each frame of `get_quality_speech_mask`, (frames,)."""
    return compute_frame_power(
        get_quality_mel_energies(analysis), select_quality_filterbank(analysis.audio.rate)
    )


def select_quality_filterbank(sample_rate: int) -> MfccSettings:
    return WIDEBAND_FILTERBANK if sample_rate >= 2 * UPPER_BAND_HZ[1] else NARROWBAND_FILTERBANK
