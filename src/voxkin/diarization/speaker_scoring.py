"""Scoring the speakers of a diarized recording against a voiceprint, and removing one's speech."""

import math

import numpy as np

from voxkin.arrays import Mask
from voxkin.checks.audio_quality import find_quality_problem
from voxkin.diarization.turns import Diarization, Turn
from voxkin.frontend.audio import Audio
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery, Probe

# A calibration is fitted on tests of a few seconds, so longer speech is scored in segments of that duration.
SEGMENT_SECONDS = 6
MAX_SEGMENT_COUNT = 4
REMOVAL_MARGIN_SECONDS = 0.1  # for the quiet start and end of a turn
KEPT_MARGIN_SECONDS = 0.3  # the VAD estimates the noise from it


def cut_speaker_segments(audio: Audio, diarization: Diarization, label: str) -> list[Audio]:
    """Join the turns of `label`, and return equal segments that are spread evenly over that speech."""
    samples = np.concatenate(
        [audio.slice_seconds(turn.start, turn.end).samples for turn in diarization.get_turns(label)]
    )
    segments = np.array_split(samples, math.ceil(len(samples) / (SEGMENT_SECONDS * audio.rate)))
    indices = np.linspace(0, len(segments) - 1, min(len(segments), MAX_SEGMENT_COUNT)).round().astype(int)
    return [Audio(segments[index], audio.rate) for index in indices]


def prepare_usable_probes(model: Model, segments: list[Audio]) -> list[Probe]:
    """Omit the segments that a verification would not score, such as music on hold."""
    probes = [model.prepare(segment) for segment in segments]
    return [probe for probe in probes if not find_quality_problem(probe.quality)]


def compute_mean_llr(model: Model, probes: list[Probe], gallery: Gallery) -> float | None:
    """Return the mean LLR against the gallery's only voiceprint, or None if no probe can be scored.

    The mean, unlike the maximum, gives an impostor no further chances in a longer recording.
    """
    if model.calibration is None or not probes:
        return None
    measurements = np.concatenate([model.compute_trial_measurements(probe, gallery) for probe in probes])
    llrs = model.calibration.compute_llrs(measurements)
    llrs = llrs[np.isfinite(llrs)]
    return float(llrs.mean()) if len(llrs) else None


def score_speakers(
    model: Model, audio: Audio, diarization: Diarization, gallery: Gallery
) -> dict[str, float]:
    """Return `compute_mean_llr` by label, for the speakers that can be scored."""
    llrs = {}
    for speaker in diarization.speakers:
        probes = prepare_usable_probes(model, cut_speaker_segments(audio, diarization, speaker.label))
        llr = compute_mean_llr(model, probes, gallery)
        if llr is not None:
            llrs[speaker.label] = llr
    return llrs


def remove_speakers(audio: Audio, diarization: Diarization, labels: set[str]) -> Audio:
    """Cut out the turns of `labels`, and any sound that is far from the other speakers' turns.

    The breaths and background sounds of a loud speaker would count as speech once that speaker is removed.
    """
    removed_turns = [turn for turn in diarization.turns if turn.speaker in labels]
    kept_turns = [turn for turn in diarization.turns if turn.speaker not in labels]
    is_kept = ~_build_sample_mask(audio, removed_turns, REMOVAL_MARGIN_SECONDS)
    if kept_turns:  # otherwise the other speaker may be too quiet to have turns
        is_kept &= _build_sample_mask(audio, kept_turns, KEPT_MARGIN_SECONDS)
    return Audio(audio.samples[is_kept], audio.rate)


def _build_sample_mask(audio: Audio, turns: list[Turn], margin_seconds: float) -> Mask:
    mask = np.zeros(len(audio.samples), bool)
    for turn in turns:
        start = max(turn.start - margin_seconds, 0)
        mask[round(start * audio.rate) : round((turn.end + margin_seconds) * audio.rate)] = True
    return mask
