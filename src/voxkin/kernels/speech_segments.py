"""The voice activity detection (VAD) decision for one recording. `frontend.speech` describes the rules."""

from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float32, Mask
from voxkin.kernels.jit import compile_helper, compile_kernel
from voxkin.kernels.vad import (
    compute_spectral_change,
    count_broadband_frames,
    dilate_mask,
    estimate_noise_floor,
)

DIGITAL_SILENCE_RATIO = np.float32(1e-9)  # relative to the maximum frame power
MIN_PEAK_FRACTION = 0.05  # of the frames must sustain the peak level, which excludes clicks
MAX_TONE_LEAKAGE = 0.01  # the fraction of energy that one or two tones leave outside their own bands
MIN_BROADBAND_FRACTION = 0.25  # of a segment's frames
MIN_SHAPE_CHANGE_RATIO = 0.15  # relative to `min_change`; rumble changes in level but not in spectral shape
MIN_STEADY_FRAMES = 5  # what a segment needs between its onset and its offset in order to be classified


class VadParameters(NamedTuple):
    """A `VadConfig` for one filterbank, in frames and power ratios."""

    band_weights: Float32  # (bands,): from mel energies to power
    above_noise_ratio: np.float32
    below_peak_ratio: np.float32
    min_change: float
    noise_radius: int
    min_peak_frames: int
    edge_frames: int  # at each end of a segment, which the classification skips
    neighbor_frames: int
    hangover_frames: int


@compile_helper
def _find_ranked_power(power: Float32, candidates: Mask, rank: int) -> np.float32:
    """Return the `rank`-th highest `power` among `candidates`, by bisection on its bit pattern."""
    power_bits = power.view(np.int32)  # non-negative floats have the same order as their bit patterns
    result_bits = 0
    for bit in range(30, -1, -1):
        threshold = np.int32(result_bits | (1 << bit))
        count = 0
        for t in range(len(power_bits)):
            count += candidates[t] & (power_bits[t] >= threshold)
        if count >= rank:
            result_bits |= 1 << bit
    return np.float32(np.int32(result_bits).view(np.float32))


@compile_helper
def _find_run_end(mask: Mask, start: int) -> int:
    """Return the index after the run of equal values that begins at `start`."""
    stop = start + 1
    while stop < len(mask) and mask[stop] == mask[start]:
        stop += 1
    return stop


@compile_helper
def _is_speech_segment(energies: Float32, parameters: VadParameters) -> bool:
    change, shape_change = compute_spectral_change(energies)
    if change < parameters.min_change or shape_change < MIN_SHAPE_CHANGE_RATIO * parameters.min_change:
        return False
    broadband_count = count_broadband_frames(energies, parameters.band_weights, MAX_TONE_LEAKAGE)
    return broadband_count >= MIN_BROADBAND_FRACTION * len(energies)


@compile_helper
def _select_speech_segments(
    candidates: Mask, power: Float32, energies: Float32, parameters: VadParameters, out: Mask
) -> bool:
    """Set `out` for the `candidates` near the peak level and in or near speech. Return whether any is set."""
    frame_count = len(power)
    candidate_count = 0
    for t in range(frame_count):
        candidate_count += candidates[t]
        out[t] = False
    if candidate_count <= parameters.min_peak_frames:
        return False
    peak_rank = max(parameters.min_peak_frames, int(MIN_PEAK_FRACTION * candidate_count))
    min_power = _find_ranked_power(power, candidates, peak_rank) * parameters.below_peak_ratio
    confirmed = np.empty(frame_count, np.bool_)
    for t in range(frame_count):
        out[t] = candidates[t] and power[t] > min_power

    edge_frames = parameters.edge_frames
    has_speech = False
    stop = 0
    while stop < frame_count:
        start = stop
        stop = _find_run_end(out, start)
        is_speech = False
        if out[start] and stop - start >= 2 * edge_frames + MIN_STEADY_FRAMES:
            is_speech = _is_speech_segment(energies[start + edge_frames : stop - edge_frames], parameters)
        has_speech |= is_speech
        for t in range(start, stop):
            confirmed[t] = is_speech

    near_confirmed = dilate_mask(confirmed, parameters.neighbor_frames)
    stop = 0
    while stop < frame_count:
        start = stop
        stop = _find_run_end(out, start)
        is_near = False
        for t in range(start, stop):
            is_near |= near_confirmed[t]
        for t in range(start, stop):
            out[t] &= is_near
    return has_speech


@compile_kernel
def detect_speech_frames(energies: Float32, power: Float32, parameters: VadParameters) -> Mask:
    """Return which frames are speech, (frames,), from their mel `energies` (frames, bands) and `power`."""
    frame_count = len(power)
    max_power = np.float32(0)
    for t in range(frame_count):
        max_power = max(max_power, power[t])
    nonsilent = np.empty(frame_count, np.bool_)
    has_silence = False
    for t in range(frame_count):
        nonsilent[t] = power[t] > DIGITAL_SILENCE_RATIO * max_power
        has_silence |= not nonsilent[t]

    noise_floor = estimate_noise_floor(power, nonsilent, parameters.noise_radius)
    above_noise = np.empty(frame_count, np.bool_)
    for t in range(frame_count):
        above_noise[t] = power[t] > noise_floor[t] * parameters.above_noise_ratio
    active = np.empty(frame_count, np.bool_)
    if not _select_speech_segments(above_noise, power, energies, parameters, active) and has_silence:
        # A noise gate replaces pauses with digital silence, so the noise floor was estimated from speech.
        _select_speech_segments(nonsilent, power, energies, parameters, active)

    speech_mask = dilate_mask(active, parameters.hangover_frames)
    for t in range(frame_count):
        speech_mask[t] &= nonsilent[t]
    return speech_mask
