"""The check that the test recording says its prompt."""

from typing import TYPE_CHECKING

import numpy as np

from voxkin.alignment.prompt_check import EXTRA_SPEECH_LABEL, MIN_PROMPT_SCORE, PromptCheck, WordCheck
from voxkin.checks.base import PASSED, CheckResult, PromptMatch, Trial
from voxkin.frontend.audio_fingerprint import get_frame_codes
from voxkin.frontend.excerpts import FRAMES_PER_SECOND

if TYPE_CHECKING:
    from voxkin.inference.probe import Probe

MAX_TRANSCRIPT_ERROR_RATE = 1 / 8  # a long transcript nearly always has a word that is slurred or misheard
# One mismatched word is more often an accent than a wrong text, and it hardly changes a voiceprint.
TOLERATED_TRANSCRIPT_ERRORS = 1.4
MIN_TOLERANT_WORD_COUNT = 3


def check_prompt(trial: Trial) -> CheckResult:
    if trial.prompt_match is None:
        return PASSED
    result, threshold = trial.prompt_match
    if result.failure_reason:
        return CheckResult("undecided", "prompt_not_checkable", result.failure_reason)
    if result.score >= threshold:
        return PASSED
    return CheckResult("fail", "prompt_mismatch", "the prompt was not said")


def build_extra_speech_match(probe: "Probe") -> PromptMatch:
    """Return the failed match of a probe whose `is_text_too_short`."""
    start, end = np.flatnonzero(get_frame_codes(probe.analysis).speech_mask)[[0, -1]] / FRAMES_PER_SECOND
    extra_speech = WordCheck(EXTRA_SPEECH_LABEL, float(start), float(end), 0.0)
    return PromptMatch(PromptCheck(MIN_PROMPT_SCORE, [extra_speech]))


def is_transcript_mismatch(prompt_match: PromptMatch) -> bool:
    """Return whether an enrollment's text fails the prompt check in more than a few of its words."""
    result, threshold = prompt_match
    if result.failure_reason or result.score >= threshold:
        return False
    errors = [1 - word.match for word in result.words if word.match is not None]
    min_tolerance = TOLERATED_TRANSCRIPT_ERRORS if len(errors) >= MIN_TOLERANT_WORD_COUNT else 0
    return sum(errors) > max(MAX_TRANSCRIPT_ERROR_RATE * len(errors), min_tolerance)
