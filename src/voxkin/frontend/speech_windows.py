"""Cutting a conversation's speech into short windows, each of which is likely to have one speaker."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from voxkin.arrays import Float64, Int64, Mask
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.quality import NARROWBAND_FILTERBANK
from voxkin.frontend.speech import VadConfig, compute_frame_power
from voxkin.kernels import vad

FRAME_SHIFT_SECONDS = NARROWBAND_FILTERBANK.frame_shift_seconds
VAD_CONFIG = VadConfig(hangover_ms=0)
REFERENCE_LEVEL_PERCENTILE = 90  # of the speech frames' power
# Hysteresis, in dB below the reference level. It removes breaths and distant talkers.
MAX_SEGMENT_PEAK_DB = 20
MAX_FRAME_DB = 30
SEGMENT_GAP_FRAMES = 20
PADDING_FRAMES = 10
MAX_PAUSE_FRAMES = 30  # between padded segments of one region
MAX_WINDOW_FRAMES = 160
MIN_CUT_PAUSE_FRAMES = 10
MIN_CUT_WINDOW_FRAMES = 70  # on each side of a cut at a pause


def find_speech_windows(analysis: Analysis) -> Int64:
    """Return the start and stop frame of each window, shaped (windows, 2). They do not overlap."""
    is_speech = _detect_foreground_speech(analysis)
    pauses = _find_runs(~is_speech)
    pauses = pauses[pauses[:, 1] - pauses[:, 0] >= MIN_CUT_PAUSE_FRAMES]
    regions = _join_runs(_find_runs(vad.dilate_mask(is_speech, PADDING_FRAMES)), MAX_PAUSE_FRAMES)
    windows = [window for start, stop in regions.tolist() for window in _split_region(start, stop, pauses)]
    return np.array(windows, np.int64).reshape(-1, 2)


def compute_durations(windows: Int64) -> Float64:
    """Return the seconds between each start and stop frame of `windows`, (windows, 2)."""
    return (windows[:, 1] - windows[:, 0]) * FRAME_SHIFT_SECONDS


def _detect_foreground_speech(analysis: Analysis) -> Mask:
    speech_mask = analysis.get_speech_mask(NARROWBAND_FILTERBANK, VAD_CONFIG)
    if not speech_mask.any():
        return speech_mask
    power = compute_frame_power(analysis.get_mel_energies(NARROWBAND_FILTERBANK), NARROWBAND_FILTERBANK)
    reference_power = np.percentile(power[speech_mask], REFERENCE_LEVEL_PERCENTILE)
    is_audible: Mask = speech_mask & (power > reference_power * 10 ** (-MAX_FRAME_DB / 10))
    for start, stop in _join_runs(_find_runs(is_audible), SEGMENT_GAP_FRAMES):
        if power[start:stop].max() <= reference_power * 10 ** (-MAX_SEGMENT_PEAK_DB / 10):
            is_audible[start:stop] = False
    return is_audible


def _split_region(start: int, stop: int, pauses: Int64) -> Iterator[tuple[int, int]]:
    """Cut at the longest pauses, where the speaker is most likely to change, and else into equal parts."""
    centers = pauses.sum(axis=1) // 2
    pending = [(start, stop)]
    while pending:
        start, stop = pending.pop()
        first, last = np.searchsorted(centers, [start + MIN_CUT_WINDOW_FRAMES, stop - MIN_CUT_WINDOW_FRAMES])
        if stop - start > MAX_WINDOW_FRAMES and first < last:
            cut = int(centers[first + np.diff(pauses[first:last]).argmax()])
            pending += [(cut, stop), (start, cut)]
        else:
            window_count = math.ceil((stop - start) / MAX_WINDOW_FRAMES)
            yield from pairwise(np.linspace(start, stop, window_count + 1).round().astype(int).tolist())


def _join_runs(runs: Int64, max_gap_frames: int) -> Int64:
    if not len(runs):
        return runs
    is_long_gap = runs[1:, 0] - runs[:-1, 1] >= max_gap_frames
    return np.column_stack([runs[np.append(True, is_long_gap), 0], runs[np.append(is_long_gap, True), 1]])


def _find_runs(mask: Mask) -> Int64:
    """Return the start and stop index of each run of true values, shaped (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
