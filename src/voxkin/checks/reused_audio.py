"""The check that a recording does not repeat audio from the claimed speaker's enrollment."""

from voxkin.checks.base import PASSED, CheckResult, Trial
from voxkin.frontend.audio_fingerprint import is_audio_reused

REUSED_ENROLLMENT = CheckResult(
    "fail",
    "reused_enrollment",
    "the recording repeats audio from the speaker's enrollment. Use a new recording.",
)


def check_reused_audio(trial: Trial) -> CheckResult:
    """Only a voiceprint from a store has an audio fingerprint, so `compare` and `evaluate` always pass."""
    is_reused = is_audio_reused(trial.probe.analysis, trial.voiceprint.audio_fingerprint)
    return REUSED_ENROLLMENT if is_reused else PASSED
