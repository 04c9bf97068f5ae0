"""The excerpts of a long recording, on which its voice is scored and enrolled.

The evidence about a voice saturates after a few minutes of speech, while its cost grows with the duration.
"""

import numpy as np

from voxkin.arrays import Float32, Int64, Mask, Seconds
from voxkin.frontend.audio import Audio
from voxkin.kernels.vad import dilate_mask

MAX_WHOLE_RECORDING_SECONDS = 300  # a recording up to this duration is processed whole
FRAMES_PER_SECOND = 100
EXCERPT_COUNT = 48  # the joined excerpts must not be a long recording themselves
EXCERPT_FRAMES = 500
MARGIN_FRAMES = 50  # around the speech, so that the excerpts' own VAD finds the noise floor
CUT_SEARCH_FRAMES = 50  # on each side of an excerpt's nominal start and end


def is_long_recording(audio: Audio) -> bool:
    return is_long_duration(audio.duration)


def is_long_duration(duration: Seconds) -> bool:
    return duration > MAX_WHOLE_RECORDING_SECONDS


def select_excerpt_frames(speech_mask: Mask, power: Float32) -> Mask:
    """Return which frames are in the excerpts. The arguments and the result are (frames,), at 10 ms.

    Long pauses are removed, and the excerpts are spread evenly over the rest. Each is cut at quiet frames.
    """
    is_near_speech = dilate_mask(speech_mask, MARGIN_FRAMES)
    frame_indices = np.flatnonzero(is_near_speech)
    if len(frame_indices) <= EXCERPT_COUNT * EXCERPT_FRAMES:
        return is_near_speech
    kept_power = power[frame_indices]
    is_selected = np.zeros_like(speech_mask)
    for nominal_start in np.linspace(0, len(frame_indices) - EXCERPT_FRAMES, EXCERPT_COUNT).astype(int):
        start = _find_quietest_frame(kept_power, nominal_start)
        stop = _find_quietest_frame(kept_power, nominal_start + EXCERPT_FRAMES)
        is_selected[frame_indices[start:stop]] = True
    return is_selected


def join_selected_frames(audio: Audio, is_selected: Mask) -> Audio:
    """Return the samples of the frames where `is_selected`, (frames,), is true for at least one."""
    boundaries: Int64 = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
    spans = np.minimum(boundaries * audio.rate // FRAMES_PER_SECOND, audio.sample_count).reshape(-1, 2)
    samples = np.empty(int(np.diff(spans).sum()), np.float32)
    offset = 0
    copied_count = 0
    for chunk in audio.iterate_chunks():
        for start, stop in np.clip(spans - offset, 0, len(chunk)).tolist():
            samples[copied_count : copied_count + stop - start] = chunk[start:stop]
            copied_count += stop - start
        offset += len(chunk)
    return Audio(samples, audio.rate)


def _find_quietest_frame(power: Float32, center: int) -> int:
    start = max(center - CUT_SEARCH_FRAMES, 0)
    return start + int(power[start : center + CUT_SEARCH_FRAMES].argmin())
