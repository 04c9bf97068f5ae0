"""Verification of live audio, which arrives in chunks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Seconds
from voxkin.errors import InputError
from voxkin.frontend.audio import Audio, validate_audio_layout
from voxkin.frontend.speech_buffer import SpeechBuffer
from voxkin.inference.sequential import (
    PromptRule,
    SpeakerChangeRule,
    StreamRule,
    VerifyAudio,
    VoiceRule,
)
from voxkin.inference.verdict import Outcome, Verdict, replace_outcome

MORE_SPEECH_NEEDED = Outcome(
    "undecided", "more_speech_needed", "there is no decision yet. Continue speaking."
)
INTERRUPTED = Outcome("undecided", "stream_interrupted", "the stream was interrupted. Open a new stream.")


class VerificationStream:
    """One verification attempt on live audio. Get it from `Verifier.open_stream`. It is not thread-safe.

    The verdict starts as `undecided`, and becomes `accept` or `reject` when the evidence suffices. An accept
    turns into a reject if the speaker changes. A reject is final.

    Attributes
    ----------
    verdict : Verdict
        The current verdict.
    is_final : bool
        Whether the verdict can no longer change. Further audio is then ignored.
    """

    def __init__(
        self,
        verify_audio: VerifyAudio,
        sample_rate: int,
        prompt: str | None = None,
        on_scoring_start: Callable[[], None] | None = None,
        *,
        can_skip_windows: bool = False,
    ) -> None:
        validate_audio_layout(sample_rate, 1)
        self.verdict = Verdict(
            **MORE_SPEECH_NEEDED._asdict(),
            llr=0.0,
            threshold=None,
            speech_seconds=0.0,
            mode="text-independent" if prompt is None else "prompted",
        )
        self.is_final = False
        self._is_closed = False
        self._verify_audio = verify_audio
        self._can_skip_windows = can_skip_windows
        self._on_scoring_start = on_scoring_start
        self._rule: StreamRule = (
            VoiceRule(self._run_trial) if prompt is None else PromptRule(self._run_trial, prompt)
        )
        self._buffer = SpeechBuffer(int(sample_rate))
        # Only whole blocks are analyzed, so the result does not depend on the sizes of the chunks.
        self._block = np.empty(self._buffer.block_size, np.float32)
        self._block_length = 0

    @property
    def audio_seconds(self) -> Seconds:
        """The duration of the audio that has been analyzed."""
        return self._buffer.stream_seconds

    @property
    def speech_seconds(self) -> Seconds:
        """The duration of the speech in that audio."""
        return round(self._buffer.stream_speech_seconds, 2)

    @property
    def pause_seconds(self) -> Seconds:
        """The time since the last speech in that audio."""
        return self._buffer.pause_seconds

    @property
    def missing_sample_count(self) -> int:
        """How many more samples complete the current block. Until then, `add_audio` only copies them."""
        return len(self._block) - self._block_length

    def add_audio(self, chunk: ArrayLike) -> Verdict:
        """Add any number of mono samples, as floats from −1 to 1 or as int16, and return the verdict."""
        if self._is_closed:
            raise InputError("the stream is closed. Open a new one with open_stream.")
        if isinstance(chunk, bytes | bytearray):
            raise InputError(
                "chunk must be an array, not bytes. For 16-bit PCM, pass np.frombuffer(chunk, '<i2')."
            )
        samples = Audio(chunk, self._buffer.sample_rate).samples
        if samples.ndim > 1:
            raise InputError(f"chunk has {samples.shape[1]} channels. Pass the speaker's channel alone.")
        while len(samples) and not self.is_final:
            count = min(len(samples), self.missing_sample_count)
            self._block[self._block_length : self._block_length + count] = samples[:count]
            self._block_length += count
            samples = samples[count:]
            if not self.missing_sample_count:
                self._analyze_block(is_closing=False)
        return self.verdict

    def close(self) -> Verdict:
        """Score the remaining audio, and return the final verdict. Closing again changes nothing."""
        self._is_closed = True
        if not self.is_final:
            self._analyze_block(is_closing=True)
            self._finish(self.verdict)
        return self.verdict

    def _analyze_block(self, *, is_closing: bool) -> None:
        try:
            if self._block_length:
                self._buffer.append_block(self._block[: self._block_length].copy())
                self._block_length = 0
            verdict = self._rule.update_decision(self._buffer, is_closing=is_closing)
        except BaseException:
            # An accept must not outlast the monitoring, for example if the speaker has been deleted.
            self._finish(replace_outcome(self.verdict, INTERRUPTED))
            raise
        if verdict is None:
            if self.verdict.decision == "undecided":
                self.verdict = replace(self.verdict, speech_seconds=self.speech_seconds)
        elif verdict.decision == "accept":
            self.verdict = verdict
            self._rule = SpeakerChangeRule(self._run_trial, self._can_skip_windows)
            self._buffer.clear()
        else:
            self._finish(verdict)

    def _run_trial(self, audio: Audio, prompt: str | None, far_divisor: float) -> Verdict:
        if self._on_scoring_start is not None and audio.duration:
            self._on_scoring_start()
            self._on_scoring_start = None
        return self._verify_audio(audio, prompt, far_divisor)

    def _finish(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.is_final = True
        self._buffer.clear()
