"""Checks that a recording has enough undistorted speech, at the right sample rate."""

import math

from voxkin.arrays import Seconds
from voxkin.checks.base import PASSED, CheckResult, Trial
from voxkin.frontend.quality import Quality, SoundClass

MIN_SPEECH_SECONDS = 0.4
MAX_CLIPPED_FRACTION = 0.3

SOUND_CLASS_RESULTS = {
    SoundClass.SPEECH: PASSED,
    SoundClass.NON_SPEECH: CheckResult(
        "undecided",
        "not_speech",
        "the sound is not speech, or noise or music masks the speech. Record speech, near the microphone.",
    ),
    SoundClass.TOO_SLOW: CheckResult(
        "undecided",
        "audio_too_slow",
        "the audio sounds slowed down: its sample rate is set too low, or interleaved stereo was passed as "
        "mono. Pass the sample rate and the channel count that it was recorded with.",
    ),
    SoundClass.TOO_FAST: CheckResult(
        "undecided",
        "audio_too_fast",
        "the audio sounds sped up: its sample rate is set too high, or mono was passed as stereo. "
        "Pass the sample rate and the channel count that it was recorded with.",
    ),
}


def check_clipping(trial: Trial) -> CheckResult:
    return _validate_clipping(trial.probe.quality)


def check_speech_duration(trial: Trial) -> CheckResult:
    return _validate_speech_duration(trial.probe.quality, MIN_SPEECH_SECONDS)


def check_sound_class(trial: Trial) -> CheckResult:
    return SOUND_CLASS_RESULTS[trial.probe.quality.sound_class]


def find_quality_problem(quality: Quality, min_speech_seconds: Seconds = MIN_SPEECH_SECONDS) -> str | None:
    """Apply these checks outside a trial, such as in enrollment, and return the first failure's message."""
    results = (
        _validate_clipping(quality),
        _validate_speech_duration(quality, min_speech_seconds),
        SOUND_CLASS_RESULTS[quality.sound_class],
    )
    for result in results:
        if result.status != "pass":
            return result.message
    return None


def _validate_clipping(quality: Quality) -> CheckResult:
    if quality.clipped_fraction > MAX_CLIPPED_FRACTION:
        message = f"{quality.clipped_fraction:.0%} of the sound is clipped. Record it again, more quietly."
        return CheckResult("undecided", "clipping", message)
    return PASSED


def _validate_speech_duration(quality: Quality, min_speech_seconds: Seconds) -> CheckResult:
    if not quality.speech_seconds:
        message = "no speech was found, only silence, noise or tones. Record 2 s of speech, in a quiet place."
        return CheckResult("undecided", "no_speech", message)
    if quality.speech_seconds < min_speech_seconds:
        missing_seconds = math.ceil(10 * (min_speech_seconds - quality.speech_seconds)) / 10
        message = f"too little speech. Record at least {missing_seconds:g} s more, and better 2 s."
        return CheckResult("undecided", "speech_too_short", message)
    return PASSED
