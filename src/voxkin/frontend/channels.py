"""Selecting the channel that contains the speech. Channels are never mixed."""

from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float32, Mask
from voxkin.errors import InputError
from voxkin.frontend.audio import Audio
from voxkin.frontend.chunks import MelAccumulator, compute_channel_stds
from voxkin.frontend.mfcc import MfccSettings
from voxkin.frontend.speech import VadConfig, compute_frame_power, detect_speech

FILTERBANK = MfccSettings(sample_rate=8000, high_hz=3800, bands=24)
VAD_CONFIG = VadConfig(hangover_ms=0)
SMOOTHING_FRAMES = 15  # longer than the delay between two microphones
CROSSTALK_DB = 40  # a channel this far below the loudest contains only crosstalk
ACTIVE_RANGE_DB = 12  # a channel is active while it is this close to its own peak
MAX_BALANCE_RANGE_DB = 12  # how much one speaker's level difference between two channels may vary
MAX_OUTLIER_FRAMES = 25  # ignored at each end of that range


class _ChannelLevels(NamedTuple):
    levels_db: Float32  # (frames,)
    peak_db: float
    active_mask: Mask  # (frames,)


def select_channel(audio: Audio, channel: int | None = None) -> Audio:
    """Return `channel` (numbered from 1) or, by default, the loudest channel that contains speech.

    Raises `InputError` if `channel` is None and the channels contain different speakers.
    """
    validate_channel(channel, audio.channels)
    if audio.channels == 1:
        return audio
    index = _find_speech_channel(audio) if channel is None else channel - 1
    return Audio(np.ascontiguousarray(audio.samples[:, index]), audio.rate)


def validate_channel(channel: int | None, channel_count: int) -> None:
    if channel is not None and not 1 <= channel <= channel_count:
        raise InputError(f"there is no channel {channel}. Choose a channel from 1 to {channel_count}.")


def are_channels_identical(chunk: Float32) -> bool:
    return all(np.array_equal(chunk[:, 0], samples) for samples in chunk.T[1:])


class ChannelSelector:
    """Compares the channels of a recording, which it receives in chunks shaped (samples, channels)."""

    def __init__(self, sample_rate: int, channel_count: int) -> None:
        self._accumulators = [MelAccumulator(sample_rate, FILTERBANK) for _ in range(channel_count)]

    def add_chunk(self, chunk: Float32) -> None:
        for accumulator, samples in zip(self._accumulators, chunk.T, strict=True):
            accumulator.add_samples(samples)

    def find_speech_channel(self, iterate_chunks: Callable[[], Iterable[Float32]]) -> int:
        """Return the index of the loudest channel with speech or, from `iterate_chunks`, without any."""
        all_levels = [_measure_levels(accumulator.finish_energies()) for accumulator in self._accumulators]
        channels = {index: levels for index, levels in enumerate(all_levels) if levels is not None}
        if not channels:
            return int(compute_channel_stds(iterate_chunks()).argmax())
        return _choose_channel(channels)


def _find_speech_channel(audio: Audio) -> int:
    if all(map(are_channels_identical, audio.iterate_chunks())):
        return 0
    selector = ChannelSelector(audio.rate, audio.channels)
    for chunk in audio.iterate_chunks():
        selector.add_chunk(chunk)
    return selector.find_speech_channel(audio.iterate_chunks)


def _choose_channel(channels: dict[int, _ChannelLevels]) -> int:
    loudest_index = max(channels, key=lambda index: channels[index].peak_db)
    min_peak_db = channels[loudest_index].peak_db - CROSSTALK_DB
    audible_indices = [index for index, levels in channels.items() if levels.peak_db > min_peak_db]
    for first, second in combinations(audible_indices, 2):
        if _are_different_speakers(channels[first], channels[second]):
            raise InputError(
                f"channels {first + 1} and {second + 1} hold different voices. Choose a channel."
            )
    return loudest_index


def _measure_levels(energies: Float32) -> _ChannelLevels | None:
    """Return the smoothed levels of one channel, or None if it contains no speech."""
    speech_mask = detect_speech(energies, FILTERBANK, VAD_CONFIG)
    if not speech_mask.any():
        return None
    smoothed_power = np.convolve(compute_frame_power(energies, FILTERBANK), np.ones(SMOOTHING_FRAMES))
    centered_power = smoothed_power[SMOOTHING_FRAMES // 2 :][: len(speech_mask)]
    levels_db = 10 * np.log10(centered_power + 1e-30).astype(np.float32)
    peak_db = float(np.percentile(levels_db[speech_mask], 90))
    return _ChannelLevels(levels_db, peak_db, speech_mask & (levels_db > peak_db - ACTIVE_RANGE_DB))


def _are_different_speakers(first: _ChannelLevels, second: _ChannelLevels) -> bool:
    """One speaker gives a constant level difference between two channels; two speakers make it vary."""
    either_active = first.active_mask | second.active_mask
    balance_db = np.sort((first.levels_db - second.levels_db)[either_active])
    outlier_count = min(MAX_OUTLIER_FRAMES, len(balance_db) // 4)
    return bool(balance_db[-1 - outlier_count] - balance_db[outlier_count] > MAX_BALANCE_RANGE_DB)
