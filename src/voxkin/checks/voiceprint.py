"""The check that the claimed speaker's voiceprint was enrolled from speech."""

from voxkin.checks.base import PASSED, CheckResult, Trial


def check_voiceprint_has_speech(trial: Trial) -> CheckResult:
    if trial.voiceprint.speech_seconds:
        return PASSED
    return CheckResult("undecided", "empty_voiceprint", "the voiceprint has no speech. Enroll again.")
