"""The prediction behind the enrollment flag `goat`: whether a speaker's false reject rate will be high.

A few seconds of the new speech are held out, and scored against all of the speaker's other speech. This
simulates the next verification. `benchmarks/goat_flag.py` measures how well it predicts.

Within one recording session, the size of the held-out LLR hardly correlates with the false reject rate in
later sessions. So only a negative LLR sets the flag, which also makes it independent of the threshold.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxkin.arrays import Seconds
from voxkin.frontend.audio import Audio
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.inference.verdict import VOICE_MISMATCH

# With less speech on either side, a low LLR indicates the duration and not the speaker.
MIN_HELD_OUT_SECONDS = 2
MIN_REMAINING_SECONDS = 8


def has_high_false_reject_risk(
    model: Model, probes: Sequence[Probe], previous_voiceprint: Voiceprint | None
) -> bool:
    """Return whether the first and the last of `probes` each mismatch all of the speaker's other speech.

    `previous_voiceprint` must belong to `model`. Returns False if there is too little speech to tell.
    """
    if not _is_last_speech_mismatch(model, probes, previous_voiceprint):
        return False
    # One outlier among several utterances does not predict false rejects.
    return len(probes) == 1 or _is_last_speech_mismatch(model, probes[::-1], previous_voiceprint)


def _is_last_speech_mismatch(
    model: Model, probes: Sequence[Probe], previous_voiceprint: Voiceprint | None
) -> bool:
    remaining = list(probes)
    held_out: list[Probe] = []
    while remaining and _sum_speech_seconds(held_out) < MIN_HELD_OUT_SECONDS:
        held_out.insert(0, remaining.pop())
    remaining_seconds = _sum_speech_seconds(remaining)
    if previous_voiceprint is not None:
        remaining_seconds += previous_voiceprint.speech_seconds
    if _sum_speech_seconds(held_out) < MIN_HELD_OUT_SECONDS or remaining_seconds < MIN_REMAINING_SECONDS:
        return False

    test_probe = _concatenate_probes(model, held_out)
    voiceprint = model.enroll(remaining, previous_voiceprint, test_probes=[test_probe])
    [verdict] = model.judge(test_probe, model.gather([voiceprint]))
    return verdict.reason_code == VOICE_MISMATCH.reason_code


def _sum_speech_seconds(probes: Sequence[Probe]) -> Seconds:
    return sum(probe.quality.speech_seconds for probe in probes)


def _concatenate_probes(model: Model, probes: Sequence[Probe]) -> Probe:
    """Return one probe without a transcript. Scored separately, short utterances would get low LLRs."""
    if len(probes) == 1:
        return replace(probes[0], text=None)  # shares the cached features
    sample_rate = min(probe.audio.rate for probe in probes)
    samples = np.concatenate([probe.audio.resample(sample_rate).samples for probe in probes])
    return model.prepare(Audio(samples, sample_rate))
