"""Audio fingerprints, which recognize a recording again, and not its words or its speaker.

A code has the signs of 125 filters over 160 ms of the log-mel spectrogram. The filters pass only the ripple
between adjacent bands, at modulation frequencies of about 9 to 22 Hz. That detail survives a codec or a room,
and differs between two utterances of one word. The level, the spectral envelope and the phase are discarded.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from voxkin.arrays import Float32, Mask, Seconds
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.quality import get_quality_mel_energies, get_quality_speech_mask
from voxkin.kernels.code_alignment import score_matching_runs

Codes: TypeAlias = NDArray[np.uint8]  # (codes, CODE_BYTES)

# Stored fingerprints depend on the constants of this block.
CODE_BYTES = 16
BANDS = slice(2, 29)  # up to 3.4 kHz, where the wideband and the narrowband filterbank nearly coincide
ENERGY_FLOOR = 0.01  # of a band's mean speech energy, so that faint noise has little effect
WINDOW_FRAMES = 16
MODULATION_ORDERS = (3, 4, 5, 6, 7)  # half cycles in a window
STRIDE_FRAMES = 4  # between stored codes. A test has a code for every frame, so it may start anywhere.

CODES_PER_SECOND = 100 // STRIDE_FRAMES
MAX_PAUSE_CODES = CODES_PER_SECOND  # a longer pause is shortened to this

# Scores are in bits. Unrelated codes have a mean distance of 62.5.
NEUTRAL_DISTANCE = 53
MIN_REUSE_SCORE = 90  # a rehearsed passphrase, said again, can score 80
# The best chance run grows with the logarithm of the number of code pairs (Karlin and Altschul, 1990).
BASE_RUN_PENALTY = 125
BASE_PAIR_COUNT = 100_000
RUN_PENALTY_PER_NAT = 15

BLOCK_FRAMES = 1 << 12  # the temporary arrays stay in the CPU cache


class FrameCodes(NamedTuple):
    codes: Codes  # one for each frame, or none if the recording has no speech
    speech_mask: Mask  # (frames,)


def _build_modulation_filters() -> Float32:
    """Return windowed cosines that each sum to 0, shaped (orders, WINDOW_FRAMES)."""
    phases = np.pi * (np.arange(WINDOW_FRAMES) + 0.5) / WINDOW_FRAMES
    window = np.sin(phases)
    cosines = np.cos(np.outer(MODULATION_ORDERS, phases))
    filters = window * (cosines - np.average(cosines, axis=1, weights=window)[:, None])
    return np.asarray(filters, np.float32)


MODULATION_FILTERS = _build_modulation_filters()


def deserialize_fingerprint(content: bytes = b"") -> Codes:
    """Invert `tobytes`. The default is the empty fingerprint."""
    return np.frombuffer(content, np.uint8, len(content) // CODE_BYTES * CODE_BYTES).reshape(-1, CODE_BYTES)


def extend_fingerprint(fingerprint: Codes, analyses: Sequence[Analysis], max_seconds: Seconds) -> Codes:
    """Return `fingerprint` with the speech of `analyses` appended. Only the last `max_seconds` are kept."""
    parts = [fingerprint]
    for analysis in analyses:
        codes, speech_mask = get_frame_codes(analysis)
        is_speech = speech_mask[::STRIDE_FRAMES]
        if is_speech.any():
            padded_mask = np.pad(is_speech, MAX_PAUSE_CODES // 2)
            is_near_speech = sliding_window_view(padded_mask, MAX_PAUSE_CODES // 2 * 2 + 1).any(axis=1)
            parts.append(codes[::STRIDE_FRAMES][is_near_speech])
    return np.concatenate(parts)[-round(max_seconds * CODES_PER_SECOND) :]


def is_audio_reused(analysis: Analysis, fingerprint: Codes) -> bool:
    """Return whether any part of the recording repeats audio that is in `fingerprint`."""
    return score_reuse(analysis, fingerprint) >= MIN_REUSE_SCORE


def score_reuse(analysis: Analysis, fingerprint: Codes) -> int:
    """Return the evidence for reuse in bits, which is 0 for almost every new recording."""
    if not len(fingerprint) or not analysis.quality.speech_seconds:
        return 0
    codes, speech_mask = get_frame_codes(analysis)
    pair_count = int(speech_mask.sum()) * len(fingerprint)
    run_penalty = BASE_RUN_PENALTY + RUN_PENALTY_PER_NAT * max(math.log(pair_count / BASE_PAIR_COUNT), 0)
    test_codes = codes.view(np.uint64)
    reference_codes = fingerprint.view(np.uint64).T.copy()
    return score_matching_runs(
        test_codes, speech_mask, reference_codes, STRIDE_FRAMES, NEUTRAL_DISTANCE, round(run_penalty)
    )


def get_frame_codes(analysis: Analysis) -> FrameCodes:
    """Return the codes of the whole recording, also if it is long."""
    return analysis.get_summary("fingerprint_codes", lambda: _compute_frame_codes(analysis))


def _compute_frame_codes(analysis: Analysis) -> FrameCodes:
    speech_mask = get_quality_speech_mask(analysis)
    if not speech_mask.any():
        return FrameCodes(deserialize_fingerprint(), speech_mask)
    energies = get_quality_mel_energies(analysis)[:, BANDS]
    mean_energies = energies.mean(axis=0, where=speech_mask[:, None])
    floors = np.maximum(ENERGY_FLOOR * mean_energies, np.finfo(np.float32).tiny)
    blocks = []
    for start in range(0, len(energies), BLOCK_FRAMES):
        stop = min(start + BLOCK_FRAMES, len(energies))
        frame_indices = np.arange(start - WINDOW_FRAMES // 2, stop + WINDOW_FRAMES // 2 - 1)
        blocks.append(_encode_windows(energies[frame_indices.clip(0, len(energies) - 1)] + floors))
    return FrameCodes(np.concatenate(blocks), speech_mask)


def _encode_windows(energies: Float32) -> Codes:
    """Return a code for each WINDOW_FRAMES consecutive frames of `energies`, (frames, bands)."""
    ripple = np.diff(np.log(energies), n=2, axis=1)
    windows = sliding_window_view(ripple, WINDOW_FRAMES, axis=0)  # (windows, bands, WINDOW_FRAMES)
    responses = MODULATION_FILTERS @ windows.swapaxes(1, 2)
    return np.packbits(responses.reshape(len(windows), -1) > 0, axis=1)
