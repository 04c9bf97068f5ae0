"""The rules that decide on a stream: when its audio is scored, and what each trial's verdict implies.

Each trial is an ordinary verification of the buffered audio. A rule returns None while it has no decision.
docs/streams.md gives the reasoning.
"""

import math
from dataclasses import replace
from typing import Protocol

from voxkin.alignment.prompt_check import EXTRA_SPEECH_LABEL, MIN_WORD_CONFIDENCE, WordCheck
from voxkin.arrays import Seconds
from voxkin.frontend.audio import Audio
from voxkin.frontend.speech_buffer import SpeechBuffer
from voxkin.inference.verdict import INSUFFICIENT_EVIDENCE, VOICE_MISMATCH, Outcome, Verdict, replace_outcome

# The speech durations at which the voice is tested, each with the divisor of its target FAR.
VOICE_TESTS = ((1.5, 4), (3, 2), (6, 1), (9, 1), (12, 1))
MAX_SECONDS_PER_SPEECH_SECOND = 4  # bounds the buffer if the speech is sparse
# Wald's lower boundary: a calibrated target trial has an LLR below it with a probability of at most 1 %.
EARLY_REJECT_LLR = math.log(0.01)
MIN_EARLY_REJECT_SPEECH_SECONDS = 3

PROMPT_TIMEOUT_SECONDS = 3  # the pause that ends an incomplete prompt
MAX_PROMPT_SECONDS = 30
MIN_ANSWER_SPEECH_SECONDS = 1

MONITOR_SPEECH_SECONDS = 3
REVOCATION_EVIDENCE = math.log(1000)

# These trials say nothing about the speaker, and can't be accepted.
NO_SPEECH_CODES = ("no_speech", "speech_too_short", "not_speech")
LOW_LLR_CODES = (VOICE_MISMATCH.reason_code, INSUFFICIENT_EVIDENCE.reason_code)
PROMPT_INCOMPLETE = Outcome("reject", "prompt_mismatch", "the last word of the prompt was not said")
SPEAKER_CHANGED = Outcome(
    "reject", "speaker_changed", "the accept is revoked, because the voice no longer matches"
)


class VerifyAudio(Protocol):
    """Verifies `audio` against the claimed speaker, at the target FAR divided by `far_divisor`."""

    def __call__(self, audio: Audio, prompt: str | None, far_divisor: float, /) -> Verdict: ...


class StreamRule(Protocol):
    def update_decision(self, buffer: SpeechBuffer, *, is_closing: bool) -> Verdict | None:
        """Called after each block. It must drop audio from `buffer`, or decide, before that grows large."""


class VoiceRule:
    """A group sequential test with stricter thresholds at first, as in O'Brien and Fleming's design.

    Each test includes the speech of the earlier ones, so they accept mostly the same impostors.
    """

    def __init__(self, verify_audio: VerifyAudio) -> None:
        self._verify_audio = verify_audio
        self._test_index = 0

    def update_decision(self, buffer: SpeechBuffer, *, is_closing: bool) -> Verdict | None:
        if is_closing:
            return self._verify_audio(buffer.get_audio(), None, 1)

        speech_seconds, far_divisor = VOICE_TESTS[self._test_index]
        if not _is_full(buffer, speech_seconds):
            return None
        verdict = self._verify_audio(buffer.get_audio(), None, far_divisor)
        if verdict.reason_code in NO_SPEECH_CODES:
            buffer.drop_older_half()
            return None
        self._test_index += 1
        if self._test_index == len(VOICE_TESTS) or _is_conclusive(verdict, speech_seconds):
            return verdict
        return None


