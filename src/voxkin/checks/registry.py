"""The checks that every trial goes through."""

from collections.abc import Sequence

from voxkin.checks.audio_quality import check_clipping, check_sound_class, check_speech_duration
from voxkin.checks.base import Check, CheckResult, Trial
from voxkin.checks.multiple_speakers import check_single_speaker
from voxkin.checks.prompt import check_prompt
from voxkin.checks.reused_audio import check_reused_audio
from voxkin.checks.voiceprint import check_voiceprint_has_speech

# In order of precedence: among results with the same status, the first gives the verdict its reason.
CHECKS: tuple[Check, ...] = (
    check_clipping,  # first, because heavy clipping makes the VAD miss the speech
    check_speech_duration,
    check_sound_class,
    check_single_speaker,
    check_reused_audio,
    check_prompt,
    check_voiceprint_has_speech,
)
# These read only the probe and the model, so passing one trial means passing all trials of that probe.
PROBE_CHECKS = frozenset({check_clipping, check_speech_duration, check_sound_class, check_single_speaker})


def select_remaining_checks(trial: Trial) -> list[Check]:
    """Return the checks that can affect the other trials of `trial.probe`, in order of precedence."""
    checks = []
    for check in CHECKS:
        status = check(trial).status if check in PROBE_CHECKS else None
        if status != "pass":
            checks.append(check)
        if status == "undecided":
            break
    return checks


def run_checks(trial: Trial, checks: Sequence[Check] | None = None) -> CheckResult | None:
    """Return the first undecided result, or else the first failure, or None if every check passes."""
    first_failure = None
    for check in CHECKS if checks is None else checks:
        result = check(trial)
        if result.status == "undecided":
            return result
        if result.status == "fail" and first_failure is None:
            first_failure = result
    return first_failure
