"""From mel energies to the feature frames of the speech (Neiberg 3.3)."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from voxkin.arrays import Float32, Float64, Int32, Mask, Seconds
from voxkin.frontend.audio import Audio
from voxkin.frontend.channels import select_channel
from voxkin.frontend.mfcc import MfccSettings, compute_cepstra, mel_energies
from voxkin.frontend.speech import VadConfig, compute_frame_power, detect_speech, find_nonsilent_frames
from voxkin.kernels import spectrum, vad

BLOCK_FRAMES = 1 << 15  # bounds the temporary arrays of a long recording


class FeatureConfig(MfccSettings):
    """MFCC options, plus deltas, cepstral mean normalization (CMN) and VAD. See docs/recipes.md."""

    cepstra: int = Field(default=30, ge=1)
    deltas: int = Field(default=1, ge=0, le=3)
    delta_window: int = Field(default=2, ge=1, le=10)
    subtract_mean: bool | Literal["level"] = True
    remove_images: bool = False
    speech: VadConfig = VadConfig()

    @property
    def dimensions(self) -> int:
        return self.cepstra * (1 + self.deltas)

    @property
    def normalized_column_count(self) -> int:
        """CMN applies to C0 alone if `subtract_mean` is "level", and otherwise to all cepstra or none."""
        if self.subtract_mean == "level":
            return 1 if self.c0 else 0
        return self.cepstra if self.subtract_mean else 0


class WaveformConfig(FeatureConfig):
    """For a model that takes samples: each frame is the samples of one frame shift."""

    @property
    def dimensions(self) -> int:
        return self.shift_samples


class Features(NamedTuple):
    """The frames that remain after non-speech is dropped."""

    frames: Float32  # (kept frames, dimensions)
    frame_indices: Int32  # (kept frames,): the index of each among all frames of the recording

    def get_time_spans(self, starts: ArrayLike, stops: ArrayLike, frame_shift: Seconds) -> Float64:
        """Return the start and end time in the recording of each `frames[start:stop]`, (spans, 2)."""
        first_frames = self.frame_indices[np.asarray(starts)]
        last_frames = self.frame_indices[np.asarray(stops) - 1]
        spans: Float64 = np.column_stack([first_frames, last_frames + 1]) * frame_shift
        return spans.round(4)


def extract_features(audio: Audio, settings: FeatureConfig) -> Float32:
    """Return the features of the speech in `audio`, shaped (speech frames, dimensions).

    To compute several kinds of features from one recording, use `Analysis`, which shares the common steps.
    """
    samples = select_channel(audio).resample(settings.sample_rate).samples
    energies = mel_energies(samples, settings)
    speech_mask = detect_speech(energies, settings, settings.speech)
    if isinstance(settings, WaveformConfig):
        return select_waveform_frames(samples, speech_mask, settings).frames
    return build_features(energies, speech_mask, settings).frames


def select_waveform_frames(samples: Float32, speech_mask: Mask, config: WaveformConfig) -> Features:
    """Return the `samples` of the speech, in frames that do not overlap."""
    frames = samples[: len(speech_mask) * config.dimensions].reshape(len(speech_mask), config.dimensions)
    return Features(frames[speech_mask], np.flatnonzero(speech_mask).astype(np.int32))


def build_features(
    energies: Float32, speech_mask: Mask, config: FeatureConfig, *, margin: Seconds = 0
) -> Features:
    """Compute cepstra and deltas from `energies` (frames, bands), apply CMN, and drop non-speech frames.

    The mean is taken over `speech_mask` (frames,). Non-silent frames within `margin` seconds of speech are
    kept too. Deltas are computed before frames are dropped, so that none spans a discontinuity. The
    arguments are not modified.
    """
    keep_mask = speech_mask
    if margin:
        near_speech = vad.dilate_mask(speech_mask, config.seconds_to_frames(margin))
        nonsilent = find_nonsilent_frames(compute_frame_power(energies, config))
        keep_mask = speech_mask | (near_speech & nonsilent)

    frames = np.empty((np.count_nonzero(keep_mask), config.dimensions), np.float32)
    max_energy = float(energies.max(initial=0))
    context_frames = config.deltas * config.delta_window
    row = 0
    for start in range(0, len(energies), BLOCK_FRAMES):
        context_start = max(start - context_frames, 0)
        block_energies = energies[context_start : start + BLOCK_FRAMES + context_frames]
        block = np.empty((len(block_energies), config.dimensions), np.float32)
        block[:, : config.cepstra] = compute_cepstra(block_energies, config, max_energy)
        spectrum.append_deltas(block, config.cepstra, config.delta_window)
        kept_frames = block[start - context_start :][:BLOCK_FRAMES][keep_mask[start : start + BLOCK_FRAMES]]
        frames[row : row + len(kept_frames)] = kept_frames
        row += len(kept_frames)
    subtract_cepstral_mean(frames, speech_mask[keep_mask], config)
    return Features(frames, np.flatnonzero(keep_mask).astype(np.int32))


def spans_to_speech_mask(spans: Float64, frame_count: int, frame_shift: Seconds) -> Mask:
    """Return which frames, (frame_count,), have their center in one of the sorted (start, end) `spans`."""
    center_times = (np.arange(frame_count) + 0.5) * frame_shift
    boundaries_passed = np.searchsorted(spans.ravel(), center_times, side="right")
    return np.asarray(boundaries_passed % 2 == 1)


def subtract_cepstral_mean(frames: Float32, speech_mask: Mask, config: FeatureConfig) -> None:
    """Apply CMN in place, with the mean over `speech_mask`."""
    if not config.subtract_mean or not speech_mask.any():
        return
    static = frames[:, : config.normalized_column_count]
    static -= static[speech_mask].mean(axis=0, dtype=np.float64).astype(np.float32)