class PromptRule:
    """Checks the words at each pause. Only the last trial can accept, so it spends the whole FAR."""

    def __init__(self, verify_audio: VerifyAudio, prompt: str) -> None:
        self._verify_audio = verify_audio
        self._prompt = prompt

    def update_decision(self, buffer: SpeechBuffer, *, is_closing: bool) -> Verdict | None:
        if not (buffer.speech_seconds or is_closing):
            return None
        has_timed_out = (
            buffer.pause_seconds >= PROMPT_TIMEOUT_SECONDS or buffer.duration >= MAX_PROMPT_SECONDS
        )
        if not (is_closing or has_timed_out or buffer.pause_blocks == 1):
            return None

        verdict = self._verify_audio(buffer.get_audio(), self._prompt, 1)
        words = [_to_stream_times(word, buffer) for word in verdict.words or ()]
        verdict = replace(verdict, words=words)
        prompt_words = [word for word in words if word.word != EXTRA_SPEECH_LABEL]
        is_complete = bool(prompt_words) and all(map(_is_recognized, prompt_words))
        if not (is_closing or has_timed_out or is_complete):
            return None
        is_noise = not words and verdict.speech_seconds < MIN_ANSWER_SPEECH_SECONDS
        if not is_closing and (is_noise or verdict.reason_code in NO_SPEECH_CODES):
            buffer.clear()  # a cough or a click must not end the stream
            return None
        # The prompt check tolerates one wrong word in a long prompt, but not as the last word of a stream.
        if verdict and not _is_recognized(prompt_words[-1]):
            return replace_outcome(verdict, PROMPT_INCOMPLETE)
        return verdict


class SpeakerChangeRule:
    """Page's CUSUM test on consecutive windows after an accept. Its only decision is a reject.

    If `can_skip_windows`, one window is not scored after each trial that leaves no evidence for a change.
    """

    def __init__(self, verify_audio: VerifyAudio, can_skip_windows: bool) -> None:
        self._verify_audio = verify_audio
        self._can_skip_windows = can_skip_windows
        self._should_skip_window = False
        self._evidence = 0.0  # for a change of speaker, in nats

    def update_decision(self, buffer: SpeechBuffer, *, is_closing: bool) -> Verdict | None:
        if not (_is_full(buffer, MONITOR_SPEECH_SECONDS) or (is_closing and buffer.speech_seconds)):
            return None
        if self._should_skip_window and not is_closing:
            self._should_skip_window = False
            buffer.clear()
            return None
        verdict = self._verify_audio(buffer.get_audio(), None, 1)
        buffer.clear()
        if verdict.reason_code in NO_SPEECH_CODES or verdict.threshold is None:
            return None
        if _has_failed_check(verdict):
            return verdict
        # Speech that can't be judged, such as that of two speakers, must not sustain an accept.
        llr = min(verdict.llr, 0) if verdict.decision == "undecided" else verdict.llr
        # Impostors who share the speaker's channel score above 0, so 0 would be too low a reference.
        reference_llr = max(verdict.threshold, 0) / 2
        self._evidence = max(self._evidence + reference_llr - llr, 0)
        self._should_skip_window = self._can_skip_windows and llr > reference_llr and not self._evidence
        if self._evidence < REVOCATION_EVIDENCE:
            return None
        return replace_outcome(verdict, SPEAKER_CHANGED)


def _is_full(buffer: SpeechBuffer, speech_seconds: Seconds) -> bool:
    max_duration = MAX_SECONDS_PER_SPEECH_SECOND * speech_seconds
    return buffer.speech_seconds >= speech_seconds or buffer.duration >= max_duration


def _has_failed_check(verdict: Verdict) -> bool:
    return verdict.decision == "reject" and verdict.reason_code not in LOW_LLR_CODES


def _is_conclusive(verdict: Verdict, speech_seconds: Seconds) -> bool:
    if verdict.decision == "accept" or _has_failed_check(verdict):
        return True
    can_reject = verdict.decision == "reject" and speech_seconds >= MIN_EARLY_REJECT_SPEECH_SECONDS
    return can_reject and verdict.llr <= EARLY_REJECT_LLR


def _is_recognized(word: WordCheck) -> bool:
    return word.match is None or word.match >= MIN_WORD_CONFIDENCE


def _to_stream_times(word: WordCheck, buffer: SpeechBuffer) -> WordCheck:
    start = buffer.to_stream_time(word.start)
    end = buffer.to_stream_time(word.end)
    return replace(word, start=round(start, 3), end=round(end, 3))
